"""Timing several Trainers side by side: each runs in its own thread, and they take turns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lightning as L
import torch


class Turns(L.Callback):
    """Times one Trainer's steps. The first includes its set-up, and one more at the end is its tear-down."""

    def __init__(self, device: str, steps_a_turn: int) -> None:
        self._steps_a_turn = steps_a_turn
        self.seconds: list[float] = []
        self.done = False
        self._device = device
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._started = 0.0

    def _now(self) -> float:
        if self._device == "cpu":
            return time.thread_time()  # With one compute thread, this leaves out what else the machine does.
        torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(self._now() - self._started)
        if len(self.seconds) % self._steps_a_turn == 0:
            self._stopped.release()
            self._go.acquire()
        self._started = self._now()

    def run(self, fit: Callable[[], None]) -> None:
        self._go.acquire()
        self._started = self._now()
        try:
            fit()
        finally:
            self.seconds.append(self._now() - self._started)
            self.done = True
            self._stopped.release()

    def take_turn(self) -> None:
        self._go.release()
        self._stopped.acquire()


def interleave(runs: Sequence[tuple[Turns, Callable[[], None]]]) -> None:
    with ThreadPoolExecutor(len(runs)) as pool:
        futures = [pool.submit(turns.run, fit) for turns, fit in runs]
        while waiting := [turns for turns, _ in runs if not turns.done]:
            for turns in waiting:
                turns.take_turn()
        for future in futures:
            future.result()
