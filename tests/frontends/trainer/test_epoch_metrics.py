"""Metrics that overflow in a hook at the end of an epoch."""

import math
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

from tests.frontends.trainer.test_hooks_dtypes import Features
from tests.hooks import SOUND, Plain
from tests.models import BF16, batches, fit, guarded, only_incident


class Collects(Plain):
    def __init__(self, size=300):
        super().__init__()
        self.size, self.errors, self.totals = size, [], []

    def validation_step(self, batch, batch_idx):
        self.errors.append((self.net(batch[0]).abs() + 1) * self.size)
        return self.errors[-1].sum()

    def on_validation_epoch_end(self):
        self.log("total", total := torch.cat(self.errors).sum())
        self.totals.append(total.item())
        self.errors.clear()


def test_a_sum_of_collected_outputs_is_right_from_the_first_epoch():
    trainer = fit(Collects(), batches(2), SOUND, val=batches(), max_epochs=3, num_sanity_val_steps=0)
    assert [7e4 < total < 2e5 for total in trainer.model.totals] == [True] * 3
    incident = only_incident(trainer)
    assert (incident.action, incident.op) == ("widened", "Collects.on_validation_epoch_end()")
    assert "'total'" in str(incident)
    assert "errors" in str(incident)


@pytest.mark.parametrize("on_fault", ["repair", "warn"])
@pytest.mark.filterwarnings("ignore:(?s).*(total|amp-guard)")
def test_the_only_epoch_of_a_validation_has_the_right_result(on_fault):
    (result,) = guarded({"on_fault": on_fault}).validate(model := Collects(), batches(), verbose=False)
    assert (7e4 < result["total"] < 2e5) == (on_fault == "repair")
    assert (model.totals, model.errors) == ([result["total"]], [])


def test_a_hook_that_runs_again_appends_to_a_file_once(tmp_path):
    class Model(Collects):
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            with open(tmp_path / "epochs.txt", "a") as file:
                file.write("done")

    assert guarded().validate(Model(), batches(), verbose=False)[0]["total"] < math.inf
    assert (tmp_path / "epochs.txt").read_text() == "done"


class Ranks(L.LightningModule):
    """Its scores are near 1 if `bias` is large. A `margin` keeps the two classes apart all the same."""

    def __init__(self, bias, margin=0.0, how="update"):
        super().__init__()
        self.head, self.metrics = torch.nn.Linear(1, 1), MetricCollection([BinaryAUROC(), BinaryAveragePrecision()])
        self.head.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([bias])})
        self.margin, self.how = margin, how

    def validation_step(self, batch, batch_idx):
        x = batch[0].reshape(-1, 1)
        logits = self.head(x + self.margin * x.sign())[:, 0]
        scores = logits if self.how == "logits" else logits.sigmoid()
        (self.metrics if self.how == "forward" else self.metrics.update)(scores, (x[:, 0] > 0).long())

    def on_validation_epoch_end(self):
        self.log_dict(self.metrics.compute())


@pytest.mark.parametrize("how", ["update", "forward", "logits"])
def test_scores_that_tie_in_a_metric_are_told_apart(how):
    trainer = guarded(BF16)
    (result,) = trainer.validate(Ranks(9.0, how=how), batches(3), verbose=False)
    assert result["BinaryAUROC"] > 0.98
    assert only_incident(trainer).action == "promoted"


@pytest.mark.parametrize(("margin", "dismissed"), [(0.0, False), (9.0, True)])
def test_ties_that_change_no_metric_are_left(margin, dismissed):
    trainer = guarded(BF16)
    trainer.validate(Ranks(0.0, margin), batches(3), verbose=False)
    assert not trainer.precision_plugin.incidents
    assert bool(trainer.precision_plugin.state_dict()["dismissed"]) == dismissed


def test_a_metric_that_is_only_appended_to_a_list_is_checked():
    model = Collects()
    model.log = lambda *_: None
    trainer = fit(model, batches(2), SOUND, val=batches(), max_epochs=2, num_sanity_val_steps=0)
    assert "'totals'" in str(only_incident(trainer))
    assert list(map(math.isfinite, model.totals)) == [True, True]


def test_a_total_that_a_callback_adds_up_is_right_from_the_next_epoch():
    class Total(L.Callback):
        def on_validation_epoch_start(self, trainer, model):
            self.total = 0

        def on_validation_batch_end(self, trainer, model, outputs, *_):
            self.total += outputs.abs().mean() * 5e4

        def on_validation_epoch_end(self, trainer, model):
            model.log("mean", self.total / 8)

    trainer = fit(Features(), batches(2), SOUND, val=batches(), max_epochs=2, callbacks=[Total()])
    assert only_incident(trainer).op == "Total.on_validation_epoch_end()"
    assert 65504 < 8 * trainer.callback_metrics["mean"] < math.inf


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_validation_end"])
def test_a_total_that_the_step_adds_up_is_right_from_the_next_epoch(hook):
    class Adds(Plain):
        def on_validation_epoch_start(self):
            self.meters = {"error": SimpleNamespace(total=0)}

        def validation_step(self, batch, batch_idx):
            self.meters["error"].total += self.net(batch[0]).mean() * 0 + 1.2e4

        def average(self):
            self.mean = self.meters["error"].total.item() / 8

    model = type("Model", (Adds,), {hook: Adds.average})()
    trainer = fit(model, batches(2), SOUND, val=batches(), max_epochs=2, num_sanity_val_steps=0)
    assert (only_incident(trainer).op, model.mean) == (f"Model.{hook}()", 1.2e4)


def test_losses_that_training_steps_collect_with_their_graphs_are_widened():
    class Model(Collects):
        def training_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx)
            return self.loss(batch)

        on_train_epoch_end = Collects.on_validation_epoch_end

    totals = fit(Model(), batches(), SOUND, max_epochs=2).model.totals
    assert list(map(math.isfinite, totals)) == [True, True]


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_numpy_arrays_that_steps_collect_are_widened():
    class Model(Collects):
        def validation_step(self, batch, batch_idx):
            self.errors.append(((self.net(batch[0]).abs() + 1) * self.size).numpy())

        def on_validation_epoch_end(self):
            self.total = float(sum(array.sum() for array in self.errors))
            self.errors.clear()

    trainer = fit(Model(), batches(2), SOUND, val=batches(), max_epochs=2)
    assert 65504 < trainer.model.total < math.inf


def test_a_sum_that_fits_is_left_in_fp16():
    trainer = fit(Collects(size=1), batches(2), SOUND, val=batches(), max_epochs=2)
    assert all(total == torch.tensor(total).half() for total in trainer.model.totals)
    assert not trainer.precision_plugin.incidents


def test_a_nan_with_another_cause_is_not_blamed_on_fp16():
    class Model(Collects):
        def on_validation_epoch_end(self):
            self.log("recall", torch.cat(self.errors).lt(0).sum() / 0)

    with pytest.warns(UserWarning, match="'recall' ended epoch"):
        assert not fit(Model(size=1), batches(2), SOUND, val=batches(2)).precision_plugin.incidents
