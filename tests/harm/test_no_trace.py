"""The guard leaves nothing of its own on the model, in the process or in the output."""

import contextlib
import logging
import pickle
import queue

import pytest
import torch

from lightning_amp_guard import is_replaying
from tests.front_ends import in_turn
from tests.models import Regressor, batches


def test_the_model_is_left_as_it_was_found(front_end):
    model = Regressor()
    before = [set(vars(module)) for module in (model.stem, model.head)], list(model.state_dict())
    front_end.train(model, batches(hot=[3]))
    assert ([set(vars(module)) for module in (model.stem, model.head)], list(model.state_dict())) == before


def test_replays_print_nothing_and_can_be_told_apart(front_end, capsys):
    calls = queue.SimpleQueue()  # No rollback reaches into it.

    class Talking(Regressor):
        def training_step(self, batch, batch_idx):
            print("batch", batch_idx)
            calls.put("r" if is_replaying() else str(batch_idx))
            return super().training_step(batch, batch_idx)

    incident = front_end.train(Talking(), batches(3, hot=[1])).incident
    assert "".join(calls.get() for _ in range(calls.qsize())) == f"01{'r' * incident.replays}12"
    assert capsys.readouterr().out.split("\n") == ["batch 0", "batch 1", "batch 1", "batch 2", ""]
    assert not is_replaying()


@in_turn("error", [KeyboardInterrupt, ValueError])
def test_nothing_stays_attached_when_other_code_ends_the_run(front_end, error, monkeypatch):
    def end(batch_idx, guard):
        if batch_idx == 3:
            raise error

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave SIGINT ignored.
    model = Regressor()
    with pytest.raises((error, SystemExit)):
        front_end.train(model, batches(4, hot=[1]), before_batch=end)
    for module in model.modules():
        assert "forward" not in vars(module)
        assert not module._forward_hooks


def test_a_module_pickled_during_a_run_does_not_name_the_package(front_end):
    model, saved = Regressor(), []
    run = front_end.train(model, batches(3, hot=[1]), before_batch=lambda *_: saved.append(pickle.dumps(model.stem)))
    assert "stem" in run.plan
    assert b"lightning_amp_guard" not in saved[-1]


def emulating():
    with torch.autocast("cpu", torch.float16):
        return torch.ones(2, dtype=torch.float16).sum().dtype == torch.float32


@in_turn("emulate", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_the_emulation_lasts_as_long_as_the_run(front_end, emulate, fails, caplog):
    def probe(batch_idx, guard):
        assert emulating() == emulate
        if fails:
            raise KeyError

    with caplog.at_level(logging.WARNING), pytest.raises(KeyError) if fails else contextlib.nullcontext():
        front_end.train(Regressor(), batches(1), {"emulate_cuda": emulate}, before_batch=probe)
    assert ("as it would on CUDA" in caplog.text) == emulate
    assert not emulating()


def test_an_iterator_is_still_its_own_object_inside_a_step(front_end):
    class Sampler:
        position = 0

        def __next__(self):
            self.position += 1
            return self.position

    class Drawing(Regressor):
        def training_step(self, batch, batch_idx):
            assert isinstance(self.sampler, Sampler)
            self.sampler.position = 10 * next(self.sampler)
            return super().training_step(batch, batch_idx)

    model = Drawing()
    model.sampler = Sampler()
    front_end.train(model, batches(2))
    assert vars(model.sampler) == {"position": 110}
