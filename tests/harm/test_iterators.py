"""Iterators that a step draws from: untouched in a healthy run, and put back or named after a failure."""

import collections
import itertools
import queue
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_amp_guard import NonFiniteDetector
from tests.front_ends import in_turn
from tests.models import Regressor, batches, fit_plain

COUNT = 40


class Counter:
    position = 0

    def __next__(self):
        self.position += 1
        return self.position - 1


class Wrapping:
    def __init__(self):
        self.inner = iter(DataLoader(range(COUNT)))

    def __next__(self):
        return next(self.inner)


class InTuple:
    def __init__(self):
        self.sources = (iter(range(COUNT)),)

    def __next__(self):
        return next(self.sources[0])


class Queued:
    def __init__(self):
        self.items = queue.Queue()
        for item in range(COUNT):
            self.items.put(item)

    def __next__(self):
        return self.items.get_nowait()


def lines():
    Path("lines.txt").write_text("\n".join(map(str, range(COUNT))))
    return open("lines.txt")


PUT_BACK = {
    "generator": lambda: (item for item in range(COUNT)),
    "itertools": lambda: itertools.cycle(range(COUNT)),
    "DataLoader": lambda: iter(DataLoader(range(COUNT))),
    "object": Counter,
    "object around a DataLoader": Wrapping,
    "CombinedLoader": lambda: iter(CombinedLoader(DataLoader(range(COUNT)))),
}
OUT_OF_REACH = {"queue": Queued, "tuple": InTuple, "file": lines}
HOLDERS = {"attribute": (lambda it: it,) * 2, "dict": (lambda it: {"a": it}, lambda held: held["a"])}
HOLDERS["deque"] = (lambda it: collections.deque([it]), lambda held: held[0])
HOLDERS["list"] = (lambda it: [it], lambda held: held[0])


class Drawing(Regressor):
    def __init__(self, iterator, holder="attribute"):
        super().__init__()
        wrap, self.unwrap = HOLDERS[holder]
        self.source, self.drawn, self.kinds = wrap(iterator), [], set()

    def training_step(self, batch, batch_idx):
        item = next(iterator := self.unwrap(self.source))
        self.drawn.append(int(item[0] if isinstance(item, tuple) else item))
        self.kinds.add(type(iterator))
        return super().training_step(batch, batch_idx)


@in_turn(("kind", "holder", "hot"), itertools.product(PUT_BACK, HOLDERS, [0, 3]))
def test_a_redo_draws_the_same_item(front_end, kind, holder, hot):
    model = Drawing(iterator := PUT_BACK[kind](), holder)
    incident = front_end.train(model, batches(5, hot=[hot])).incident
    assert incident.repaired and "not exact" not in str(incident)
    assert model.drawn == [0, 1, 2, 3, 4] and model.unwrap(model.source) is iterator


@in_turn(("kind", "holder"), itertools.product(OUT_OF_REACH, HOLDERS))
def test_one_that_cannot_go_back_is_named_and_replays_use_up_nothing(front_end, kind, holder):
    model = Drawing(iterator := OUT_OF_REACH[kind](), holder)
    incident = front_end.train(model, batches(5, hot=[3])).incident
    assert incident.repaired and "could not put back what it drew from" in str(incident)
    assert model.drawn == [0, 1, 2, 4, 5] and int(next(iterator)) == 6
    getattr(iterator, "close", str)()


@in_turn("make", [Counter, Wrapping, Queued, PUT_BACK["CombinedLoader"]])
def test_a_healthy_step_has_the_object_itself(front_end, make):
    front_end.train(model := Drawing(iterator := make()), batches(3))
    assert (model.kinds, model.drawn) == ({type(iterator)}, [0, 1, 2])


def test_a_generator_takes_what_is_sent_and_is_the_same_under_two_names(front_end):
    def totals():
        total = 0
        while True:
            total += yield total

    class Sending(Regressor):
        def training_step(self, batch, batch_idx):
            assert self.totals is self.alias
            self.total = self.totals.send(batch_idx)
            return super().training_step(batch, batch_idx)

    model = Sending()
    model.totals = model.alias = totals()
    next(model.totals)
    assert front_end.train(model, batches(5, hot=[3])).incident.repaired and model.total == 10


@in_turn("hot", [0, 3])
def test_a_redo_gets_an_item_as_it_was_before_the_step_edited_it(front_end, hot):
    class Editing(Regressor):
        def training_step(self, batch, batch_idx):
            self.total += next(self.extras).pop("weight").mul_(2).item()
            return super().training_step(batch, batch_idx)

    model = Editing()
    model.total, model.extras = 0.0, ({"weight": torch.ones(())} for _ in range(COUNT))
    assert front_end.train(model, batches(5, hot=[hot])).incident.repaired and model.total == 10


def test_a_loader_that_runs_out_in_the_failing_step_starts_over_once(front_end):
    class Cycling(Drawing):
        def training_step(self, batch, batch_idx):
            try:
                return super().training_step(batch, batch_idx)
            except StopIteration:
                self.source = iter(DataLoader(range(3)))
                return super().training_step(batch, batch_idx)

    front_end.train(model := Cycling(iter(DataLoader(range(3)))), batches(5, hot=[3]))
    assert model.drawn == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("make", [PUT_BACK["generator"], Queued])
def test_the_replays_of_a_monitor_use_up_nothing(make):
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="overflow"):
        fit_plain(model := Drawing(make()), batches(5, hot=[2]), callbacks=[NonFiniteDetector()])
    assert model.drawn == [0, 1, 2, 3, 4]
