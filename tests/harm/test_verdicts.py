"""Each rule that names a cause, on the case that it is for and on near misses to either side."""

import contextlib
import itertools
import math
import statistics
import sys

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from lightning_amp_guard import AmpGuard, AmpGuardError
from tests.front_ends import in_turn
from tests.hooks import SOUND, TOO_HIGH, Manual, Plain, calling, norm_of
from tests.models import (
    Apply,
    Evaluated,
    Regressor,
    assert_identical,
    batches,
    fit,
    fit_plain,
    guarded,
    is_finite,
    only_incident,
    outcome,
)


def raises(error):
    raise error


def at_the_epochs_end(function, **options):
    """Run `function(model)` in a hook, beside a table in fp16 and the large fp16 `outputs` of the steps."""

    class Model(Plain):
        def training_step(self, batch, batch_idx):
            self.outputs.append(self.net(batch[0]).detach() * 0 + 3000)
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.result = function(self)
            self.outputs.clear()

    model = Model()
    model.table, model.outputs = torch.ones(300, 300, dtype=torch.float16), []
    model.best = torch.tensor(math.inf, dtype=torch.float16)
    trainer = guarded(SOUND, **options)
    return model, trainer, lambda: trainer.fit(model, batches(2))


NOT_ABOUT_DTYPES = {
    "the word half": lambda model: raises(ValueError("more than half of the classes are empty")),
    "the name of a dtype": lambda model: raises(RuntimeError("expected scalar type Half but found Float")),
    "shapes in fp16": lambda model: model.table @ model.outputs[0],
    "an index into fp16": lambda model: model.table.index_select(0, torch.tensor([300])),
    "float64": lambda model: model.net(torch.ones(8, dtype=torch.float64)),
}


@pytest.mark.parametrize("function", NOT_ABOUT_DTYPES.values(), ids=NOT_ABOUT_DTYPES)
def test_an_error_that_no_cast_cures_is_no_dtype_error(function):
    _, trainer, run = at_the_epochs_end(function)
    with pytest.raises((ValueError, RuntimeError, IndexError)):
        run()
    assert not trainer.precision_plugin.incidents


def hides_the_message(model):
    try:
        return model.net(model.table[0, :8])
    except RuntimeError:
        raise ValueError("no preview") from None


@pytest.mark.parametrize("function", [lambda model: model.net(model.table[0, :8]), hides_the_message])
def test_an_error_that_a_cast_cures_is_one_whatever_it_says(function):
    model, trainer, run = at_the_epochs_end(function)
    run()
    assert (only_incident(trainer).cause, model.result.shape) == ("dtype", (2,))


NOT_FROM_FP16 = {
    "a sentinel": lambda model: math.inf,
    "a sentinel beside a read": lambda model: model.outputs[0].mean().item() * math.inf,
    "a division by zero": lambda model: model.outputs[0].mean() / 0,
    "an overflow in fp32 too": lambda model: model.outputs[0].mean().exp(),
    "a best score that starts at inf": lambda model: model.best.clone(),
    "a sum that fits": lambda model: model.outputs[0][0].sum(),
}


@pytest.mark.parametrize("function", NOT_FROM_FP16.values(), ids=NOT_FROM_FP16)
def test_a_metric_that_fp32_does_not_cure_is_left_alone(function):
    model, trainer, run = at_the_epochs_end(function, max_epochs=2)
    run()
    assert (trainer.precision_plugin.incidents, model.table.dtype) == ([], torch.float16)


FROM_FP16 = {
    "a sum": lambda model: torch.cat(model.outputs).sum(),
    "an exponential of a small value": lambda model: (model.outputs[0][0, 0] / 200).exp().item(),
    "NaN from inf": lambda model: model.outputs[0].sum() / model.outputs[1].sum(),
}


@pytest.mark.parametrize("function", FROM_FP16.values(), ids=FROM_FP16)
def test_a_metric_that_fp32_cures_is_repaired_and_no_table_is_converted(function):
    model, trainer, run = at_the_epochs_end(function, max_epochs=2)
    run()
    assert math.isfinite(model.result) and model.table.dtype == torch.float16
    assert "outputs" in str(only_incident(trainer)) and "table" not in str(only_incident(trainer))


