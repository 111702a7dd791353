"""Repairing a hook that runs outside autocast and meets 16-bit tensors there."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from lightning_amp_guard._distributed.collectives import collectives_made
from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._hooks.hook import Hook, is_looked_at
from lightning_amp_guard._hooks.notices import Notices
from lightning_amp_guard._plan.casting import Casting, is_dtype_error
from lightning_amp_guard._report import hook_wording
from lightning_amp_guard._rollback.census import Census, Journal
from lightning_amp_guard._tracing.sites import Locator
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.modes import beneath

_IS_TRAINING = itemgetter("training")


class MixedDtypes:
    """A hook that raises a dtype error is run again with casts, if what it did before the error can be repeated."""

    def __init__(self, guard: Guard, group: Group, notices: Notices) -> None:
        self.casting: set[Hook] = set()
        """The hooks that get casts from the start."""
        self._guard = guard
        self._several = group.size > 1
        self._notices = notices
        self._modules: list[dict[str, Any]] = []

    def run(self, hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_looked_at(hook.calls):
            # Scripted and compiled modules keep their mode elsewhere.
            self._modules = [own for own in map(vars, self._guard.model.modules()) if "training" in own]
            if hook.calls == 1 and self._notices.has_repaired(hook, "dtype"):
                self.casting.add(hook)
        # A second run has to start from these: hooks count their calls, and switch to eval mode and back.
        attributes, modes = vars(hook.owner).copy(), list(map(_IS_TRAINING, self._modules))
        collectives = self._several and collectives_made()
        try:
            if hook not in self.casting:
                return hook.function(*args, **kwargs)
            with Casting():
                return hook.function(*args, **kwargs)
        except Exception as caught:
            raise_if_interrupt(caught)
            if not is_dtype_error(caught):
                raise
            error = caught

        def start_over() -> None:
            vars(hook.owner).clear()
            vars(hook.owner).update(attributes)
            _set_modes(self._modules, modes)

        obstacle: str | None = None
        if self._guard.options.on_fault != "repair":
            obstacle = hook_wording.not_asked(self._guard.options.on_fault)
        elif hook in self.casting:
            obstacle = hook_wording.NO_CAST_HELPS
        elif self._several and collectives != collectives_made():
            obstacle = hook_wording.TALKED_TO_RANKS
        _, source = Locator(self._guard.model).raising(error)
        if obstacle is None:
            second, obstacle = None, hook_wording.NOT_RECORDED
            with self._guard.warnings.tolerating("looking at a hook", "its error is not repaired"):
                second = _SecondRun(hook, self._guard, (args, kwargs), self._modules)
            if second is not None:
                result, obstacle = second.run(start_over), second.obstacle
        remark = hook_wording.mixed_dtypes(source, error, obstacle)
        if obstacle is not None:
            error.__notes__ = [*getattr(error, "__notes__", ()), hook_wording.note(hook.name, remark)]
        self._notices.tell(hook, remark)
        if obstacle is not None:
            raise error
        self.casting.add(hook)
        return result


class _SecondRun:
    """Up to the op that raised, a second run repeats what the first did. That shows whether repeating it is safe."""

    def __init__(self, hook: Hook, guard: Guard, arguments: Any, modules: list[dict[str, Any]]) -> None:
        self.obstacle: str | None = hook_wording.NO_CAST_HELPS
        self._hook = hook
        self._arguments = arguments
        self._modules = modules
        self._census = Census(hook.state(guard.state, arguments), guard.device)
        self._casting = Casting(self._catch_up)

    def run(self, start_over: Callable[[], None]) -> Any:
        args, kwargs = self._arguments
        start_over()
        result = None
        try:
            with beneath(Journal(self._census)), self._casting:
                result = self._hook.function(*args, **kwargs)
        except Exception as error:
            raise_if_interrupt(error)
            if self.obstacle is None and not is_dtype_error(error):
                raise
            self.obstacle = self.obstacle or hook_wording.NO_CAST_HELPS
        if self.obstacle is not None:
            self._census.restore()
        return result

    def _catch_up(self) -> bool:
        """At the first cast, take back what has now been done twice.

        Weights that are trained forbid that: the first run may have swapped them out, and lost its copy with the error.
        """
        if self.obstacle is None:
            return True
        census = self._census
        moved = [str(place) for value, place, _ in census.changed() if getattr(value, "requires_grad", None) is True]
        if moved or self._casting.moved_weights:
            self.obstacle = hook_wording.has_changed(moved)
            return False
        modes = list(map(_IS_TRAINING, self._modules))
        census.restore(keep={id(vars(self._hook.owner))})
        _set_modes(self._modules, modes)
        self.obstacle = None
        return True


def _set_modes(modules: list[dict[str, Any]], modes: list[bool]) -> None:
    for module, training in zip(modules, modes, strict=True):
        module["training"] = training
