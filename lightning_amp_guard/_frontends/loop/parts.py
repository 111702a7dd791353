"""Setting up the guard for a loop that no framework drives."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_amp_guard._distributed.parallel import Parallel
from lightning_amp_guard._distributed.ranks import SOLO
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.monitors import Monitors
from lightning_amp_guard._frontends.loop.optimizers import Optimizers
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._monitors.board import Writer
from lightning_amp_guard._plan.weights import widen_modules
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._run.guard_state import GuardState
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._run.run import Run


class LoopParts:
    """A guard with its run, its monitors and the wrappers of its model. `open` starts them, and `stack` ends them.

    `world_size` is that of the launcher, if one has started the processes.
    """

    def __init__(
        self, backend: Backend, options: Options, vocabulary: Vocabulary, world_size: int | None = None
    ) -> None:
        root, device, state = backend.root, backend.device, GuardState(options.first_scale)
        self.modules = backend.modules
        self.parallel = Parallel(backend.modules, device, world_size)
        self.monitors, self.optimizers = Monitors(backend.modules), Optimizers(root)
        self.around = _AroundLoop(options.state, self.optimizers.known)
        self.run = Run(root, self.around, self.parallel.ranks, device, options, state, vocabulary, self.monitors)
        self.stack = contextlib.ExitStack()
        self.guard = Guard(self.run, [])

    def open(
        self, log_dir: str | os.PathLike[str] | None, writers: Sequence[Writer] = (), folder: str | None = None
    ) -> None:
        """Make the weights trainable, and start the logs and the emulation. The arguments are those of `Monitors`."""
        run = self.run
        if widened := run.options.widen(run.model):
            for wrapper in self.parallel.wrappers:
                wrapper.new_reducer()  # Its buckets have the dtypes that the weights had.
        self.guard = Guard(run, widened)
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

    def before_window(self, step: Step) -> None:
        """Call on all ranks before a training step's first micro-batch. It may be a collective."""
        for wrapper in self.parallel.wrappers:
            wrapper.before_step(training=True)
        self.monitors.before_step(self.guard, step)

    def state_dict(self, updates: int) -> dict[str, Any]:
        """Return plain data, after so many `updates`."""
        return self.run.guard_state.state_dict() | {"step": updates, "monitors": self.monitors.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> int:
        """Load such data or that of a Trainer's plugin, and return the number of updates."""
        self.run.guard_state.load_state_dict(state)
        widen_modules(self.run.model, set(self.run.guard_state.widened))
        if "monitors" in state:
            self.monitors.load_state_dict(state["monitors"])
        return state.get("step", 0)


class _AroundLoop(OuterState):
    """What a loop's steps reach besides the model: the function that is being called, and the optimizers."""

    def __init__(self, stateful: Sequence[Any], known: Iterable[Optimizer]) -> None:
        self.stateful, self._known = stateful, known
        self.function: Any = None
        self.stepping: Iterable[Optimizer] = ()

    def optimizers(self) -> Iterable[Optimizer]:
        return self.stepping

    def roots(self) -> Mapping[str, Any]:
        inner = getattr(self.function, "func", self.function)
        return {f"{getattr(inner, '__qualname__', type(inner).__name__)}()": self.function}

    def distant_roots(self) -> Mapping[str, Any]:
        return {
            f"optimizers[{index}].{name}": getattr(optimizer, name)
            for index, optimizer in enumerate(self._known)
            for name in ("param_groups", "state")
        }
