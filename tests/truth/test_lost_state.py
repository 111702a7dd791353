"""State that the first steps do not show: it is put back, or the incident names it."""

import copy
import random

import lightning as L
import numpy as np
import pytest
import torch

from tests.models import Regressor, batches, count_updates, fit, guarded, only_incident

STEPS = 8
OPTIONS = {"init_scale": 256}


@pytest.mark.parametrize("accumulated", [1, 2])
def test_state_that_steps_begin_to_write_after_a_warm_up_is_put_back(accumulated):
    class Averaging(Regressor):
        def training_step(self, batch, batch_idx):
            if self.global_step >= 5:
                self.bank.add_(1)
                self.average.bias.add_(1)
            return super().training_step(batch, batch_idx)

    model = Averaging()
    model.bank, model.average = torch.zeros(100_000), copy.deepcopy(model.head).requires_grad_(False)
    model.average.bias.zero_()
    loader = batches(STEPS * accumulated, hot=[6 * accumulated])
    assert "not exact" not in str(only_incident(fit(model, loader, OPTIONS, accumulate_grad_batches=accumulated)))
    assert {*model.bank.tolist(), *model.average.bias.tolist()} == {3 * accumulated}


def test_state_that_was_not_put_back_is_named():
    class Late(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx == 6:  # No earlier step has shown that steps write to it.
                self.bank.add_(1)
            return super().training_step(batch, batch_idx)

    model = Late()
    model.bank = torch.zeros(100_000)
    message = str(only_incident(fit(model, batches(STEPS, hot=[6]), OPTIONS)))
    assert "bank" in message
    assert "restored" not in message


@pytest.mark.parametrize("given", [False, True])
def test_a_write_to_the_datamodule_is_named_unless_that_is_given_as_state(given):
    class Data(L.LightningDataModule):
        visits = 0

        def train_dataloader(self):
            return batches(4, hot=[2])

        def state_dict(self):
            return {"visits": self.visits}

        def load_state_dict(self, state):
            self.visits = state["visits"]

    class Reporting(Regressor):
        def training_step(self, batch, batch_idx):
            self.trainer.datamodule.visits += 1
            return super().training_step(batch, batch_idx)

    data = Data()
    trainer = guarded(OPTIONS | {"state": [data] * given})
    trainer.fit(Reporting(), datamodule=data)
    assert data.visits == (4 if given else 5)  # Only the redo counts twice, and no replay.
    assert ("could not put back trainer.datamodule.visits" in str(only_incident(trainer))) != given


@pytest.mark.parametrize(("library", "source"), [("Python", random), ("NumPy", np.random)])
@pytest.mark.parametrize(("first", "exact"), [(4, True), (5, False)], ids=["seen by an audit", "unseen"])
def test_a_generator_that_steps_begin_to_use_late_is_put_back_or_named(library, source, first, exact):
    class Drawing(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + source.random() if batch_idx >= first else 1)

    incident = only_incident(fit(Drawing(), batches(STEPS, hot=[6]), OPTIONS))
    assert incident.repaired
    assert (f"could not put back {library}'s global generator" in str(incident)) != exact


def test_a_step_that_adds_a_parameter_group_and_fails_adds_it_once():
    class Unfreezing(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx == 6:
                self.optimizers().add_param_group({"params": [*self.head.requires_grad_().parameters()]})
            return super().training_step(batch, batch_idx)

    model = Unfreezing()
    model.head.requires_grad_(False)
    trainer = fit(model, batches(STEPS, hot=[6]), OPTIONS)
    assert only_incident(trainer).repaired
    assert (len(trainer.optimizers[0].param_groups), count_updates(trainer)) == (2, [(STEPS, 0)])


def test_state_that_only_the_replays_wrote_is_not_called_lost():
    class Careful(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if loss.isfinite():
                self.bank.add_(1)
            return loss

    model = Careful()
    model.bank = torch.zeros(100_000)
    assert "not exact" not in str(only_incident(fit(model, batches(2, hot=[0]), OPTIONS)))
    assert model.bank.eq(2).all()


@pytest.mark.parametrize(("step", "exact"), [(4, True), (6, False)], ids=["audited", "plain"])
def test_a_hook_that_a_failing_step_registers_is_there_once_or_named(step, exact):
    class Hooking(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx == step:
                self.head.register_forward_hook(lambda module, args, output: 0.5 * output)
            return super().training_step(batch, batch_idx)

    model = Hooking()
    incident = only_incident(fit(model, batches(STEPS, hot=[step]), OPTIONS))
    assert len(model.head._forward_hooks) == (1 if exact else 2)
    assert ("could not put back head._forward_hooks" in str(incident)) != exact
