"""On a GPU, host reads and dispatched ops are what a step costs, so they are counted here."""

import gc
import io
import logging

import lightning as L
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_amp_guard import ActivationRangeMonitor
from tests.models import Regressor, batches, count_updates, fit, fit_plain, only_incident, outcome

QUIET_STEP = 50  # Neither audited nor sampled.


class Ops(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in (
            "item",
            "tolist",
            "__bool__",
            "__float__",
            "__int__",
            "numpy",
            "equal",
            "cpu",
        )
        return function(*args, **kwargs or {})


class Count(L.Callback):
    """Counts from the end of one batch to the end of the next, so that every callback's hooks are included."""

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == QUIET_STEP - 1:
            self.ops, self.reads = Ops().__enter__(), Reads().__enter__()
        elif batch_idx == QUIET_STEP:
            self.reads.__exit__(None, None, None)
            self.ops.__exit__(None, None, None)


def deep(layers, **options):
    middle = nn.Sequential(*(nn.BatchNorm1d(16) for _ in range(layers)))
    return Regressor(middle, optimizer=torch.optim.SGD, **options)


@pytest.mark.parametrize("layers", [1, 60])
@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_step_adds_few_ops_and_no_host_read(layers, fused):
    stock, ours = Count(), Count()
    fit_plain(deep(layers, fused=fused), batches(QUIET_STEP + 1), callbacks=[stock])
    fit(deep(layers, fused=fused), batches(QUIET_STEP + 1), callbacks=[ours])
    assert ours.reads.count == stock.reads.count + fused
    assert ours.ops.count <= stock.ops.count + 20


def test_later_samples_of_a_large_model_give_every_peak_for_a_third_of_the_kernels():
    class CountSample(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            self.ops = Kernels().__enter__()

        def on_train_batch_end(self, trainer, *_):
            self.ops.__exit__(None, None, None)
            counts.append(self.ops.count)
            samples.append(monitor.ranges)

    class Kernels(Ops):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op.overloadpacket.__name__ in ("aminmax", "copy_")
            return op(*args, **kwargs or {})

    counts, samples, monitor = [], [], ActivationRangeMonitor(every_n_steps=1)
    fit_plain(deep(100), batches(13), callbacks=[monitor, CountSample()], scaler=torch.amp.GradScaler("cpu", 64))
    assert max(counts[1:]) < counts[0] / 3 + 10
    for path, entry in samples[1].items():
        assert entry.activation.peak != samples[0][path].activation.peak
        assert len({sample[path].gradient.peak for sample in samples}) > 1


def test_buffers_that_are_copied_together_are_put_back_apart():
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

    repaired = outcome(fit(Regressor(Rebinding()), batches(hot=[6]), {"audit": False}))["weights"]
    assert repaired["middle.grown"].shape == (9,)
    for name in ("rebound", "steady", "matrix"):
        torch.testing.assert_close(repaired[f"middle.{name}"].max(), repaired["middle.grown"].sum())


def live_tensor_bytes():
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
    return sum(
        {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.layout == torch.strided
        }.values()
    )


def test_a_healthy_step_copies_neither_weights_nor_large_constants():
    class Weigh(L.Callback):
        def on_after_backward(self, trainer, pl_module):
            if trainer.global_step == 10:
                self.held = live_tensor_bytes() - self.before

    def run(train):
        weigh = Weigh()
        weigh.before = live_tensor_bytes()
        model = Regressor(nn.Sequential(nn.Linear(16, 8192), nn.Linear(8192, 16)), lr=1e-5)
        model.register_buffer("mask", torch.ones(512, 512))
        train(model, batches(11), callbacks=[weigh])
        return weigh.held

    assert run(fit) - run(fit_plain) < 2**18  # The weights and the mask are 2**20 bytes each.


def test_state_and_messages_stay_bounded_when_every_tenth_batch_is_bad(caplog):
    def checkpoint_bytes(steps):
        trainer = fit(deep(1), batches(steps, nan=range(0, steps, 10)))
        assert only_incident(trainer).count == count_updates(trainer)[0][1] == steps // 10
        content = io.BytesIO()
        torch.save(trainer.precision_plugin.state_dict(), content)
        return len(content.getvalue())

    short = checkpoint_bytes(150)
    with caplog.at_level(logging.WARNING):
        caplog.clear()
        assert checkpoint_bytes(600) <= short + 64
    assert sum(name == "lightning_amp_guard" for name, _, _ in caplog.record_tuples) == 3


@pytest.mark.parametrize("size", [50, 500])
def test_replays_do_not_grow_with_the_model(size):
    model = Regressor(nn.Sequential(*(nn.Identity() if index % 2 else nn.LayerNorm(16) for index in range(size))))
    assert only_incident(fit(model, batches(1, hot=[0]))).replays == 3