class Stats(Plain):
    """`after_backward` and `before_update` get the module and the gradients' norm."""

    def __init__(self, before_update=None, after_backward=None):
        super().__init__()
        self.state, self.norms, self.weight = {"mean": 1.0}, [], 1.0
        self.before_update, self.after_backward = before_update, after_backward

    def loss(self, batch):
        return super().loss(batch) * min(self.weight / self.weight, 1.0)

    def on_after_backward(self):
        self.after_backward and self.after_backward(self, norm_of(self).item() / self.trainer.scaler.get_scale())

    def on_before_optimizer_step(self, optimizer):
        self.before_update and self.before_update(self, norm_of(self).item())


def keep(model, norm):
    model.norms.append(norm if math.isfinite(norm) else math.inf)


def clip_by_history(model, norm):
    clip_grad_norm_(model.parameters(), statistics.fmean(model.norms) / 2)


STATISTICS = {
    "in a dict": {"before_update": lambda model, norm: model.state.update(mean=model.state["mean"] / 2 + norm)},
    "by setattr": {"before_update": lambda model, norm: setattr(model, "m", vars(model).get("m", 0) / 2 + norm)},
    "on every other step": {
        "before_update": lambda m, norm: m.global_step % 2 or m.state.update(mean=m.state["mean"] / 2 + norm)
    },
    "a running maximum": {
        "before_update": lambda m, norm: m.state.update(mean=max(m.state["mean"], min(math.inf, norm)))
    },
    "on every eighth step": {
        "before_update": lambda m, norm: m.global_step % 8 or m.state.update(mean=m.state["mean"] / 2 + norm)
    },
    "a history of inf": {"before_update": lambda model, norm: (keep(model, norm), clip_by_history(model, norm))},
    "a history that another hook reads": {"after_backward": keep, "before_update": clip_by_history},
    "a weight that the step reads": {"before_update": lambda model, norm: setattr(model, "weight", norm)},
}


@pytest.mark.parametrize("hooks", STATISTICS.values(), ids=STATISTICS)
def test_what_an_overflow_leaves_is_taken_back_if_it_does_harm(hooks):
    trainer = fit(model := Stats(**hooks), batches(12), TOO_HIGH)
    assert all(map(math.isfinite, [model.state["mean"], vars(model).get("m", 0), model.weight, *model.norms]))
    assert is_finite(model) and only_incident(trainer).cause == "overflow"


RECORDS = {
    "the last norm": lambda model, norm: setattr(model, "last", norm),
    "a list": keep,
    "a list beside clipping": lambda model, norm: (keep(model, norm), clip_grad_norm_(model.parameters(), 0.1)),
    "a list whose length counts": lambda m, norm: (keep(m, norm), clip_grad_norm_(m.parameters(), 1e3 + len(m.norms))),
    "a sentinel": lambda model, norm: setattr(model, "lowest", float("inf")),
}


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_what_does_no_harm_stays_as_in_stock(record):
    stock = fit_plain(Stats(record), scaler=torch.amp.GradScaler("cpu", **TOO_HIGH))
    wanted, trainer = outcome(stock), fit(Stats(record), options=TOO_HIGH)
    assert_identical(outcome(trainer), wanted)
    assert (trainer.model.norms, trainer.precision_plugin.incidents) == (stock.model.norms, [])


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end"])
def test_a_later_hook_may_draw_a_histogram_of_what_an_overflow_has_left(hook):
    histogram = calling(hook, lambda _, model: model.norms and np.histogram(model.norms))
    trainer = fit(Stats(after_backward=keep), batches(12), TOO_HIGH, callbacks=[histogram])
    assert trainer.global_step == 12 and all(map(math.isfinite, trainer.model.norms))


def test_a_manual_step_that_clips_by_a_running_mean_recovers():
    def clip(model):
        model.mean = 0.9 * getattr(model, "mean", 1e5) + 0.1 * norm_of(model).item()
        for weight in model.parameters():
            weight.grad.mul_(model.mean / model.mean)

    trainer = fit(Manual(clip), batches(12), TOO_HIGH)
    assert math.isfinite(trainer.model.mean) and "mean" in str(only_incident(trainer))


def test_a_sentinel_in_a_manual_step_is_no_incident():
    trainer = fit(Manual(lambda model: setattr(model, "lowest", float("inf"))), options=TOO_HIGH)
    assert (trainer.model.lowest, trainer.precision_plugin.incidents) == (math.inf, [])


