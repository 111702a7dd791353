"""On a GPU, host reads and dispatched ops are what a step costs, so they are counted here."""

import gc
import io
import logging
import queue
import sys
import types

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_amp_guard import AmpGuard, NonFiniteDetector
from tests.front_ends import in_turn, usually_through
from tests.models import BATCH, Regressor, batches, fit, fit_plain

QUIET_STEP = 11  # Neither audited nor sampled.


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


def deep(layers, **options):
    middle = nn.Sequential(*(nn.BatchNorm1d(16) for _ in range(layers)))
    return Regressor(middle, optimizer=torch.optim.SGD, **options)


@in_turn(("layers", "fused"), [(1, False), (1, True), (60, True), (60, False)])
def test_a_healthy_step_adds_few_ops_and_no_host_read(front_end, layers, fused):
    def count(train):
        """From the start of one batch to the start of the next, so that all the front end's work is included."""
        ops, reads = Ops(), Reads()

        def switch(batch_idx, guard):
            if batch_idx == QUIET_STEP:
                ops.__enter__()
                reads.__enter__()
            elif batch_idx == QUIET_STEP + 1:
                reads.__exit__(None, None, None)
                ops.__exit__(None, None, None)

        train(deep(layers, fused=fused), batches(QUIET_STEP + 2), before_batch=switch)
        return ops.count, reads.count

    (stock_ops, stock_reads), (ops, reads) = count(front_end.train_stock), count(front_end.train)
    assert reads == stock_reads + fused
    assert ops <= stock_ops + 20


class Largest(TorchDispatchMode):
    """Notes the size of the largest tensor that an op takes."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.size = max([self.size, *(arg.numel() for arg in tree_leaves(args) if isinstance(arg, torch.Tensor))])
        return op(*args, **kwargs or {})


@in_turn(
    ("loaded_at", "grows_at", "padding"),
    [(0, (), None), (5, (), None), *((None, (5, 7), padding) for padding in (-torch.inf, torch.inf, torch.nan))],
)
def test_a_large_buffer_that_is_loaded_or_grows_is_not_copied_in_each_step(front_end, loaded_at, grows_at, padding):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx in grows_at:
                self.mask = torch.full([60_000 + batch_idx], padding).index_fill(0, torch.arange(batch_idx), 0.0)
            return super().training_step(batch, batch_idx)

    def before_batch(batch_idx, guard):
        if batch_idx == loaded_at:
            model.load_state_dict(model.state_dict())
        elif batch_idx == QUIET_STEP:
            largest.__enter__()
        elif batch_idx == QUIET_STEP + 1:
            largest.__exit__(None, None, None)

    model, largest = Model(), Largest()
    model.register_buffer("mask", torch.ones(50_000))
    front_end.train(model, batches(QUIET_STEP + 2), {"init_scale": 1024}, before_batch=before_batch)
    assert 0 < largest.size < len(model.mask)


@pytest.mark.parametrize("guards", [True, False])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_large_buffer_that_a_hook_has_written_to_is_not_copied_in_each_step(guards, accumulate):
    class Averaging(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx in (10, 11):
                self.average.mul_(0.9)
            elif batch_idx == 2 * QUIET_STEP - 1:
                largest.__enter__()
            elif batch_idx == 2 * QUIET_STEP + 1:
                largest.__exit__(None, None, None)

    model, largest, loader = Averaging(), Largest(), batches(2 * QUIET_STEP + 2)
    model.register_buffer("average", torch.ones(50_000))
    if guards:
        fit(model, loader, {"init_scale": 1024}, accumulate_grad_batches=accumulate)
    else:
        fit_plain(model, loader, "bf16-mixed", callbacks=[NonFiniteDetector()], accumulate_grad_batches=accumulate)
    assert 0 < largest.size < len(model.average)


class Configured(nn.Module):
    """Keeps settings as the layers of a library do: in containers of its own, and in an object that all share."""

    def __init__(self, config):
        super().__init__()
        self.config, self.active, self.scaling = config, ["default"], {"default": [1.0]}


def with_idle_layers(count):
    model, config = Regressor(), types.SimpleNamespace(layers=[0, 1], rope={"theta": 1e4})
    model.idle = nn.ModuleList(Configured(config) for _ in range(count))
    return model


class Work:
    """Counts the package's Python calls, and the most objects that it keeps for the garbage collector to look at."""

    def __init__(self):
        self.calls = self.objects = 0

    def start(self):
        gc.collect()
        gc.disable()
        sys.setprofile(self._note)

    def stop(self):
        sys.setprofile(None)
        gc.enable()

    def _note(self, frame, event, _):
        if event == "call" and "lightning_amp_guard" in frame.f_globals.get("__name__", ""):
            self.calls, self.objects = self.calls + 1, max(self.objects, gc.get_count()[0])


