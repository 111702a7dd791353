"""State that a rollback could not put back is named in the incident, and no other is."""

import threading

import torch

from tests.front_ends import in_turn
from tests.models import Regressor, batches, fit

STEPS = 8
OPTIONS = {"init_scale": 256}


def test_state_that_was_not_put_back_is_named(front_end):
    class Late(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx == 6:  # No earlier step has shown that steps write to it.
                self.bank.add_(1)
            return super().training_step(batch, batch_idx)

    model = Late()
    model.bank = torch.zeros(100_000)
    message = str(front_end.train(model, batches(STEPS, hot=[6]), OPTIONS).incident)
    assert "bank" in message
    assert "restored" not in message
    assert model.bank.eq(1).all()


def test_an_object_that_other_threads_may_use_is_named_and_left_alone(front_end):
    class Pool:
        def __init__(self):
            self.lock, self.items = threading.Lock(), []

    class Pooling(Regressor):
        def training_step(self, batch, batch_idx):
            self.pool.items.append(batch_idx)
            return super().training_step(batch, batch_idx)

    model = Pooling()
    model.pool, done = Pool(), threading.Event()
    threading.Thread(target=lambda: done.wait()).start()
    try:
        assert "could not put back pool" in str(front_end.train(model, batches(2, hot=[1]), OPTIONS).incident)
    finally:
        done.set()


def test_state_that_only_the_replays_wrote_is_not_called_lost(front_end):
    class Careful(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if loss.isfinite():
                self.bank.add_(1)
            return loss

    model = Careful()
    model.bank = torch.zeros(100_000)
    assert "not exact" not in str(front_end.train(model, batches(2, hot=[0]), OPTIONS).incident)
    assert model.bank.eq(2).all()


def test_a_weight_that_the_first_step_gives_other_memory_is_not_called_lost(front_end):
    class Averaging(Regressor):
        def training_step(self, batch, batch_idx):
            self.teacher.bias.data = self.teacher.bias.data + 1
            return super().training_step(batch, batch_idx)

    model = Averaging()
    model.teacher = torch.nn.Linear(1, 1).requires_grad_(False)
    model.teacher.bias.zero_()
    assert "not exact" not in str(front_end.train(model, batches(2, hot=[0]), OPTIONS).incident)
    assert model.teacher.bias.item() == 2


def test_nor_is_a_tensor_of_the_data_set_that_a_step_edits_as_its_batch():
    loader = torch.utils.data.DataLoader(list(batches(STEPS, hot=[6])), batch_size=None)
    (incident,) = fit(Regressor(), loader, OPTIONS).precision_plugin.incidents
    assert incident.repaired and "not exact" not in str(incident)


@in_turn(("step", "exact"), {"audited": (4, True), "plain": (6, False)})
def test_a_hook_that_a_failing_step_registers_is_there_once(front_end, step, exact):
    class Hooking(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx == step:
                self.head.register_forward_hook(lambda module, args, output: 0.5 * output)
                self.head.weight.register_hook(lambda gradient: gradient)
            return super().training_step(batch, batch_idx)

    model = Hooking()
    incident = front_end.train(model, batches(STEPS, hot=[step]), OPTIONS).incident
    assert len(model.head._forward_hooks) == len(model.head.weight._backward_hooks) == 1
    assert ("could not put back head._forward_hooks" in str(incident)) != exact


def test_a_redo_may_write_over_the_nan_of_the_failed_run(front_end):
    class Queueing(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 6:
                self.bank[0] = loss.detach()
            return loss

    model = Queueing()
    model.bank = torch.zeros(100_000)
    assert "bank" in str(front_end.train(model, batches(STEPS, hot=[6]), OPTIONS).incident)
    assert model.bank[0] > 0
