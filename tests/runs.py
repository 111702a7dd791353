"""What a test asks of a front end, and what it gets back."""

import copy
import dataclasses
import functools
import itertools
import queue
from collections.abc import Callable, Iterable

import torch
from torch import nn

SCALER_OPTIONS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval")


@dataclasses.dataclass(frozen=True)
class Job:
    model: nn.Module
    loader: Iterable
    options: dict
    """The guard's options."""
    guarded: bool = True
    accumulate: int = 1
    clip: float | None = None
    clip_by: str = "norm"
    """Or "value"."""
    epochs: int = 1
    """With those that a resumed run has behind it."""
    resume: str | None = None
    """A file that `Run.save` wrote."""
    before_batch: Callable | None = None
    """Gets the batch's index and the guard, outside the step. A loop calls it for a whole window at once."""

    @property
    def dtype(self):
        dtype = self.options.get("dtype", torch.float16)
        return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(dtype, dtype)

    def stock_scaler(self):
        options = {name: value for name, value in self.options.items() if name in SCALER_OPTIONS}
        return torch.amp.GradScaler("cpu", enabled=self.dtype == torch.float16, **options)

    def windows(self):
        """For each update of one epoch, a list of (batch, index)."""
        items = ((batch, index) for index, batch in enumerate(self.loader))
        while window := list(itertools.islice(items, self.accumulate)):
            yield window


class Run:
    """The result of a run through any front end. It reads the guard through public names only."""

    def __init__(self, model):
        self.model = model
        self.guard = None
        """Has `plan`, `training_plan`, `incidents` and `state_dict()`. A stock run has none."""
        self.optimizer = None
        self.save = None
        """Writes a checkpoint to the path that it is given."""
        self.steps = 0
        """The updates that were attempted."""
        self.logged = {}
        """The last values of `self.log`, where the front end keeps them."""
        self.outputs = None
        """What each `predict_step` returned."""
        self.state = None
        """A copy of all that training left behind, to compare with another run's."""
        self.calls = []
        """The batch index of each call of the training step, replays and redos included."""
        self._calls = queue.SimpleQueue()  # No rollback reaches into it.

    def counting(self, training_step):
        note = self._calls.put

        @functools.wraps(training_step)
        def counted(model, batch, batch_idx):
            note(batch_idx)
            return training_step(model, batch, batch_idx)

        return counted

    def finish(self):
        model = self.model
        state = {"weights": model.state_dict(), "optimizer": self.optimizer.state_dict()["state"]}
        state |= {"rng": torch.get_rng_state(), "logged": self.logged, "steps": self.steps}
        state |= {name: getattr(model, name) for name in ("losses", "seen") if hasattr(model, name)}
        state |= {"metric": model.error.metric_state} if hasattr(model, "error") else {}
        self.state = copy.deepcopy(state)
        self.calls = [self._calls.get() for _ in range(self._calls.qsize())]

    @property
    def weights(self):
        return self.state["weights"]

    @property
    def incidents(self):
        return self.guard.incidents

    @property
    def incident(self):
        """The only one."""
        assert len(self.incidents) == 1, "\n".join(map(str, self.incidents)) or "no incident"
        return self.incidents[0]

    @property
    def plan(self):
        return self.guard.plan

    @property
    def dismissed(self):
        """The count of dismissed suspicions."""
        return self.guard.state_dict()["dismissed"]

    @property
    def updates(self):
        """(applied, skipped)"""
        (count,) = record_of_the_optimizer(self.guard.state_dict())["updates"]
        return count["applied"], count["skipped"]

    @property
    def scale(self):
        return record_of_the_optimizer(self.guard.state_dict())["scaler"]["scale"]


def record_of_the_optimizer(state):
    """The part of a guard's state with the loss scale and the counts. `AmpGuard` has one for each optimizer."""
    (record,) = state["optimizers"].values() if state.get("optimizers") else [state]
    return record
