"""Getting around the few calls of an optimizer's `step` that are checked, measured or repaired."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._guard.first_update import (
    FirstNonFinite,
    SavedOptimizer,
    UpcastBetweenMatmuls,
    ahead_of_post_hooks,
)
from lightning_amp_guard._guard.lost_updates import LostUpdates
from lightning_amp_guard._incident import listing
from lightning_amp_guard._ops.mode import OpMode, Rewrite
from lightning_amp_guard._ops.upcast import Upcast
from lightning_amp_guard._plan.paths import clean_path
from lightning_amp_guard._report import observations
from lightning_amp_guard._rollback.files import dropping_appends
from lightning_amp_guard._rollback.health import non_finite_weights
from lightning_amp_guard._rollback.outputs import holding_outputs
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.errors import add_note, ignoring, raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.tensors import gradient_versions, weights_of
from lightning_amp_guard._utils.torch_private import no_modes

_REMEDIES: tuple[type[Upcast], ...] = (UpcastBetweenMatmuls, Upcast)
"""The cheapest first."""


def name_of(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__}.step()"


def patch_step(optimizer: Optimizer, around: Callable[..., Any], watcher: object = None) -> Callable[[], None]:
    """Have uncompiled calls of `optimizer.step` go to `around(step, *args, **kwargs)`. Return what ends that.

    The new method keeps `watcher` as an attribute.
    """
    step, attributes = optimizer.step, vars(optimizer)
    before = attributes.get("step")  # A scheduler has put one there.

    @functools.wraps(getattr(step, "__func__", step))
    def patched_step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs) if torch.compiler.is_compiling() else around(step, *args, **kwargs)

    def remove() -> None:
        if attributes.get("step") is method:
            del attributes["step"]
            attributes.update({"step": before} if before else {})

    patched_step.watcher = watcher  # type: ignore[attr-defined]
    attributes["step"] = method = types.MethodType(patched_step, optimizer)
    return remove


@dataclass
class _Known:
    """What is known of one optimizer."""

    ranks: Ranks
    remedy: type[Upcast] | None
    """What its updates run under, if they overflow without."""
    bad_at_start: dict[str, str] | None = None
    """The weights that were not finite before its first update. None until it has made that."""
    measures: bool = False
    """Whether its next update is to be measured."""


class Escape(BaseException):
    """Leaves an optimizer's `step` from a hook or a closure. As a context, it ends where it is raised."""

    def __enter__(self) -> Escape:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not self:
            return False
        self.__traceback__ = None  # Its frames hold this object, and would keep their tensors until a collection.
        return True


def starting_with(losses: Sequence[Any], closure: Callable[..., Any]) -> Callable[..., Any]:
    """Return a closure that hands back `losses`, which have been computed already, before it calls `closure`."""
    unclaimed = list(losses)
    return lambda *args, **kwargs: unclaimed.pop(0) if unclaimed else closure(*args, **kwargs)