@pytest.mark.parametrize(
    ("start", "end", "stops"),
    [
        (math.inf, None, False),
        (math.nan, None, False),
        (1.0, -math.inf, False),
        (1.0, math.inf, True),
        (math.inf, math.nan, True),
    ],
)
def test_only_weights_that_turn_non_finite_end_a_fit(start, end, stops):
    model = Plain()
    model.bound = nn.Parameter(torch.tensor([start]))
    callbacks = [] if end is None else [calling("on_train_end", lambda _, model: model.bound.data.fill_(end))]
    with pytest.raises(AmpGuardError, match="bound") if stops else contextlib.nullcontext():
        assert not fit(model, batches(2), SOUND, callbacks=callbacks).precision_plugin.incidents


class Forecaster(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.predictions = nn.Linear(8, 4), []

    def validation_step(self, batch, batch_idx):
        return {"prediction": self.net(batch[0]), "target": batch[1]}

    def on_validation_batch_end(self, outputs, *_):
        self.predictions.append(outputs["prediction"].float())


@pytest.mark.parametrize(
    ("labels", "inputs", "hot"),
    [([0], [], 4), ([4], [], 4), (range(6), [], 4), (range(6), [], 0), ([], [0], 4), ([0, 2], [], None)],
)
def test_nan_in_one_array_excuses_no_overflow(labels, inputs, hot):
    x, y = torch.ones(6, 4, 8), torch.ones(6, 4, 4)
    y[list(labels), 0, 0], x[inputs, 0, 0] = math.nan, math.nan
    x[[] if hot is None else hot] *= 1e5
    trainer, model = guarded(), Forecaster()
    trainer.validate(model, DataLoader(list(zip(x, y, strict=True)), batch_size=None), verbose=False)
    assert all(values.isfinite().all() for index, values in enumerate(model.predictions) if index not in inputs)
    assert [incident.cause for incident in trainer.precision_plugin.incidents] == ["overflow"] * (hot is not None)


@in_turn(("start", "found_at"), [(0, 0), (2, 2), (5, 8), (20, 37), (99, None)])
def test_a_dismissed_suspicion_is_looked_into_again(front_end, start, found_at):
    class Ramped(Plain):
        def __init__(self):
            super().__init__()
            self.keys, self.rows = nn.Linear(8, 64), nn.Embedding(64, 2)
            self.lookup = Apply(lambda scores: (scores + 8192).argmin(1))

        def training_step(self, batch, batch_idx):
            chosen = self.rows(self.lookup(self.keys(batch[0])))
            return self.loss(batch) / 8 + (batch_idx >= start) * F.mse_loss(chosen, self.net(batch[0]))

    incidents = front_end.train(Ramped(), batches(38), {"init_scale": 256}).incidents
    assert [incident.step for incident in incidents] == [found_at] * (found_at is not None)


BLOCKS = {
    "none": [],
    "enabled": [{"dtype": torch.float16}],
    "disabled": [{"enabled": False}],
    "two": [{"dtype": torch.bfloat16}, {"enabled": False}],
}


@pytest.mark.parametrize("blocks", BLOCKS.values(), ids=BLOCKS)
def test_autocast_around_the_loop_changes_no_repair(blocks):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.exact = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            hidden = self.body(x)
            with torch.autocast("cpu", enabled=False):
                exact = self.exact(x)
            return (hidden * 1e6 / 1e6).mean() + exact.mean()

    torch.manual_seed(0)
    with AmpGuard(model := Net(), init_scale=16) as guard, contextlib.ExitStack() as stack:
        for options in blocks:
            stack.enter_context(torch.autocast("cpu", **options))
        guard.backward(model, torch.randn(4, 8), optimizer=torch.optim.SGD(model.parameters()))
    assert guard.plan == {"": torch.float32, "body": torch.float16}


USES = [lambda s: s.buffer.write(b"."), lambda s: s.fileno(), lambda s: "é".encode(s.encoding), lambda s: s.flush()]


@in_turn(("stream", "use"), itertools.product(["stdout", "stderr"], USES))
def test_replays_have_streams_like_any_other(front_end, stream, use, capfd):
    model = Regressor(Apply(lambda x: (use(getattr(sys, stream)), x)[1]))
    assert front_end.train(model, batches(hot=[1])).incident.repaired


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
@pytest.mark.parametrize("name", ["validation_step", "test_step", "predict_step"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_step_may_be_none(name, on_class):
    model = type("Model", (Evaluated,), {name: None} if on_class else {})()
    setattr(model, name, None) if not on_class else None
    assert fit(model, batches(2), {"plan": [""]}, val=batches(1)).global_step == 2
