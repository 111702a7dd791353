"""Setting up the guard for a loop that no framework drives."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from lightning_amp_guard._distributed.parallel import Parallel
from lightning_amp_guard._distributed.ranks import SOLO
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.monitors import Monitors
from lightning_amp_guard._frontends.loop.optimizers import Optimizers
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Call, Step
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._monitors.board import Writer
from lightning_amp_guard._plan.weights import widen_modules
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._run.guard_state import GuardState, Results
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._run.run import Run

_Closing = TypeVar("_Closing", bound="Closing")


class LoopParts:
    """A guard with its run, its monitors and the wrappers of its model. `stack` ends what has been started.

    Args:
        world_size: That of the launcher, if one has started the processes.
        around: The state outside the model, and `device` that of the steps, if a framework knows them.
        enabled: Whether half weights are made trainable.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        vocabulary: Vocabulary,
        world_size: int | None = None,
        *,
        around: OuterState | None = None,
        device: torch.device | None = None,
        enabled: bool = True,
    ) -> None:
        root, device, state = backend.root, device or backend.device, GuardState(options.first_scale)
        self.modules, self.updates = backend.modules, 0
        self.parallel = Parallel(backend.modules, device, world_size)
        self.monitors, self.optimizers = Monitors(backend.modules), Optimizers(root)
        self.around = _AroundLoop(options.state, self.optimizers.known)
        ranks = self.parallel.ranks
        self.run = Run(root, around or self.around, ranks, device, options, state, vocabulary, self.monitors)
        if widened := options.widen(root) if enabled else []:
            for wrapper in self.parallel.wrappers:
                wrapper.new_reducer()  # Its buckets have the dtypes that the weights had.
        self.guard = Guard(self.run, widened)
        self.stack = contextlib.ExitStack()

    def open(
        self, log_dir: str | os.PathLike[str] | None, writers: Sequence[Writer] = (), folder: str | None = None
    ) -> None:
        """Start the logs and the emulation, for a loop that runs until the end. The arguments are as for `Monitors`."""
        run = self.run
        self.monitors.open(run, list(writers), os.fspath(log_dir) if log_dir else None, folder)
        self.stack.enter_context(run.emulating())
        for callback in (self.monitors.close, run.summarize, self.optimizers.close):
            self.stack.callback(callback)
        self.stack.callback(run.attachment.attach, None)
        self.stack.callback(self._check_weights)

    def _check_weights(self) -> None:
        """Report weights that the last update has spoiled. Ranks need not close together, so each looks at its own."""
        if sys.exc_info()[1] is None:
            self.guard.check_weights(SOLO, stops=False)

    def add_step(self, call: Callable[[Call], Any], reducing: Sequence[Any], **fields: Any) -> Training:
        """Add a training step whose gradients these DDP wrappers reduce. `fields` are more of those of `Step`."""
        parallel, device = self.parallel, self.run.device
        usual: dict[str, Any] = {
            "muted": lambda _: parallel.bypassed(),
            "ranks": parallel.ranks_of(reducing),
            "stand_in": lambda _: torch.full((), math.nan, device=device),
        }
        if parallel.wrappers:
            usual["around"] = lambda call: parallel.syncing(reducing, is_last=call.is_last)
        return self.guard.add(Step(call, **usual | fields))

    def before_window(self, training: Training, *wrappers: Wrapper) -> None:
        """Call on all ranks before a training step's first micro-batch. With DDP's wrappers it may be a collective."""
        for wrapper in wrappers:
            wrapper.before_step(training=True)
        self.monitors.before_step(self.guard, training.step)

    def state_dict(self) -> dict[str, Any]:
        return self.run.guard_state.state_dict() | {"step": self.updates, "monitors": self.monitors.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` gave, or the state of a Trainer's plugin."""
        self.run.attachment.attach(None)
        self.run.guard_state.load_state_dict(state)
        self.guard.follow_scales()
        widen_modules(self.run.model, set(self.run.guard_state.widened))
        if "monitors" in state:
            self.monitors.load_state_dict(state["monitors"])
        self.updates = state.get("step", 0)


class Closing(Results):
    """A front end that is a context manager."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Closing) -> _Closing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _AroundLoop(OuterState):
    """What a loop's steps reach besides the model: the function that is being called, and the optimizers."""

    def __init__(self, stateful: Sequence[Any], known: Iterable[Optimizer]) -> None:
        self.stateful, self._known = stateful, known
        self.function: Any = None
        self.stepping: Iterable[Optimizer] = ()

    def optimizers(self) -> Iterable[Optimizer]:
        return self.stepping

    def roots(self) -> Mapping[str, Any]:
        inner = self.function.func if isinstance(self.function, functools.partial) else self.function
        return {f"{getattr(inner, '__qualname__', type(inner).__name__)}()": self.function}

    def distant_roots(self) -> Mapping[str, Any]:
        return {
            f"optimizers[{index}].{name}": getattr(optimizer, name, None)
            for index, optimizer in enumerate(self._known)
            for name in ("param_groups", "state")
        }