class _Call:
    """One call of `step`, which can be made again as long as its closure has computed nothing."""

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.optimizer, self.repeatable = optimizer, True
        self._step, self._args, self._kwargs = step, args, kwargs
        self._mode: OpMode | None = None
        self._losses: list[Any] = []

    def run(self, *handlers: Rewrite | None) -> Any:
        """Return the result of `step`, whose own ops go through `handlers`."""
        args, kwargs = self._args, self._kwargs
        if args and callable(args[0]):
            args = (self._watched(args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": self._watched(kwargs["closure"])}
        self._mode = OpMode(*handlers) if any(handlers) else None
        with self._mode or contextlib.nullcontext():
            return self._step(*args, **kwargs)

    def _watched(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        return starting_with(self._losses[:1], functools.partial(self._evaluate, closure))

    def _evaluate(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the closure outside the mode, and note whether it has computed anything. Return its loss."""
        before = gradient_versions(weights_of(self.optimizer))
        if self._mode is not None:
            self._mode.__exit__()
        try:
            self._losses.append(closure(*args, **kwargs))
        finally:
            if self._mode is not None:
                self._mode.__enter__()
        self.repeatable &= len(self._losses) == 1 and gradient_versions(weights_of(self.optimizer)) == before
        return self._losses[-1]


class OptimizerSteps:
    """Patches `step` on an optimizer, for one call at a time. The user's loop may be what makes that call."""

    def __init__(self, run: Run, lost: LostUpdates, on_repair: Callable[[], None]) -> None:
        self._run, self._lost, self._on_repair = run, lost, on_repair
        self._known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()
        self._blamed = False

    def is_known(self, optimizer: Optimizer) -> bool:
        """Return whether `watch` has been called for it."""
        return optimizer in self._known

    def are_watched(self) -> bool:
        """Return whether `watch` has to hear of each update, as some optimizer has a remedy or has yet to make one."""
        return any(one.remedy or one.bad_at_start is None for one in self._known.values())

    def watch(self, optimizer: Optimizer, ranks: Ranks, *, audited: bool) -> None:
        """Get around the optimizer's next update, if there is a reason to. Call it on all ranks."""
        if optimizer not in self._known:
            self._known[optimizer] = _Known(ranks, self._earlier_remedy(optimizer))
        known = self._known[optimizer]
        known.measures = self._lost.is_due(optimizer, audited=audited)
        self.patch(optimizer)

    def patch(self, optimizer: Optimizer) -> None:
        """Patch `step` if `watch` has found a reason to. Call it again if other code has replaced `step` since."""
        if (known := self._known.get(optimizer)) is None:
            return
        needed = known.bad_at_start is None or known.remedy or known.measures or self._lost.rewrites
        if not needed or getattr(optimizer.step, "watcher", None) is self:
            return

        def watched(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not (args or kwargs or gradient_versions(weights_of(optimizer))):
                return step()  # The update has been skipped.
            remove()
            return self._update(_Call(optimizer, step, args, kwargs), known)

        remove = patch_step(optimizer, watched, watcher=self)

    def _earlier_remedy(self, optimizer: Optimizer) -> type[Upcast] | None:
        """Return what the updates of such an optimizer ran under in the run that this one resumes."""
        for incident in self._run.guard_state.incidents:
            if incident.op == name_of(optimizer) and incident.repaired:
                return UpcastBetweenMatmuls if incident.half_flop_share else Upcast
        return None

    def _update(self, call: _Call, known: _Known) -> Any:
        """Make one watched update, and return what `step` gives. The first is a collective."""
        if known.bad_at_start is None:
            known.bad_at_start = non_finite_weights(self._run.model)
            return self._first_update(call, known)
        return call.run(*self._handlers(call.optimizer, known))

    def _handlers(self, optimizer: Optimizer, known: _Known) -> list[Rewrite | None]:
        """Return the handlers for the optimizer's next update, with None for each that it does not need."""
        meter = None
        if known.measures:
            with self._run.warnings.tolerating("measuring an update", "one that rounds away may go unnoticed"):
                meter = self._lost.start_measuring(optimizer)
        return [meter, self._lost.rewrite(), known.remedy() if known.remedy else None]

    def _first_update(self, call: _Call, known: _Known) -> Any:
        """Make an update, and if it spoils the weights make it again in fp32. A collective."""
        optimizer, run, saved = call.optimizer, self._run, None
        # Torch's own optimizers compute in the dtype of the weights.
        if not is_framework(type(optimizer).__module__) or any(one.dtype in HALF for one in weights_of(optimizer)):
            with run.warnings.tolerating("saving an optimizer", "its first update cannot be undone"):
                saved = SavedOptimizer(optimizer)
        if known.ranks.any(saved is None or not saved.is_whole):
            return call.run(*self._handlers(optimizer, known))
        assert saved is not None
        result, names = self._attempt(call, known, *self._handlers(optimizer, known))
        if not names:
            return result
        try:
            return self._update_again(call, known, saved, names)
        except Exception as error:
            add_note(error, f"amp-guard: {name_of(optimizer)} had made {listing(names)} non-finite, and was run again")
            raise

    def _update_again(self, call: _Call, known: _Known, saved: SavedOptimizer, names: list[str]) -> Any:
        """Undo an update that has spoiled these weights, and make it under any remedy that helps. A collective."""
        optimizer, run, origin = call.optimizer, self._run, FirstNonFinite()
        saved.restore()
        with holding_outputs(saved.files, run.state.repeated):
            self._attempt(call, known, origin, trial=True)
            saved.restore()
            remedy = next((one for one in _REMEDIES if self._is_cured_by(one, call, known, saved)), None)
        if remedy is not None:
            place = origin.op, origin.source, origin.dtype
            if run.resolve(observations.update_overflowed(name_of(optimizer), names, *place, matmuls=remedy is Upcast)):
                known.remedy = remedy
                self._on_repair()
        # What the first attempt has appended stands. It did not get as far as the hooks after the update.
        with contextlib.ExitStack() as dropping, ahead_of_post_hooks(optimizer, dropping.close):
            dropping.enter_context(dropping_appends(saved.files))
            return call.run(*self._handlers(optimizer, known))

    def _is_cured_by(self, remedy: type[Upcast], call: _Call, known: _Known, saved: SavedOptimizer) -> bool:
        """Return whether a trial of the update under `remedy` spoils no weight, and undo it. A collective."""
        try:
            return not self._attempt(call, known, remedy(), trial=True)[1]
        except Exception as error:
            raise_if_interrupt(error)
            return False
        finally:
            saved.restore()

    def _attempt(
        self, call: _Call, known: _Known, *handlers: Rewrite | None, trial: bool = False
    ) -> tuple[Any, list[str]]:
        """Return the result of the update, and the weights that it has spoiled if it can be made again. A collective.

        Then, and in a `trial`, the user's hooks after the update do not run.
        """
        names: list[str] = []

        def check() -> None:
            with no_modes():
                own = self._spoiled(call.optimizer, known) if call.repeatable else []
                names.extend(name for of_rank in known.ranks.gather(own) for name in of_rank if name not in names)
            if names or trial:
                raise escape

        with Escape() as escape:
            with ahead_of_post_hooks(call.optimizer, check):
                result = call.run(*handlers)
            check()
            return result, []
        return None, names

    def _spoiled(self, optimizer: Optimizer, known: _Known) -> list[str]:
        """Return the optimizer's weights that have turned non-finite since before its first update."""
        if known.bad_at_start is None:
            return []
        model = self._run.model
        bad = dict(non_finite_weights(model).items() - known.bad_at_start.items())
        # What the step itself writes to a weight is rolled back.
        own = set(map(id, weights_of(optimizer))) - set(map(id, self._run.state.written.values()))
        return [
            clean_path(name) for name, one in model.named_parameters() if clean_path(name) in bad and id(one) in own
        ]

    def check_weights(self, ranks: Ranks, *, stops: bool = True) -> bool:
        """Return whether an update has left weights non-finite, and say so once. A collective.

        Call it when a step fails in fp32 too, and when training ends. With `stops` it raises.
        """
        if not self._blamed:
            own = []
            with ignoring(torch.AcceleratorError):  # The device is lost, and the step's own exception says why.
                for optimizer, known in self._known.items():
                    if names := self._spoiled(optimizer, known):
                        own.append((name_of(optimizer), names))
            if found := max(ranks.gather(own), key=len):
                self._blamed = True
                self._run.resolve(observations.update_spoiled(*found[0], stops=stops))
        return self._blamed
