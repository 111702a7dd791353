"""Steps that train nothing: validation, test and prediction."""

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn

from tests.front_ends import in_turn
from tests.layers import FusedAtInference
from tests.models import Apply, Evaluated, Regressor, batches
from tests.repair.test_silent_faults import CHOICES


@in_turn(("middle", "hot", "module"), [(None, [1], "stem"), (FusedAtInference, [], "middle")])
def test_evaluation_without_training_is_repaired(front_end, middle, hot, module):
    def predict(options=None):
        torch.manual_seed(0)
        model = Evaluated(middle and middle())
        model.norm.running_var.fill_(1e6)
        return front_end.evaluate(model, batches(3, hot=hot), options)

    run = predict()
    assert (run.incident.stage, run.incident.module) == (front_end.name_of_stage("predict"), module)
    wanted = predict({"plan": {"": "float32"}})
    torch.testing.assert_close(run.outputs, wanted.outputs, rtol=0.01, atol=0.05, check_dtype=False)


def test_what_a_step_only_stores_is_checked_and_stored_once(front_end):
    class Storing(Evaluated):
        def validation_step(self, batch, batch_idx):
            self.losses.append({"output": self.stem(batch[0])})

        def test_step(self, batch, batch_idx):
            self.error.update(self.stem(batch[0]).float(), torch.zeros(16, 16))

    model = Storing()
    front_end.evaluate(model, batches(3, hot=[1]), stage="validate")
    assert [bool(entry["output"].isfinite().all()) for entry in model.losses] == [True] * 3
    front_end.evaluate(model, batches(3, hot=[1]), stage="test")
    assert model.error.compute().isfinite()
    assert model.error.total == 3 * 256


def test_a_large_metric_state_is_rolled_back(front_end):
    class Confused(Evaluated):
        def test_step(self, batch, batch_idx):
            self.matrix.update(torch.zeros(16).long(), torch.zeros(16).long())
            return self(batch[0])

    model = Confused()
    model.matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=100)
    front_end.evaluate(model, batches(3, hot=[1]), stage="test")
    assert model.matrix.compute().sum() == 3 * 16


def test_nan_logits_behind_an_argmax_are_repaired(front_end):
    class Classifying(Evaluated):
        def predict_step(self, batch, batch_idx):
            return self(batch[0]).argmax(1)

    def predict(options=None):
        model = Classifying()
        model.norm.running_var.fill_(1e6)
        return front_end.evaluate(model, batches(3, hot=[0, 2]), options)

    run = predict()
    assert (run.incident.module, run.incident.error) == ("stem", None)
    assert torch.equal(torch.cat(run.outputs), torch.cat(predict({"plan": {"": "float32"}}).outputs))


def test_the_users_own_exception_goes_up(front_end):
    with pytest.raises(ZeroDivisionError):
        front_end.evaluate(Evaluated(Apply(lambda x: 1 // 0)), batches(), stage="validate")


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scores, self.pick = nn.Linear(8, 32), Apply(CHOICES["overflow behind argmin"])

    def predict_step(self, batch, batch_idx):
        return self.pick(self.scores(batch[0]))

    validation_step = test_step = predict_step


@in_turn("stage", ["validate", "test", "predict"])
def test_a_silent_fault_in_the_first_batch(front_end, stage):
    incident = front_end.evaluate(Classifier(), batches(1), stage=stage).incident
    assert (incident.stage, incident.module, incident.action) == (front_end.name_of_stage(stage), "pick", "promoted")


def test_shadows_last_through_the_composite_ops_of_inference_mode(front_end):
    model = Classifier()
    model.pick = nn.Sequential(Apply(lambda scores: scores + 8192), nn.Softmax(1))
    (probabilities,) = front_end.evaluate(model, batches(1)).outputs
    torch.testing.assert_close(probabilities, model.predict_step(next(iter(batches(1))), 0), rtol=0.01, atol=0)


def test_predictions_that_leave_as_lists_are_compared_too(front_end):
    model = Classifier()
    model.pick = Apply(lambda scores: (scores + 8192).argmin(1).tolist())
    assert front_end.evaluate(model, batches(1)).outputs == [model.predict_step(next(iter(batches(1))), 0)]


class Totalling(Regressor):
    def __init__(self, middle):
        super().__init__(middle)
        self.register_buffer("total", torch.zeros(16))

    def validation_step(self, batch, batch_idx):
        self.total += self.middle(self.stem(batch[0])).abs().mean(0)


@in_turn(("function", "hot"), [(lambda x: (x + 32768) - 32768, []), (lambda x: x, [5])])
def test_a_fault_that_evaluation_only_adds_to_a_buffer(front_end, function, hot):
    model, loader = Totalling(Apply(function)), batches(6, hot=hot)
    run = front_end.evaluate(model, loader, stage="validate")
    assert run.incident.repaired
    torch.testing.assert_close(model.total, sum(model.stem(x).abs().mean(0) for x, _ in loader), rtol=0.01, atol=0)


@in_turn("place", range(8))
def test_evaluation_meets_a_fault_on_one_batch_in_eight(front_end, place):
    class Cyclic(Classifier):
        def predict_step(self, batch, batch_idx):
            return (self.scores(batch[0]) + 8192 * (batch_idx % 8 == place)).argmin(1)

    run = front_end.evaluate(Cyclic(), batches(136))
    assert run.incident.repaired
