"""Finding code that clips gradients while they still carry the loss scale, and giving it true ones.

Hooks get those in fp32, and an `autograd.Function` in the dtype that it has always had.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import filterfalse
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.hook import AroundCalls, Hook, HookCall
from lightning_amp_guard._hooks.leftovers import gradient_norms
from lightning_amp_guard._hooks.tensor_hooks import Call, Gradients, TensorHooks
from lightning_amp_guard._ops.info import BACKWARD
from lightning_amp_guard._report.observations import clipped_scaled
from lightning_amp_guard._run.decision import APPLY
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.formats import at_least_fp32
from lightning_amp_guard._utils.tensors import gradients_of, is_dense, is_measurable, read, weights_of
from lightning_amp_guard._utils.torch_private import in_autograd_grad

_SHRINKS = 16
"""Code that makes a gradient this many times smaller is a suspect."""
_AGREES = 0.01
_FEW = 8
_SMALL = 1 << 20
_Peaks = dict[int, Tensor]


class _Trial(NamedTuple):
    suspects: dict[Hook, float]
    peaks: list[float]
    """Those of the update that the suspects' work on scaled gradients has led to."""
    scale: float


class Clipping:
    """Code between `begin` and `end` is a suspect if it shrinks scaled gradients a lot.

    The step is then redone with true gradients for that code. If the update differs, the code gets them from then on.
    """

    def __init__(self, run: Run, ranks: Ranks, scaler: Scaler, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self.checking = False
        """Whether this window is checked for clipping. It is the same on all ranks."""
        self.given: set[Hook] = set()
        """The hooks that need unscaled gradients."""
        self._tensor_hooks = TensorHooks(run, optimizers, self._run_tensor_hook, self.add)
        self._run, self._ranks, self._scaler, self._optimizers = run, ranks, scaler, optimizers
        self._hooks: list[Hook] = []
        self._judged: set[Hook] = set()
        self._rescale: Callable[[], None] | None = None
        """While gradients are unscaled for a hook, what scales them again."""
        self._before: tuple[Hook, Sequence[Optimizer], _Peaks] | None = None
        self._seen: list[tuple[Hook, Tensor, Tensor]] = []
        self._trial: _Trial | None = None

    def add(self, hook: Hook) -> None:
        """Say that this code runs while gradients are scaled."""
        self._hooks.append(hook)
        if self._run.has_repaired(hook.name, "underflow"):
            self.given.add(hook)

    def before_window(self, *, due: bool, clipping_code: set[CodeType | None]) -> None:
        """Keep checking for clipping until one optimizer step has been applied. A collective.

        Call it while `checking`, and to begin a check that is `due`.
        `clipping_code` is what audits have seen to clamp or measure gradients in backward.
        """
        if self._trial is not None:  # With true gradients the update overflowed, which the clipping had hidden.
            self._conclude(differs=True)
        self._seen.clear()
        if due and self._run.options.audit and self._scaler.value > 1:
            self._tensor_hooks.find()
            self._tensor_hooks.clipping_code = clipping_code
            # Hooks may have been added before a checkpoint brought its incidents.
            self.given |= {hook for hook in self._hooks if self._run.has_repaired(hook.name, "underflow")}
            self.checking = self._ranks.any(bool(self._hooks or self._tensor_hooks))

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """The context for each call of the user's code with its backward pass, in replays too."""
        wraps = (self.checking or self.given) and self._tensor_hooks
        return self._tensor_hooks.wrapped() if wraps else contextlib.nullcontext()

    def _run_tensor_hook(self, hook: Hook, gradients: Gradients, call: Call) -> Gradients:
        """Return what a hook makes of gradients: unscaled ones if it clips, and else measured to see if it does."""
        scaler, needs_unscaled = self._scaler, hook in self.given
        unscaled = _is_for_a_penalty() and not scaler.reaches_loss  # Else a penalty carries the scale too.
        if unscaled or scaler.is_hidden or not (needs_unscaled or (self.checking and hook not in self._judged)):
            return call(gradients)
        measure = _peak if needs_unscaled else finite_peak
        peaks = {index: measure(gradient) for index, gradient in enumerate(gradients) if _is_plain(gradient)}
        if needs_unscaled:  # In fp16 true gradients would underflow.
            true = [_wide(gradient) / scaler.value if _is_plain(gradient) else gradient for gradient in gradients]
            with scaler.reading_one():
                results = list(call(true))
        else:
            results = list(call(gradients))
        for index, result in enumerate(results):
            if peaks and _is_plain(result):
                peak = peaks.get(index, next(iter(peaks.values())))  # There may be more results than gradients.
                if needs_unscaled:  # The clipping must not hide an overflow.
                    dtype = (gradients[index] if index in peaks else result).dtype
                    results[index] = (_wide(result) * scaler.value + peak * 0).to(dtype)
                else:
                    self._seen.append((hook, peak, _peak(result)))
        return results

    def run(self, call: HookCall, *, makes_backward: bool = False) -> Any:
        """Run a hook that comes straight after a backward pass, or makes it itself and has the gradients after it."""
        if not (self.checking or self.given):
            return call.proceed()
        try:
            if makes_backward:
                with AroundCalls(BACKWARD, before=self.end, after=lambda _: self.begin(call.hook, self._optimizers())):
                    return call.proceed()
            self.begin(call.hook, self._optimizers())
            return call.proceed()
        finally:
            self.end()

    def begin(self, hook: Hook, optimizers: Sequence[Optimizer]) -> None:
        """The code of `hook` is about to have the gradients of these optimizers."""
        if self._scaler.is_hidden or not (optimizers := self._still_scaled(optimizers)):
            return
        if hook in self.given and self._scaler.value != 1:
            self._rescale = _unscale_for_now(self._scaler, optimizers)
        elif self.checking and hook not in self._judged:
            self._before = hook, optimizers, _peaks_by_weight(optimizers) | _finite_peaks_of_small(optimizers)

    def end(self) -> None:
        """Leave the gradients scaled again."""
        if self._rescale is not None:
            rescale, self._rescale = self._rescale, None
            rescale()
        elif self._before is not None:
            (hook, optimizers, before), self._before = self._before, None
            after = _peaks_by_weight(self._still_scaled(optimizers))
            self._seen += [(hook, before[key], peak) for key, peak in after.items() if key in before]

    def _still_scaled(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        return list(filterfalse(self._scaler.has_unscaled, optimizers))

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """A context for clipping that is known to be sound, inside code that is being checked."""
        before = self._before
        if before is not None:
            self.end()
        yield
        if before is not None:
            self.begin(*before[:2])

    def wants_redo(self, *optimizers: Optimizer, can_redo: bool) -> bool:
        """Return whether the window has to be redone, to try suspects on true gradients or to take that back.

        Call it while `checking`, before an update with sound gradients, and again after the redo. A collective.
        """
        ranks, trial = self._ranks, self._trial
        if trial is not None:
            now = self._peaks(optimizers)
            same = len(now) == len(trial.peaks) and all(map(partial(math.isclose, rel_tol=_AGREES), now, trial.peaks))
            return self._conclude(differs=ranks.any(not same))
        found = {name: shrink for own in ranks.gather(self._suspects()) for name, shrink in own.items()}
        if not found:
            return False
        suspects = {hook: shrink for name, shrink in found.items() for hook in self._hooks if hook.name == name}
        self.given |= suspects.keys()
        self._judged |= suspects.keys()
        self._trial = _Trial(suspects, self._peaks(optimizers), self._scaler.value)
        if ranks.any(not can_redo):
            return self._conclude(differs=True, redone=False)
        return True

    def after_update(self) -> None:
        """The window has led to an update."""
        self.checking, self._seen = False, []

    def _peaks(self, optimizers: Sequence[Optimizer]) -> list[float]:
        return read(gradient_norms(weights_of(*optimizers)), self._run.device)

    def _suspects(self) -> dict[str, float]:
        """Return by name the hooks that have shrunk gradients by no fixed factor, with the most that each has."""
        seen, self._seen = self._seen, []
        values = read([peak for _, *peaks in seen for peak in peaks], self._run.device)
        suspects: dict[str, float] = {}
        for (hook, _, peak), before, after in zip(seen, values[::2], values[1::2], strict=True):
            shrink = before / after if 0 < after < before < math.inf else 1.0
            rounding = min(max(shrink * torch.finfo(peak.dtype).eps, 1e-3), 0.1)
            is_constant = shrink <= 1000 and abs(shrink - round(shrink)) < rounding  # Such as 0.01 for a backbone.
            if shrink > _SHRINKS and not is_constant:
                suspects[hook.name] = max(shrink, suspects.get(hook.name, 0.0))
        return suspects

    def _conclude(self, *, differs: bool, redone: bool = True) -> bool:
        """Returns whether the step has to be redone once more, as it was."""
        assert self._trial is not None
        trial, self._trial, run = self._trial, None, self._run
        repairs = differs and redone and run.decide("optional") == APPLY
        if not repairs:
            self.given -= trial.suspects.keys()
        run.guard_state.dismissed += not differs
        if differs:
            for hook, shrink in trial.suspects.items():
                inside = hook in self._tensor_hooks
                run.resolve(clipped_scaled(hook, shrink, trial.scale, redone=redone, inside=inside), self._ranks)
        run.share(self._ranks)
        return differs and redone and not repairs


def _unscale_for_now(scaler: Scaler, optimizers: Sequence[Optimizer]) -> Callable[[], None]:
    """Unscale the optimizers' gradients, and return the function that scales them again."""
    scale, parts, seen = scaler.value, [], set[int]()
    for optimizer in optimizers:
        weights = [weight for weight in weights_of(optimizer) if id(weight) not in seen]
        seen.update(map(id, weights))
        alone: Any = SimpleNamespace(param_groups=[{"params": weights}])
        parts.append((weights, scaler.unscale(alone)))
    scaler.set(1.0)  # For code that asks.

    def rescale() -> None:
        for optimizer in filter(scaler.has_unscaled, optimizers):
            scaler.unscale(optimizer)  # It only forgets the user's call, which divided by 1.
        scaler.set(scale)
        for weights, found_inf in parts:
            if found_inf:
                scaler.rescale(weights, found_inf)

    return rescale


def _is_plain(gradient: Any) -> bool:
    return isinstance(gradient, Tensor) and is_dense(gradient) and is_measurable(gradient)


def _wide(gradient: Tensor) -> Tensor:
    return gradient.to(at_least_fp32(gradient.dtype))


def _peak(gradient: Tensor) -> Tensor:
    return gradient.detach().abs().amax()


def finite_peak(gradient: Tensor) -> Tensor:
    """Return the largest finite magnitude.

    A clamp hides an overflow, so it has to show in the other values. Code that only replaces inf leaves those.
    """
    return _peak(gradient.detach().nan_to_num(0.0, 0.0, 0.0))


def _is_for_a_penalty() -> bool:
    """Whether the backward pass that is running is one of `torch.autograd.grad(create_graph=True)`."""
    return torch.is_grad_enabled() and in_autograd_grad()


def _peaks_by_weight(optimizers: Sequence[Optimizer]) -> _Peaks:
    weights = [weight for weight in weights_of(*optimizers) if gradients_of([weight])]
    return dict(zip(map(id, weights), gradient_norms(weights), strict=True))


def _finite_peaks_of_small(optimizers: Sequence[Optimizer]) -> _Peaks:
    """Only for a few small gradients, since each takes a copy and its own kernels."""
    small = [weight for weight in weights_of(*optimizers) if _is_plain(weight.grad) and weight.numel() <= _SMALL]
    return {id(weight): finite_peak(weight.grad) for weight in small[-_FEW:]}  # type: ignore[arg-type]
