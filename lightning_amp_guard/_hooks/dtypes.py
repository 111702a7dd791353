"""Repairing a hook that runs outside autocast and meets 16-bit tensors there."""

from __future__ import annotations

import contextlib
import traceback
from operator import itemgetter
from typing import Any

from torch import Tensor

from lightning_amp_guard._distributed.collectives import LocalCollectives, collectives_made
from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._hooks.hook import HookCall, Result, is_looked_at
from lightning_amp_guard._hooks.notices import Notices
from lightning_amp_guard._plan.casting import Casting
from lightning_amp_guard._report import hook_wording
from lightning_amp_guard._rollback.census import Census, Journal
from lightning_amp_guard._tracing.sites import Locator
from lightning_amp_guard._utils.errors import add_note
from lightning_amp_guard._utils.formats import FORMATS, HALF
from lightning_amp_guard._utils.frameworks import is_users_frame
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.modes import beneath
from lightning_amp_guard._utils.threads import silenced

_IS_TRAINING = itemgetter("training")
_RAISED_BY_TORCH = (RuntimeError, NotImplementedError, TypeError, ValueError)
"""A torch function refuses a dtype with exactly one of these classes."""


class MixedDtypes:
    """A hook that raises is run again with casts. It has a dtype error only if an op then takes what it had refused."""

    def __init__(self, guard: Guard, group: Group, notices: Notices) -> None:
        self._guard = guard
        self._several = group.size > 1
        self._notices = notices
        self._modules: list[dict[str, Any]] = []

    def run(self, call: HookCall) -> Any:
        hook, guard = call.hook, self._guard
        if is_looked_at(hook.calls):
            # Scripted and compiled modules keep their mode elsewhere.
            self._modules = [own for own in map(vars, guard.model.modules()) if "training" in own]
            hook.needs_casts |= hook.calls == 1 and self._notices.has_repaired(hook, "dtype")
        # Hooks switch to eval mode and back, and a second run has to start as the first did.
        modes = list(map(_IS_TRAINING, self._modules))
        collectives = self._several and collectives_made()
        value, error = Result.of(call)
        if error is None:
            return value
        if type(error) not in _RAISED_BY_TORCH or is_out_of_memory(error):
            raise error
        obstacle: str | None = None
        if self._several and collectives != collectives_made():
            obstacle = hook_wording.TALKED_TO_RANKS
        elif guard.options.on_fault != "repair":
            obstacle = hook_wording.not_asked(guard.options.on_fault)
        second = None
        with guard.warnings.tolerating("looking at a hook", "its error is not repaired"):
            second = None if hook.needs_casts else _SecondRun(call, guard, self._modules, obstacle)
        result = second.run(modes) if second else Result()
        if second is None or second.casting.refused is None:
            if _torch_was_given_half(error):
                add_note(error, hook_wording.no_cast_helps(hook.name))
            raise error
        _, source = Locator(guard.model).raising(error)
        remark = hook_wording.mixed_dtypes(source, error, FORMATS[second.casting.refused].name, second.obstacle)
        if second.obstacle is not None:
            add_note(error, hook_wording.note(hook.name, remark))
        self._notices.tell(hook, remark)
        if second.obstacle is not None:
            raise error
        hook.needs_casts = True
        return result.unwrap()


class _SecondRun:
    """Up to the op that raised, a second run repeats what the first did. That shows whether repeating it is safe.

    If there is an `obstacle` it ends at that op, and is undone.
    """

    def __init__(self, call: HookCall, guard: Guard, modules: list[dict[str, Any]], obstacle: str | None) -> None:
        self.obstacle = obstacle
        self.casting = Casting(self._catch_up)
        self._call = call
        self._modules = modules
        self._census = Census(call.hook.state(guard.state, {"its arguments": (call.args, call.kwargs)}), guard.device)
        self._repeating = contextlib.ExitStack()
        self._has_caught_up = False

    def run(self, modes: list[bool]) -> Result:
        self._call.start_over()
        _set_modes(self._modules, modes)
        alone = LocalCollectives().active() if self.obstacle else contextlib.nullcontext()
        try:
            with beneath(Journal(self._census)), alone, self.casting, self._repeating:
                self._repeating.enter_context(silenced())
                return Result.of(self._call)
        finally:
            if not self._has_caught_up:
                self._census.restore()

    def _catch_up(self) -> bool:
        """At the first cast, take back what has now been done twice. Returns whether the hook may go on.

        Weights that are trained forbid that: the first run may have swapped them out, and lost its copy with the error.
        """
        if self._has_caught_up or self.obstacle is not None:
            return self._has_caught_up
        census = self._census
        moved = [str(place) for value, place, _ in census.changed() if getattr(value, "requires_grad", None) is True]
        if moved or self.casting.moved_weights:
            self.obstacle = hook_wording.has_changed(moved)
            return False
        modes = list(map(_IS_TRAINING, self._modules))
        census.restore(keep={id(vars(self._call.hook.owner))})
        _set_modes(self._modules, modes)
        self._repeating.close()
        self._has_caught_up = True
        return True


def _set_modes(modules: list[dict[str, Any]], modes: list[bool]) -> None:
    for module, training in zip(modules, modes, strict=True):
        module["training"] = training


def _torch_was_given_half(error: Exception) -> bool:
    """Return whether the exception comes from torch's Python code, and that held a 16-bit tensor."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    tensors = (value for value in frame.f_locals.values() if isinstance(value, Tensor))
    return not is_users_frame(frame) and any(tensor.dtype in HALF for tensor in tensors)
