"""Batching reads from the device, so that the host does not wait for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_amp_guard._utils.tensors import read_all

Answer = Callable[[], list[list[float]]]
"""Returns the values of the vectors that `Backlog.ask` was given, on the host."""
_LONGEST = 4096
"""The most questions that may wait. CUDA's allocator gives each of their vectors 512 bytes."""


def no_answer() -> list[list[float]]:
    """Return no vectors. It is the `Answer` for what was not measured."""
    return []


class Backlog:
    """Holds questions about tensors, and the work that needs their answers, until one transfer fetches them all.

    Unless it is `deferred`, work is done at once, and a question costs nothing if the work does not need its answer.
    """

    def __init__(self, *, deferred: bool) -> None:
        self.deferred = deferred
        self._questions: list[tuple[Sequence[Tensor], list[list[float]]]] = []
        self._work: list[Callable[[], None]] = []

    def ask(self, compute: Callable[[], Sequence[Tensor]]) -> Answer:
        """Return a function that gives the vectors from `compute` as lists. Only the next `add`'s work may call it."""
        if not self.deferred:
            return functools.cache(lambda: [vector.tolist() for vector in compute()])
        answer: list[list[float]] = []
        self._questions.append((compute(), answer))
        return answer.copy

    def add(self, work: Callable[..., None], *args: Any) -> None:
        """Have `work` called with `args` once the questions so far have their answers."""
        self._work.append(functools.partial(work, *args))
        if not self.deferred or len(self._questions) >= _LONGEST:
            self.flush()

    def flush(self) -> None:
        """Fetch all answers, in one transfer from each device, and run the pending work in order."""
        questions, self._questions = self._questions, []
        values = iter(read_all([vector for vectors, _ in questions for vector in vectors]))
        for vectors, answer in questions:
            answer += [next(values) for _ in vectors]
        pending, self._work = self._work, []
        for work in pending:
            work()
