"""A repaired run equals one that was given the plan, whatever state its steps keep."""

import array
import collections
import io
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from lightning_amp_guard import is_replaying
from tests.models import Regressor, assert_identical, batches, count_updates, fit, only_incident, outcome

STEPS = 8
OPTIONS = {"init_scale": 256}


def anneal(model):
    model.hparams["heat"] = model.hparams.get("heat", 1.0) * 0.9
    return model.hparams["heat"]


def count_in_class(model):
    type(model).visits.append(1)
    return len(type(model).visits)


def fill_queue(model):
    model.queue.append(random.random())
    return sum(model.queue)


def fill_array(model):
    model.array[model.seen] += np.random.rand()
    return model.array[:200].sum()


def fill_bank(model):
    model.bank[model.seen] += 1
    return model.bank.sum().item()


def fill_table(model):
    model.table[len(model.table)] = model.seen
    return len(model.table)


def edit_foreign_object(model):
    model.foreign.inner.level += 1
    model.foreign.counts["steps"] += 1
    return model.foreign.inner.level + model.foreign.counts["steps"]


def fill_bytes(model):
    model.numbers.append(model.seen)
    model.flags[0] += 1
    return sum(model.numbers) + model.flags[0]


class Ring(list):
    pass


def turn_ring(model):
    model.ring[model.ring.position % 2] += 1
    model.ring.position += 1
    return model.ring[0] + model.ring.position


def draw_privately(model):
    return model.private.random() + torch.rand((), generator=model.generator).item()


def draw_item(model):
    return next(model.items)


def shrink_weights(model):
    with torch.no_grad():
        model.head.weight.mul_(0.95)
    return 0


def decay_moments(model):
    optimizer = model.trainer.optimizers[0]
    optimizer.param_groups[0]["lr"] *= 0.9
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)
    return 0


HABITS = (
    anneal,
    count_in_class,
    fill_queue,
    fill_array,
    fill_bank,
    fill_table,
    edit_foreign_object,
    fill_bytes,
    turn_ring,
    draw_privately,
    draw_item,
    shrink_weights,
    decay_moments,
)


def model_with(habits):
    class Stateful(Regressor):
        visits = []  # noqa: RUF012

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1.5 + np.sin(sum(habit(self) for habit in habits)))

    random.seed(0)
    np.random.seed(0)
    model = Stateful()
    model.queue, model.items = collections.deque(maxlen=3), iter(range(100))
    model.array, model.bank, model.table = np.zeros(100_000), torch.zeros(100_000), dict.fromkeys(range(5000), 0)
    model.foreign = types.SimpleNamespace(inner=types.SimpleNamespace(level=0), counts=collections.Counter())
    model.numbers, model.flags, model.ring = array.array("d"), bytearray(2), Ring([0, 0])
    model.ring.position = 0
    model.private, model.generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    return model


