"""Each batch has each effect once. A seed draws a program from parts, and a fault or none."""

import csv
import ctypes
import io
import logging
import os
import random
import signal
import sys
import threading
import types
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lightning_amp_guard import is_replaying
from tests.front_ends import in_turn, through
from tests.models import BATCH, Apply, Regressor, assert_identical, batches, fit, is_finite

STEPS, FAULTY, OPTIONS = 9, 7, {"init_scale": 256}

# A part sets itself up on a model. It returns what a step does to it, and what reads its state.


def attribute(model, tmp_path, request):
    model.total = 0.0
    return lambda: setattr(model, "total", model.total + 1), lambda: model.total


def large_tensor(model, tmp_path, request):
    model.bank = torch.zeros(50_000)
    return lambda: model.bank.add_(1), lambda: model.bank[-1].item()


def attribute_of_a_weight(model, tmp_path, request):
    weight = model.head.weight
    weight.uses = 0.0
    return lambda: setattr(weight, "uses", weight.uses + 1), lambda: weight.uses


def buffer_behind_a_pointer(model, tmp_path, request):
    model.register_buffer("table", torch.zeros(50_000))
    first = ctypes.c_float.from_address(model.table.data_ptr())
    return lambda: setattr(first, "value", first.value + 1), lambda: model.table[0].item()


def object_with_a_lock(model, tmp_path, request):
    class Pool:
        def __init__(self):
            self.lock, self.items = threading.Lock(), []

    model.pool = Pool()
    return lambda: model.pool.items.append(0.5), lambda: len(model.pool.items)


def thread_local(model, tmp_path, request):
    local = model.local = threading.local()
    local.total = 0.0
    return lambda: setattr(local, "total", local.total + 1), lambda: local.total


def array_of_objects(model, tmp_path, request):
    model.memory = np.empty(4 * STEPS, object)

    def count():
        return sum(entry is not None for entry in model.memory)

    return lambda: model.memory.put(count(), {"reward": 1.0}), count


def bound_method(model, tmp_path, request):
    draw, twin = random.Random(0).random, random.Random(0)
    numbers = [twin.random() for _ in range(9 * STEPS)]
    return lambda: draw(), lambda: numbers.index(draw())


def bit_generator(model, tmp_path, request):
    model.bits, words = np.random.PCG64(0), np.random.PCG64(0).random_raw(9 * STEPS).tolist()
    return lambda: model.bits.random_raw(), lambda: words.index(model.bits.random_raw())


TALLIES = """
def counter(count=0.0):
    def add(step):
        nonlocal count
        return (count := count + step)
    return add
def in_a_default(step, count=[0.0]):
    count[0] += step
    return count[0]
def add(step=1):
    global COUNT
    COUNT, add.calls = COUNT + step, add.calls + step
    return max(COUNT, add.calls, in_a_closure(step), in_a_default(step))
COUNT, add.calls, in_a_closure = 0.0, 0.0, counter()
"""


def python_module(model, tmp_path, request):
    module = sys.modules["tallies"] = types.ModuleType("tallies")
    module.__file__ = str(tmp_path / "tallies.py")
    exec(TALLIES, vars(module))
    request.addfinalizer(lambda: sys.modules.pop("tallies", None))
    return lambda: sys.modules["tallies"].add(), lambda: sys.modules["tallies"].add(0)


def file_opened_by_the_step(model, tmp_path, request):
    def write():
        with (tmp_path / "rows").open("a") as file:
            file.write("row\n")

    return write, lambda: len((tmp_path / "rows").read_text().split())


def file_kept_open(model, tmp_path, request):
    model.file = (tmp_path / "kept").open("w")
    request.addfinalizer(model.file.close)
    return lambda: model.file.write("row\n"), lambda: model.file.flush() or len((tmp_path / "kept").read_text().split())


def file_that_is_synced_and_read(model, tmp_path, request):
    def write():
        with open(tmp_path / "synced", "a+") as file:
            file.write("row\n")
            file.flush()
            os.fsync(file.fileno())
        assert (tmp_path / "synced").read_text()

    return write, lambda: len((tmp_path / "synced").read_text().split())


def history_that_is_rewritten(model, tmp_path, request):
    (path := tmp_path / "history").write_text("")
    return lambda: path.write_text(path.read_text() + "x"), lambda: len(path.read_text())


def csv_writer(model, tmp_path, request):
    path = tmp_path / "table"
    model.writer = csv.writer(file := path.open("w", buffering=1))
    request.addfinalizer(file.close)
    return lambda: model.writer.writerow([1, 2]), lambda: len(path.read_text().split())


def file_in_memory(model, tmp_path, request):
    model.text = io.StringIO()
    return lambda: print("row", file=model.text), lambda: len(model.text.getvalue().split())