def test_the_python_of_a_plain_step_hardly_grows_with_the_layers_of_a_library(front_end):
    def work_with(layers):
        work = Work()
        switch = {QUIET_STEP: work.start, QUIET_STEP + 1: work.stop}
        loader = batches(QUIET_STEP + 2)
        front_end.train(with_idle_layers(layers), loader, before_batch=lambda index, _: switch.get(index, list)())
        return work

    few, many = work_with(10), work_with(410)
    allowed = 1300 if front_end.name == "scaler" else 100  # It compares each layer's attributes around each call.
    assert many.calls - few.calls < allowed
    assert many.objects - few.objects < allowed


def test_nor_does_it_with_accumulation_or_a_step_that_builds_a_module(front_end):
    class Builds(nn.Module):
        calls = 0

        def forward(self, x):
            if self.calls % 4 == 0:
                self.activation = nn.ReLU()
            self.calls += 1
            return self.activation(x)

    def calls_with(layers):
        model, work = with_idle_layers(layers), Work()
        model.middle, switch = Builds(), {2 * 25: work.start, 2 * 27: work.stop}
        front_end.train(model, batches(2 * 28), accumulate=2, before_batch=lambda index, _: switch.get(index, list)())
        return work.calls

    assert calls_with(410) - calls_with(10) < 2 * (3000 if front_end.name == "scaler" else 600)


def test_a_loop_that_evaluates_in_every_step_does_not_walk_the_model_each_time():
    def calls_with(layers):
        model, work = with_idle_layers(layers), Work()
        optimizer = model.configure_optimizers()
        with AmpGuard(model) as guard:
            for index, (x, _) in enumerate(batches(QUIET_STEP + 1)):
                if index == QUIET_STEP:
                    work.start()
                with torch.no_grad():
                    guard.run(model.stem, x)
                guard.backward(lambda x: model(x).float().square().mean() / 8, x, optimizer=optimizer)
                optimizer.step()
            work.stop()
        return work.calls

    assert calls_with(410) - calls_with(10) < 200


def live_tensor_bytes():
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
    return sum(
        {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.layout == torch.strided
        }.values()
    )


def test_a_healthy_step_copies_neither_weights_nor_large_constants(front_end):
    def held_at_the_end_of_a_backward_pass(guarded):
        sizes = queue.SimpleQueue()

        def weigh(weight):
            if model.seen == 11 * BATCH:
                sizes.put(live_tensor_bytes())

        before = live_tensor_bytes()
        model = Regressor(nn.Sequential(nn.Linear(16, 8192), nn.Linear(8192, 16)), lr=1e-5)
        model.register_buffer("mask", torch.ones(512, 512))
        model.stem.weight.register_post_accumulate_grad_hook(weigh)
        type(front_end)().train(model, batches(11), guarded=guarded)  # A new one, which holds no earlier run.
        model.stem.weight._post_accumulate_grad_hooks.clear()  # The collector does not see this cycle.
        return sizes.get_nowait() - before

    ours, stock = map(held_at_the_end_of_a_backward_pass, (True, False))
    assert ours - stock < 2**18  # The weights and the mask are 2**20 bytes each.


def test_an_audit_leaves_no_tensor_to_the_garbage_collector(front_end):
    def collect(batch_idx, guard):
        gc.collect()
        gc.set_debug(0)
        counts.append(sum(type(value) is torch.Tensor for value in gc.garbage))
        gc.garbage.clear()
        if batch_idx < 3:
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL)

    counts = []
    front_end.train(Regressor(), batches(4), before_batch=collect)
    assert counts[1:] == [0, 0, 0]


@usually_through("loop")
def test_state_and_messages_stay_bounded_when_every_tenth_batch_is_bad(front_end, caplog):
    def checkpoint_bytes(steps):
        run = front_end.train(deep(1), batches(steps, nan=range(0, steps, 10)))
        assert run.incident.count == run.updates[1] == steps // 10
        content = io.BytesIO()
        torch.save(run.guard.state_dict() | {"monitors": None}, content)  # A Trainer stores those elsewhere.
        return len(content.getvalue())

    short = checkpoint_bytes(150)
    with caplog.at_level(logging.WARNING):
        caplog.clear()
        assert checkpoint_bytes(600) <= short + 64
    assert sum(name == "lightning_amp_guard" for name, _, _ in caplog.record_tuples) == 3


def test_an_overflow_costs_three_replays(front_end):
    assert front_end.train(Regressor(), batches(4, hot=[3])).incident.replays == 3 + (front_end.name == "scaler")


@in_turn("size", [500, 100, 50, 50, 50, 50])
def test_replays_do_not_grow_with_the_model(front_end, size):
    model = Regressor(nn.Sequential(*(nn.Identity() if index % 2 else nn.LayerNorm(16) for index in range(size))))
    # By design, the scaler spends one more on what its recording takes for constant.
    assert front_end.train(model, batches(1, hot=[0])).incident.replays == 3 + (front_end.name == "scaler")
