"""A repaired run equals one that was given the plan, whatever state its steps keep."""

import array
import collections
import copy
import ctypes
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from tests.front_ends import in_turn
from tests.models import Regressor, assert_identical, batches
from tests.repair.support import assert_equals_a_run_with_the_plan, pin_at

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
    optimizer = model.optimizers()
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


@in_turn("seed", range(2 * len(HABITS)))
def test_a_repaired_run_equals_one_that_was_given_the_plan_and_the_scale(front_end, seed):
    rng = random.Random(seed)
    habits = [HABITS[seed % len(HABITS)], *rng.sample(HABITS, 3)]
    window, hot = rng.choice([1, 1, 2]), rng.randrange(STEPS)

    repaired = front_end.train(model_with(habits), batches(STEPS, hot=[hot]), OPTIONS, accumulate=window)
    incident = repaired.incident
    assert (incident.step, incident.action) == (hot // window, "promoted")
    assert repaired.scale == OPTIONS["init_scale"]

    def attach(batch_idx, guard):
        """The plan takes effect with the window that failed."""
        if front_end.name == "manual":  # Only a plan that the guard knows of takes `manual_backward` out of autocast.
            pin_at(incident.step * window, incident.plan)(batch_idx, guard)
        elif batch_idx == incident.step * window:
            attached.append(incident.plan.apply(model))

    model, attached = model_with(habits), []
    given = front_end.train(model, batches(STEPS, hot=[hot]), OPTIONS, accumulate=window, before_batch=attach)
    for attachment in attached:
        attachment.remove()
    assert not given.incidents
    assert_identical(given.state, repaired.state)


def assert_equals_a_run_with_the_lower_scale(front_end, habits):
    repaired = front_end.train(model_with(habits), batches(3, hot=[0]), {"init_scale": 2.0**30})
    applied, skipped = repaired.updates
    assert repaired.scale < 2.0**30 and applied > 0

    options = {"plan": repaired.incident.plan, "init_scale": repaired.scale * 2**skipped}
    assert_identical(front_end.train(model_with(habits), batches(3, hot=[0]), options).state, repaired.state)


@in_turn("seed", range(len(HABITS)))
def test_so_does_one_whose_repair_lowers_the_scale(front_end, seed):
    assert_equals_a_run_with_the_lower_scale(front_end, [HABITS[seed], random.Random(seed).choice(HABITS)])


def test_what_a_step_does_to_its_optimizer_is_done_once(front_end):
    for hot, window in (3, 1), (5, 2):
        assert_equals_a_run_with_the_plan(front_end, lambda: model_with([decay_moments]), hot, True, window)
    assert_equals_a_run_with_the_lower_scale(front_end, [decay_moments])


def test_a_weight_that_the_step_moves_itself_is_moved_once(front_end):
    class Shrinking(Regressor):
        def training_step(self, batch, batch_idx):
            shrink_weights(self)
            return super().training_step(batch, batch_idx)

    model = Shrinking(lr=0.0)
    before = model.head.weight.detach().clone()
    assert front_end.train(model, batches(4, hot=[3]), OPTIONS).incident.repaired
    torch.testing.assert_close(model.head.weight.detach(), before * 0.95**4)


def test_buffers_that_are_copied_together_are_put_back_apart(front_end):
    class Rebinding(nn.Module):
        def __init__(self):
            super().__init__()
            for name, shape in ("rebound", 3), ("grown", 1), ("matrix", (2, 2)), ("steady", 3):
                self.register_buffer(name, torch.zeros(shape))

        def forward(self, x):
            level = x.detach().float().abs().mean()
            self.rebound = self.rebound + level
            self.grown.data = torch.cat([self.grown, level[None]])
            self.matrix[0] += level
            self.steady += level
            return x

    repaired = front_end.train(Regressor(Rebinding()), batches(hot=[6]), {"audit": False}).weights
    assert repaired["middle.grown"].shape == (9,)
    for name in ("rebound", "steady", "matrix"):
        torch.testing.assert_close(repaired[f"middle.{name}"].max(), repaired["middle.grown"].sum())


class Tape:
    """State in C, which the guard cannot look into."""

    def __init__(self):
        self.text = ctypes.create_string_buffer(16)

    def state_dict(self):
        return {"text": self.text.value}

    def load_state_dict(self, state):
        self.text.value = state["text"]


def test_objects_given_as_state_are_put_back(front_end):
    tape = Tape()

    class Writing(Regressor):
        def training_step(self, batch, batch_idx):
            tape.text.value += b"%d" % batch_idx
            return super().training_step(batch, batch_idx)

    assert front_end.train(Writing(), batches(4, hot=[3]), {"state": [tape]}).incident.repaired
    assert tape.text.value == b"0123"


def test_state_must_be_able_to_save_and_load(front_end):
    with pytest.raises(TypeError, match="state_dict"):
        front_end.train(Regressor(), options={"state": [object()]})


@in_turn("accumulated", [1, 2])
def test_state_that_steps_begin_to_write_after_a_warm_up_is_put_back(front_end, accumulated):
    class Averaging(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx >= 5 * accumulated:
                self.bank.add_(1)
                self.average.bias.add_(1)
            return super().training_step(batch, batch_idx)

    model = Averaging()
    model.bank, model.average = torch.zeros(100_000), copy.deepcopy(model.head).requires_grad_(False)
    model.average.bias.zero_()
    loader = batches(STEPS * accumulated, hot=[6 * accumulated])
    assert "not exact" not in str(front_end.train(model, loader, OPTIONS, accumulate=accumulated).incident)
    assert {*model.bank.tolist(), *model.average.bias.tolist()} == {3 * accumulated}


def test_a_step_that_adds_a_parameter_group_and_fails_adds_it_once(front_end):
    class Unfreezing(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx == 6:
                self.optimizers().add_param_group({"params": [*self.head.requires_grad_().parameters()]})
            return super().training_step(batch, batch_idx)

    model = Unfreezing()
    model.head.requires_grad_(False)
    run = front_end.train(model, batches(STEPS, hot=[6]), OPTIONS)
    assert run.incident.repaired
    assert (len(run.optimizer.param_groups), run.updates) == (2, (STEPS, 0))


class AddsHook(Regressor):
    def training_step(self, batch, batch_idx):
        if batch_idx == 5:
            self.head.register_forward_hook(lambda module, args, output: output / 2)
        return super().training_step(batch, batch_idx)


def test_a_redo_brings_back_no_hook_of_a_monitor(front_end):
    run = front_end.train(AddsHook(), batches(hot=[5]), accumulate=2)
    assert run.incident.repaired and len(run.model.head._forward_hooks) == 1


class Holder(nn.Identity):
    def __init__(self, held):
        super().__init__()
        self.held = held


class Writer(Holder):
    def forward(self, x):
        if self.held.is_on:
            self.held.means.append(x.detach().float().mean())
        return x


@in_turn("first_holder", ["holds it inside another", "lets go of it"])
def test_an_object_that_modules_share_is_put_back_through_any_of_them(front_end, first_holder):
    def switch_on(batch_idx, guard):
        shared.is_on = batch_idx >= 10
        if shared.is_on and first_holder == "lets go of it":
            model.middle[0].held = None

    shared = types.SimpleNamespace(is_on=False, means=[])
    first = Holder(shared if first_holder == "lets go of it" else types.SimpleNamespace(inner=shared))
    model = Regressor(nn.Sequential(first, Writer(shared)))
    assert front_end.train(model, batches(14, hot=[12]), OPTIONS, before_batch=switch_on).incident.repaired
    assert torch.stack(shared.means).isfinite().tolist() == [True] * 4


def test_a_dict_whose_keys_hide_its_methods_is_saved_like_any_other(front_end):
    class Attributes(dict):
        def __init__(self):
            self.__dict__ = self

    class Critic(Holder):
        def forward(self, x):
            self.held.values = x.detach()
            return x

    model = Regressor(Critic(Attributes()))
    run = front_end.train(model, batches(3, hot=[2]), OPTIONS, before_batch=lambda *_: model.middle.held.clear())
    assert run.incident.repaired