def event_file(model, tmp_path, request):
    model.board = SummaryWriter(tmp_path / "events")
    request.addfinalizer(model.board.close)

    def count():
        model.board.close()
        return len(EventAccumulator(str(tmp_path / "events")).Reload().Scalars("row"))

    return lambda: model.board.add_scalar("row", 1.0, 0), count


def log_file(model, tmp_path, request):
    logger, handler = logging.getLogger(str(tmp_path)), logging.FileHandler(tmp_path / "log")
    logger.addHandler(handler)
    request.addfinalizer(handler.close)
    return lambda: logger.warning("row"), lambda: len((tmp_path / "log").read_text().split())


COUNTS = [
    attribute,
    large_tensor,
    attribute_of_a_weight,
    buffer_behind_a_pointer,
    object_with_a_lock,
    python_module,
    file_opened_by_the_step,
    file_kept_open,
    file_that_is_synced_and_read,
    history_that_is_rewritten,
    csv_writer,
    file_in_memory,
    event_file,
    log_file,
    thread_local,
    array_of_objects,
    bound_method,
    bit_generator,
]


class Program(Regressor):
    """From the batch `onset` on, each step adds one to its counts, draws from every generator and flips a flag."""

    def __init__(self, parts, onset, tmp_path, request):
        super().__init__()
        tmp_path.mkdir()
        self.spare, self.onset, self.draws = nn.Linear(1, 1), onset, []
        self.effects, self.readers = zip(*(part(self, tmp_path, request) for part in parts), strict=True)
        random.seed(0)
        np.random.seed(0)

    def training_step(self, batch, batch_idx):
        if batch_idx >= self.onset:
            for effect in self.effects:
                effect()
            self.draws.append((random.random(), np.random.randn(), torch.rand(()).item()))
            self.spare.bias.requires_grad = not self.spare.bias.requires_grad
        return super().training_step(batch, batch_idx)

    def counts(self):
        return [read() for read in self.readers]


@in_turn("seed", range(42))
def test_each_batch_has_each_effect_once(front_end, seed, tmp_path, request):
    rng = random.Random(seed)
    parts = dict.fromkeys([COUNTS[seed % len(COUNTS)], *rng.sample(COUNTS, 2)])
    onset, window, fault = rng.choice([0, FAULTY]), rng.choice([1, 1, 3]), rng.choice(["hot", "hot", "nan", None])

    def train(method, name):
        model = Program(parts, onset, tmp_path / name, request)
        run = method(model, batches(STEPS, **{fault: [FAULTY]} if fault else {}), OPTIONS, accumulate=window)
        return run, model, model.counts()

    _, stock, _ = train(front_end.train_stock, "stock")
    run, model, counts = train(front_end.train, "guarded")
    assert [incident.repaired for incident in run.incidents] == {"hot": [True], "nan": [False], None: []}[fault]
    assert is_finite(model)
    if fault == "nan":
        assert set(counts) <= {STEPS - onset, STEPS - onset - 1}
    else:
        assert counts == [STEPS - onset] * len(parts)
        assert model.draws == stock.draws
        assert model.spare.bias.requires_grad == stock.spare.bias.requires_grad


def test_a_file_that_the_step_opens_and_keeps_gets_the_later_rows(front_end, tmp_path):
    class Lazy(Regressor):
        file = None

        def training_step(self, batch, batch_idx):
            self.file = self.file or open(tmp_path / "rows", "a", buffering=1)  # noqa: SIM115
            print(batch_idx, file=self.file)
            return super().training_step(batch, batch_idx)

    model = Lazy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # A rollback drops the files that the failed runs have opened.
        incident = front_end.train(model, batches(3, hot=[0]), OPTIONS).incident
        model.file.close()
    assert (tmp_path / "rows").read_text().split() == ["0", "1", "2"]
    assert "had already appended to" in str(incident)


class Writing(Regressor):
    """Appends a row before its forward pass and one after it."""

    def __init__(self, path, middle=None):
        super().__init__(middle)
        self.file = path.open("w")

    def training_step(self, batch, batch_idx):
        print(f"before-{batch_idx}", file=self.file)
        loss = super().training_step(batch, batch_idx)
        print(f"after-{batch_idx}", file=self.file)
        return loss

    def rows(self):
        self.file.close()
        return Path(self.file.name).read_text().split()


def masks(x):
    return x.masked_fill(x > 1e3, -1e9)


def normalizes_its_gradient(x):
    x.register_hook(lambda gradient: gradient * 1e-3)
    return x