@pytest.mark.parametrize("seed", range(39))
def test_a_repaired_run_equals_one_that_was_given_the_plan_and_the_scale(seed):
    rng = random.Random(seed)
    habits = [HABITS[seed % len(HABITS)], *rng.sample(HABITS, 2)]
    window, hot = rng.choice([1, 1, 2]), rng.randrange(STEPS)

    def run():
        return fit(model, batches(STEPS, hot=[hot]), OPTIONS, accumulate_grad_batches=window)

    model = model_with(habits)
    trainer = run()
    repaired, incident = outcome(trainer), only_incident(trainer)
    assert (incident.step, incident.action) == (hot // window, "promoted")
    assert trainer.precision_plugin.state_dict()["scaler"]["scale"] == OPTIONS["init_scale"]

    # The plan takes effect with the window that failed.
    model = model_with(habits)
    attached = []

    def attach(batch, batch_idx):
        if batch_idx == incident.step * window:
            attached.append(incident.plan.apply(model))

    model.on_train_batch_start = attach
    given = run()
    attached[0].remove()
    assert not given.precision_plugin.incidents
    assert_identical(outcome(given), repaired)


@pytest.mark.parametrize("seed", range(len(HABITS)))
def test_so_does_one_whose_repair_lowers_the_scale(seed):
    habits, options = [HABITS[seed], random.Random(seed).choice(HABITS)], {"init_scale": 2.0**30}
    trainer = fit(model_with(habits), batches(3, hot=[0]), options)
    repaired, incident = outcome(trainer), only_incident(trainer)
    scale = trainer.precision_plugin.scaler.get_scale()
    assert scale < options["init_scale"] and count_updates(trainer)[0][0] > 0

    skipped = count_updates(trainer)[0][1]
    given = fit(model_with(habits), batches(3, hot=[0]), {"plan": incident.plan, "init_scale": scale * 2**skipped})
    assert_identical(outcome(given), repaired)


def test_an_object_that_other_threads_may_use_is_named_and_left_alone():
    class Pool:
        def __init__(self):
            self.lock, self.items = threading.Lock(), []

    class Pooling(Regressor):
        def training_step(self, batch, batch_idx):
            self.pool.items.append(batch_idx)
            return super().training_step(batch, batch_idx)

    model = Pooling()
    model.pool = Pool()
    assert "could not put back pool" in str(only_incident(fit(model, batches(2, hot=[1]), OPTIONS)))


class Tape:
    """State in a file object, which the guard does not look into."""

    def __init__(self):
        self.file = io.StringIO()

    def state_dict(self):
        return {"text": self.file.getvalue()}

    def load_state_dict(self, state):
        self.file.seek(0)
        self.file.truncate()
        self.file.write(state["text"])


def test_objects_given_as_state_are_put_back():
    tape = Tape()

    class Writing(Regressor):
        def training_step(self, batch, batch_idx):
            tape.file.write(str(batch_idx))
            return super().training_step(batch, batch_idx)

    assert only_incident(fit(Writing(), batches(4, hot=[3]), {"state": [tape]})).repaired
    assert tape.file.getvalue() == "0123"


def test_state_must_be_able_to_save_and_load():
    with pytest.raises(TypeError, match="state_dict"):
        fit(Regressor(), options={"state": [object()]})


def test_replays_print_nothing_and_can_be_told_apart(tmp_path, capsys):
    class Talking(Regressor):
        def training_step(self, batch, batch_idx):
            print("batch", batch_idx)
            with open(tmp_path / "calls.txt", "a") as file:
                file.write("r" if is_replaying() else str(batch_idx))
            return super().training_step(batch, batch_idx)

    incident = only_incident(fit(Talking(), batches(3, hot=[1])))
    assert (tmp_path / "calls.txt").read_text() == f"01{'r' * incident.replays}12"
    assert capsys.readouterr().out.split("\n") == ["batch 0", "batch 1", "batch 1", "batch 2", ""]
    assert not is_replaying()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_nothing_stays_attached_when_a_hook_ends_the_run(error):
    class Ending(Regressor):
        def on_train_epoch_end(self):
            raise error

    model = Ending()
    with pytest.raises((error, SystemExit)):
        fit(model, batches(3, hot=[1]))
    for module in model.modules():
        assert "forward" not in vars(module)
        assert not module._forward_hooks


def test_fit_does_not_return_with_nan_weights():
    class Spoiling(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                nn.init.constant_(self.head.weight, float("nan"))

    with pytest.raises(RuntimeError, match=r"head\.weight"):
        fit(Spoiling(), batches(3))


def test_a_weight_that_a_manual_step_moves_itself_is_moved_once():
    class Manual(Regressor):
        def training_step(self, batch, batch_idx):
            shrink_weights(self)
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.optimizers().zero_grad()

    model = Manual(lr=0.0)
    model.automatic_optimization, before = False, model.head.weight.detach().clone()
    assert only_incident(fit(model, batches(4, hot=[3]), OPTIONS)).repaired
    torch.testing.assert_close(model.head.weight.detach(), before * 0.95**4)


def test_an_iterator_is_still_its_own_object_inside_a_step():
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
    fit(model, batches(2))
    assert vars(model.sampler) == {"position": 110}
