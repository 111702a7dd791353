import io
import math
from functools import partial

import lightning as L
import pytest
import torch
from PIL import Image
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_amp_guard._frontends.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard._frontends.callbacks.base import Monitors
from lightning_amp_guard._monitors import board, charts
from lightning_amp_guard._monitors.charts import HeatMap
from tests.callbacks.support import (
    Gain,
    Model,
    OpsPerStep,
    Shrink,
    batches,
    curve,
    events,
    fit,
    loud,
    mlp,
    same_weights,
)


def dense(**options):
    return ActivationRangeMonitor(every_n_steps=1, **options)


class Hooked(L.Callback):
    """The batches during which the model had hooks. List it last."""

    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if any(module._forward_hooks for module in model.modules()):
            self.batches.append(batch_idx)


def test_writes_headroom_histograms_and_a_heat_map(tmp_path):
    monitor = ActivationRangeMonitor(every_n_steps=2)
    trainer = fit(Model(loud(65504 / 8)), [monitor], 5, logs=tmp_path)
    assert curve(tmp_path, board.WORST_HEADROOM) == {0: 3, 2: 3, 4: 3}
    assert curve(tmp_path, board.HEADROOM + "net.1") == {0: 3, 2: 3, 4: 3}
    log = events(tmp_path)
    exponents = log.Histograms(board.EXPONENTS + "net.1")[0].histogram_value
    assert (exponents.max, exponents.num) == (13, 32)
    assert log.Histograms(board.GRADIENT_EXPONENTS + "net.1")
    picture = Image.open(io.BytesIO(log.Images(board.HEAT_MAP)[-1].encoded_image_string))
    assert charts._color(3) in {color for _, color in picture.getcolors(10**6)}
    assert not monitor.ranges["net.2"].activation.exposed
    assert not monitor.flagged and not trainer.callback_metrics


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true"])
def test_changes_nothing(precision):
    def train(callbacks):
        torch.manual_seed(0)
        model = Model(nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.Dropout(0.5, inplace=True), nn.Linear(8, 8)))
        fit(model, callbacks, 6, precision=precision)
        return model, torch.get_rng_state()

    (plain, plain_rng), (watched, watched_rng) = train([]), train([dense()])
    assert same_weights(plain, watched) and torch.equal(plain_rng, watched_rng)


@pytest.mark.parametrize(("precision", "peak"), [("16-mixed", 4.4e4), ("bf16-mixed", 2.6e5), ("32-true", 2.6e5)])
def test_warns_once_of_the_module_where_the_size_arises(precision, peak):
    torch.manual_seed(0)
    model = Model(nn.Sequential(nn.Linear(8, 8), nn.Sequential(Gain(peak), nn.Hardshrink()), Shrink()))
    monitor = dense()
    with pytest.warns(UserWarning, match=r"step 0: .* output of net\.1\.0 \((4\.4e4|2\.6e5)\); ") as caught:
        fit(model, [monitor], 3, precision=precision)
    assert sum("amp-guard" in str(entry.message) for entry in caught) == 1
    assert monitor.flagged == {"net.1.0": 0}


def test_flags_neither_fp32_outputs_nor_overflow_that_has_happened():
    monitor = dense()
    fit(Model(nn.Sequential(Gain(1e6), Shrink(), nn.Linear(8, 8), Gain(1e6), Shrink())), [monitor], 2)
    assert not monitor.ranges["net.0"].activation.exposed
    assert not monitor.ranges["net.3"].activation.finite
    assert not monitor.flagged


def test_scaled_gradients_that_overflow_are_routine():
    monitor = dense()
    fit(Model(), [monitor], 2, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**30))
    assert not monitor.ranges["net.2"].gradient.finite and not monitor.flagged


def test_default_samples_thin_out():
    hooked = Hooked()
    fit(Model(), [ActivationRangeMonitor(), hooked], 700, precision="32-true")
    assert hooked.batches == [1, 2, 3, 4, 6, 9, 13, 19, 28, 42, 63, 94, 141, 211, 316, 474, 674]


def test_samples_one_batch_of_an_accumulation_window():
    hooked = Hooked()
    fit(Model(), [ActivationRangeMonitor(every_n_steps=2), hooked], 9, accumulate_grad_batches=2)
    assert hooked.batches == [0, 4, 8]


def test_unsampled_steps_cost_no_op_and_sampled_ones_one_transfer(monkeypatch):
    transfers = []
    to_host = torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor.numel()) or to_host(tensor))
    plain, watched = OpsPerStep(), OpsPerStep()
    fit(Model(), [plain], 4)
    fit(Model(), [watched, ActivationRangeMonitor(every_n_steps=3)], 4)
    assert watched.steps[1:3] == plain.steps[1:3]
    assert watched.steps[3].count("_local_scalar_dense") == plain.steps[3].count("_local_scalar_dense")
    assert sum(size > 64 for size in transfers) == 2  # Lightning's teardown moves the weights, which are smaller.


def test_a_replayed_step_is_sampled_on_the_next(tmp_path):
    monitor = ActivationRangeMonitor(every_n_steps=4)

    class Replays(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch, batch_idx)
            if batch_idx in (0, 1, 4):
                Monitors(self).on_replay()
                assert not any(module._forward_hooks for module in self.modules())
            return loss

    fit(Replays(), [monitor], 9, logs=tmp_path)
    assert list(curve(tmp_path, board.WORST_HEADROOM)) == [2, 5, 8]