@in_turn("middle", [masks, normalizes_its_gradient])
def test_a_redo_adds_just_the_rows_that_the_first_run_did_not_reach(front_end, middle, tmp_path):
    model = Writing(tmp_path / "rows", Apply(middle))
    front_end.train(model, batches(2), OPTIONS)
    assert model.rows() == ["before-0", "after-0", "before-1", "after-1"]


def test_what_another_thread_appends_during_a_replay_is_kept(front_end, tmp_path):
    def have_a_thread_write(x):
        if is_replaying():
            thread = threading.Thread(target=model.file.write, args=["theirs\n"])
            thread.start()
            thread.join()
        return x

    model = Writing(tmp_path / "rows", Apply(have_a_thread_write))
    incident = front_end.train(model, batches(2, hot=[1]), OPTIONS).incident
    assert model.rows().count("theirs") >= incident.replays > 0
    assert model.rows().count("after-1") == 1


@in_turn("cause", ["data", "model"])
def test_a_sum_and_its_count_are_undone_together(front_end, cause):
    class Averaging(Regressor):
        def training_step(self, batch, batch_idx):
            self.total += 100 + 0 * batch[0].sum()
            self.count += 1
            fails = cause == "model" and batch_idx in (3, 4, 5)
            return super().training_step(batch, batch_idx) * (torch.nan if fails else 1)

    model = Averaging()
    model.count = 0
    model.register_buffer("total", torch.zeros(()))
    assert front_end.train(model, batches(nan=[3, 4, 5] * (cause == "data")), OPTIONS).incident.cause == cause
    assert (model.total.item(), model.count) == (500, 5)


@in_turn("length", [10, 5000])
def test_the_last_tensor_of_a_long_batch_is_put_back(front_end, length):
    class Halving(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[-2:], batch_idx)

    rows = [[*torch.zeros(length, BATCH), x, y] for x, y in batches(1, hot=[0])]
    expected = rows[0][-1] * 0.5
    assert front_end.train(
        Halving(), torch.utils.data.DataLoader(rows, None, collate_fn=list), OPTIONS
    ).incident.repaired
    assert torch.equal(rows[0][-1], expected)


def test_a_callback_hears_of_each_backward_pass_once():
    class Counter(L.Callback):
        passes = 0

        def on_before_backward(self, *_):
            self.passes += 1

    fit(Regressor(), batches(hot=[6]), OPTIONS, callbacks=[counter := Counter()])
    assert counter.passes == 8


@in_turn("error", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_in_a_replay_leaves_a_sound_model(front_end, error):
    class Interrupted(Regressor):
        def training_step(self, batch, batch_idx):
            if is_replaying():
                raise error
            return super().training_step(batch, batch_idx)

    model, handler = Interrupted(), signal.getsignal(signal.SIGINT)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        front_end.train(model, batches(hot=[3]), OPTIONS)
    signal.signal(signal.SIGINT, handler)  # Lightning ignores it from then on.
    assert is_finite(model)


def test_a_request_to_save_waits_for_the_repair(front_end, request):
    class Preempted(Regressor):
        def training_step(self, batch, batch_idx):
            if is_replaying() and not asked.locked():
                asked.acquire()
                signal.raise_signal(signal.SIGUSR1)
            return super().training_step(batch, batch_idx)

    model, asked, saves = Preempted(), threading.Lock(), []
    before = signal.signal(signal.SIGUSR1, lambda *_: saves.append((is_replaying(), is_finite(model))))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    assert front_end.train(model, batches(hot=[3]), OPTIONS).incident.repaired
    assert saves == [(False, True)]


@in_turn(("window", "hot"), [(1, 0), (3, 0), (3, FAULTY)])
def test_a_buffer_that_a_kernel_writes_is_put_back(front_end, window, hot):
    model = Regressor(Apply(lambda x: (model.table.numpy().__iadd__(x.detach().mean().item()), x)[1]))
    model.register_buffer("table", torch.zeros(50_000))
    incident = front_end.train(model, batches(STEPS, hot=[hot]), OPTIONS, accumulate=window).incident
    assert is_finite(model) and "not exact" not in str(incident)


@through("scaler")  # The others clear the gradients themselves.
def test_gradients_stay_in_the_flat_buffer_that_the_loop_clears(front_end):
    class Flat(torch.optim.SGD):
        def zero_grad(self):
            flat.zero_()

    model = Regressor(optimizer=Flat)
    flat = torch.zeros(len(weights := list(model.parameters())), 128)
    for weight, row in zip(weights, flat, strict=True):
        weight.grad = row[: weight.numel()].view_as(weight)
    run = front_end.train(model, batches(4, hot=[1]), OPTIONS)
    usual = front_end.train(Regressor(optimizer=torch.optim.SGD), batches(4, hot=[1]), OPTIONS)
    assert_identical(run.weights, usual.weights)
