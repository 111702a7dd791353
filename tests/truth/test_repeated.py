"""An effect that replays repeat, and that nothing can undo, is named with its line. No other is."""

import io
import logging
import multiprocessing
import pickle
import queue
import re
import shelve
import socket
import sqlite3
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

from tests.front_ends import in_turn
from tests.models import Regressor, batches, fit
from tests.repair.test_once import COUNTS, OPTIONS

# A part returns what a step does, and the call that is to be named.


def simple_queue(model, tmp_path, request):
    items = queue.SimpleQueue()
    return lambda: items.put(1), "SimpleQueue.put"


def queue_with_a_lock(model, tmp_path, request):
    model.items = queue.Queue()
    return lambda: model.items.put_nowait(1), "Queue.put_nowait"


def queue_that_is_drawn_from(model, tmp_path, request):
    items = queue.Queue()
    items.queue.extend(range(100))
    return lambda: items.get(), "Queue.get"


def connected_socket(model, tmp_path, request):
    ours, theirs = socket.socketpair()
    request.addfinalizer(lambda: (ours.close(), theirs.close()))
    return lambda: ours.sendall(b"."), "socket.sendall"


def database(model, tmp_path, request):
    connection = sqlite3.connect(":memory:")
    request.addfinalizer(connection.close)
    connection.execute("create table steps (one)")
    return lambda: connection.execute("insert into steps values (1)"), "Connection.execute"


def shared_value(model, tmp_path, request):
    count = multiprocessing.Value("i")
    return lambda: setattr(count, "value", count.value + 1), "Synchronized.setvalue"


def another_process(model, tmp_path, request):
    return lambda: subprocess.run([sys.executable, "-Sc", ""], check=True), "_posixsubprocess.fork_exec"


def open_binary_file(model, tmp_path, request):
    file = (tmp_path / "rows").open("wb")
    request.addfinalizer(file.close)
    return lambda: file.write(b"."), "BufferedWriter.write"


def file_that_is_overwritten(model, tmp_path, request):
    return lambda: (tmp_path / "latest").write_text("."), "TextIOWrapper.write"


def shelf(model, tmp_path, request):
    items = shelve.open(str(tmp_path / "shelf"))  # noqa: SIM115
    request.addfinalizer(items.close)
    return lambda: items.update(steps=1), "DbfilenameShelf.__setitem__"


def saved_tensor(model, tmp_path, request):
    return lambda: torch.save(torch.ones(1), tmp_path / "tensor"), "write_record"


OUTPUTS = [
    shelf,
    saved_tensor,
    simple_queue,
    queue_with_a_lock,
    queue_that_is_drawn_from,
    connected_socket,
    database,
    shared_value,
    another_process,
    open_binary_file,
    file_that_is_overwritten,
]


class Acting(Regressor):
    effects = ()

    def training_step(self, batch, batch_idx):
        for effect in self.effects:
            effect()
        return super().training_step(batch, batch_idx)


@in_turn("part", OUTPUTS)
def test_an_output_is_named_in_the_incident_and_the_summary(front_end, part, tmp_path, request, caplog):
    model = Acting()
    effect, call = part(model, tmp_path, request)
    model.effects = [effect]
    incident = front_end.train(model, batches(2, hot=[1]), OPTIONS).incident
    line = f"{call} at {__file__}:{effect.__code__.co_firstlineno}"
    assert incident.repaired and line in str(incident)
    assert line in caplog.messages[-1]
    assert sys.getprofile() is None


def test_what_is_undone_or_dropped_is_not_named(front_end, tmp_path, request):
    model, logger = Acting(), logging.getLogger(f"console {tmp_path}")
    logger.addHandler(logging.StreamHandler(sys.__stderr__))
    model.effects = [part(model, tmp_path, request)[0] for part in COUNTS]
    model.effects += [lambda: logger.warning(""), lambda: sys.stdout.write(""), lambda: np.zeros(1).put(0, 1)]
    details = front_end.train(model, batches(2, hot=[1]), OPTIONS).incident.details
    # The front end counts the calls of the step in a queue.
    assert not any(re.search(r"repeated (?!SimpleQueue.put at \S+runs.py:\d+,)", line) for line in details)


def test_a_binary_file_that_compiled_code_writes_to_is_named(front_end, tmp_path):
    model = Acting()
    with (tmp_path / "rows").open("wb") as model.file:
        model.effects = [lambda: pickle.dump(1, model.file)]
        assert "could not put back file" in str(front_end.train(model, batches(2, hot=[1]), OPTIONS).incident)


def test_a_replay_reaches_no_log_handler(front_end, caplog):
    model = Acting()
    model.effects = [lambda: logging.getLogger("the user's").warning("a step")]
    front_end.train(model, batches(2, hot=[1]), OPTIONS)
    assert caplog.messages.count("a step") == 3  # As with what it prints, the redo is heard.


def test_an_object_that_cannot_be_looked_at_does_not_end_the_run(front_end):
    class Nameless(io.RawIOBase):
        name = property(lambda self: 1 / 0)

        def send(self):
            pass

    model = Acting()
    model.effects = [Nameless().send]
    assert front_end.train(model, batches(2, hot=[1]), OPTIONS).incident.repaired


def test_a_profiler_stays_in_place(front_end):
    def profile(*_):
        pass

    def start(batch_idx, guard):
        sys.setprofile(profile if batch_idx == 1 else None)

    try:
        incident = front_end.train(Regressor(), batches(2, hot=[1]), OPTIONS, before_batch=start).incident
        assert incident.repaired and "unseen under a profiler" in str(incident)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)


@in_turn("is_mapped", [True, False])
def test_an_array_that_is_not_saved_is_named(front_end, is_mapped, tmp_path, monkeypatch):
    module = types.ModuleType("tables")
    module.__file__ = str(tmp_path / "tables.py")
    module.visits = np.memmap(tmp_path / "visits", mode="w+", shape=4) if is_mapped else np.zeros(1 << 22)
    monkeypatch.setitem(sys.modules, "tables", module)
    assert "in tables.visits is unchecked" in str(front_end.train(Regressor(), batches(2, hot=[1]), OPTIONS).incident)


@pytest.mark.parametrize("is_file", [True, False])
def test_what_a_hook_sends_before_its_dtype_error_is_not_repeated_in_silence(is_file, tmp_path, caplog):
    items = queue.SimpleQueue()

    def append():
        with (tmp_path / "rows").open("a") as file:
            file.write("row")

    class Mixing(Regressor):
        def on_train_epoch_end(self):
            append() if is_file else items.put(1)
            torch.ones(2, 2).half() @ torch.ones(2, 2)

    assert fit(Mixing(), batches(1)).precision_plugin.incidents[0].repaired
    assert (tmp_path / "rows").read_text() == "row" if is_file else "repeated SimpleQueue.put" in caplog.text