def test_an_exception_leaves_no_hooks_and_a_heat_map(tmp_path):
    class Raises(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch, 1 // (batch_idx - 2))

    model = Raises()
    with pytest.raises(ZeroDivisionError):
        fit(model, [dense()], 4, logs=tmp_path)
    assert not any(module._forward_hooks for module in model.modules())
    assert events(tmp_path).Images(board.HEAT_MAP)


def test_a_fault_in_a_hook_costs_a_warning():
    class Hostile(dict):
        def values(self):
            raise OSError("no")

    class Returns(nn.Linear):
        def forward(self, x):
            return Hostile(out=super().forward(x))

    class Unpacks(Model):
        def training_step(self, batch, batch_idx):
            return self.net(batch)["out"].mean()

    with pytest.warns(UserWarning, match="ActivationRangeMonitor.on_train_batch_end failed with OSError"):
        assert fit(Unpacks(Returns(8, 8)), [dense()], 3).global_step == 3


SELECTIVE = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default, torch.ops.aten.addmm.default]
)


@pytest.mark.parametrize(
    "options", [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SELECTIVE}]
)
def test_activation_checkpointing(options):
    class Recomputes(Model):
        def training_step(self, batch, batch_idx):
            return checkpoint(self.net[1:], self.net[0](batch), **options).float().square().mean()

    def build():
        torch.manual_seed(0)
        return Recomputes(nn.Sequential(nn.Linear(8, 8), nn.Identity(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))

    plain, watched, monitor = build(), build(), dense()
    fit(plain, [], 3)
    fit(watched, [monitor], 3)
    assert same_weights(plain, watched)
    assert monitor.ranges["net.2"].gradient.peak > 0


def compile_whole(model, **options):
    return torch.compile(model, **options)


def compile_part(model, **options):
    model.net = torch.compile(model.net, **options)
    return model


def compile_in_place(model, **options):
    model.net[0].compile(**options)
    return model


def compile_function(model, **options):
    net = model.net
    function = torch.compile(lambda batch: net(batch).square().mean(), **options)
    model.loss = lambda batch, batch_idx: function(batch)
    return model


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize(
    ("how", "eager", "seen"),
    [
        (compile_whole, False, set()),
        (compile_part, False, {"net"}),
        (compile_in_place, False, {"net.1"}),
        (compile_function, False, set()),
        (compile_whole, True, {"net.0.layers.0", "net.0.layers.1", "net.0.layers.2", "net.1"}),
        (compile_part, True, {"net.0.layers.0", "net.0.layers.1", "net.0.layers.2", "net.1"}),
    ],
)
def test_compiles_once_with_no_graph_break(how, eager, seen):
    class Plain(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch, None)

    torch.compiler.reset()
    counter = CompileCounter()
    model = how(Plain(nn.Sequential(Block(), nn.Linear(8, 8))), backend=counter, fullgraph=True)
    monitor = ActivationRangeMonitor(every_n_steps=None if how is compile_function else 2, eager_samples=eager)
    fit(model, [monitor], 6, precision="32-true")
    assert counter.frame_count == 1
    assert set(monitor.ranges) == seen


def test_a_huge_model_stays_readable(tmp_path):
    model = Model(nn.Sequential(nn.Linear(8, 8), *(nn.Softsign() for _ in range(1500))))
    fit(model, [dense()], 2, logs=tmp_path, precision="32-true")
    tags = events(tmp_path).Tags()
    assert len(tags["scalars"]) < 20 and len(tags["histograms"]) < 20
    assert sum(file.stat().st_size for file in tmp_path.glob("events*")) < 100_000


def test_the_heat_map_is_bounded_and_forgets_no_danger():
    table = HeatMap()
    table.mark(500, "repaired", ["moved"])
    for index in range(1000):
        cells = {f"m{module}": 5.0 + module for module in range(30)} | dict.fromkeys(
            ["repaired", "moved", "norm"], charts.WIDE
        )
        table.add(100 * index, cells | ({"m29": 0.5} if index == 123 else {}))
    assert len(table.steps) == charts.MOST_COLUMNS and len(table.rows) == charts.MOST_ROWS
    assert table.steps[0] == 0 and table.steps[-1] == 99_900
    assert 0.5 in table.rows["m29"] and {"repaired", "moved", "norm"} & set(table.rows) == {"repaired", "moved"}
    assert table.draw().shape[2] == 3


@pytest.mark.pretrained
def test_leaves_t5_small_alone():
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    class Translates(Model):
        def training_step(self, batch, batch_idx):
            return self.net(**inputs, labels=tokenizer(["Das Haus ist wunderbar.", "Gut."], **padded).input_ids).loss

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    padded = {"return_tensors": "pt", "padding": True}
    inputs = tokenizer([f"translate English to German: {text}" for text in ("The house is fine.", "Good.")], **padded)
    monitor = dense()
    model = Translates(T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").train())
    fit(model, [monitor], 3, data=batches(3))
    worst = min(entry.activation.headroom for entry in monitor.ranges.values() if entry.activation.exposed)
    assert 1 < worst < math.log2(65504 / 2000)
    assert not monitor.flagged
