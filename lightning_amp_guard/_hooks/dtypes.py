"""Repairing a hook that runs outside autocast and meets 16-bit tensors there."""

from __future__ import annotations

import contextlib
import traceback
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._distributed.collectives import LocalCollectives
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.hook import HookCall, Result
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._ops.sites import Locator
from lightning_amp_guard._plan.casting import Casting
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._report import observations
from lightning_amp_guard._rollback.outputs import holding_outputs
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._run.decision import APPLY
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.errors import add_note
from lightning_amp_guard._utils.formats import FORMATS, HALF
from lightning_amp_guard._utils.frameworks import is_users_frame
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.patches import silenced

_IS_TRAINING = itemgetter("training")
_RAISED_BY_TORCH = (RuntimeError, NotImplementedError, TypeError, ValueError)
"""A torch function refuses a dtype with exactly one of these classes."""


class MixedDtypes:
    """A hook that raises is run again with casts. It has a dtype error only if an op then takes what it had refused."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run = run
        self._ranks = ranks
        self._modules: list[dict[str, Any]] = []

    def run(self, call: HookCall) -> Any:
        """Return what the hook gives, with casts if it needs them."""
        hook, run = call.hook, self._run
        if hook.is_watched:
            # Scripted and compiled modules keep their mode elsewhere.
            self._modules = [own for own in map(vars, run.model.modules()) if "training" in own]
            hook.needs_casts |= hook.calls == 1 and run.has_repaired(hook.name, "dtype")
        # Hooks switch to eval mode and back, and a second run has to start as the first did.
        modes = list(map(_IS_TRAINING, self._modules))
        collectives = self._ranks.collectives_made()
        first = Result.of(call)
        if (error := first.error) is None or type(error) not in _RAISED_BY_TORCH or is_out_of_memory(error):
            return first.unwrap()
        obstacle: str | None = None
        if collectives != self._ranks.collectives_made():
            obstacle = observations.TALKED_TO_RANKS
        elif run.decide("optional") != APPLY:
            obstacle = observations.NOT_ASKED
        start = None
        if not hook.needs_casts:
            with call.tolerating("its error is not repaired"):
                start = call.snapshot({"its arguments": (call.args, call.kwargs)})
        if start is not None:
            call.start_over()
            _set_modes(self._modules, modes)
            second, refused, obstacle = self._run_with_casts(call, start, obstacle)
        if start is None or refused is None:
            if _torch_was_given_half(error):
                add_note(error, observations.no_cast_helps(hook.name))
            raise error
        _, source = Locator(named_modules(run.model)).raising(error)
        finding = observations.mixed_dtypes(hook, source, error, FORMATS[refused].name, obstacle)
        run.resolve(finding, self._ranks)
        if obstacle is not None:
            add_note(error, observations.note(finding))
            raise error
        hook.needs_casts = True
        return second.unwrap()

    def _run_with_casts(
        self, call: HookCall, start: Snapshot, obstacle: str | None
    ) -> tuple[Result, torch.dtype | None, str | None]:
        """Call the hook again. Return its result, the dtype that an op refused and took with a cast, and any obstacle.

        Up to that op the call repeats what the first did, which shows whether repeating it is safe. If there is an
        obstacle it ends there, and is undone.
        """
        has_caught_up = False

        def catch_up() -> bool:
            """At the first cast, take back what has now been done twice. Return whether the hook may go on.

            Trained weights forbid that: the first call may have swapped them out, and lost its copy with the error.
            """
            nonlocal has_caught_up, obstacle
            if has_caught_up or obstacle is not None:
                return has_caught_up
            moved = [c.path for c in start.diff() if isinstance(c.holder, Tensor) and c.holder.requires_grad]
            if moved or casting.moved_weights:
                obstacle = observations.has_changed(moved)
                return False
            modes = list(map(_IS_TRAINING, self._modules))
            start.restore(keep={id(vars(call.hook.owner))})
            _set_modes(self._modules, modes)
            repeating.close()
            has_caught_up = True
            return True

        casting, repeating = Casting(catch_up), contextlib.ExitStack()
        try:
            with OpMode(LocalCollectives()) if obstacle else contextlib.nullcontext(), casting, repeating:
                repeating.enter_context(silenced())
                repeating.enter_context(holding_outputs(start.targets.files, self._run.state.repeated))
                return Result.of(call, start), casting.refused, obstacle
        finally:
            if not has_caught_up:
                start.restore()


def _set_modes(modules: list[dict[str, Any]], modes: list[bool]) -> None:
    for module, training in zip(modules, modes, strict=True):
        module["training"] = training


def _torch_was_given_half(error: Exception) -> bool:
    """Return whether the exception comes from torch's Python code, and that held a 16-bit tensor."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    tensors = (value for value in frame.f_locals.values() if isinstance(value, Tensor))
    return not is_users_frame(frame) and any(tensor.dtype in HALF for tensor in tensors)
