"""The findings that need no replay, with their sentences: faults in hooks, and in how weights and state are stored."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol

import torch
from torch import nn

from lightning_amp_guard._diagnosis.finding import Observation
from lightning_amp_guard._incident import Action, Cause, counted, figure, first_line, listing
from lightning_amp_guard._plan.paths import is_within, named_modules, parent_of
from lightning_amp_guard._report.wording import Vocabulary

NOT_ASKED = "on_fault is not 'repair'"
TALKED_TO_RANKS = "it had made a collective before the error, so it cannot be run again"
WeightRemedy = Literal["widened", "compensated", "stochastic", "none"]
_WEIGHT_REMEDIES = {
    "widened": "the trained weights are now stored in fp32, as is their optimizer's state",
    "compensated": "they stay in bf16; their updates are now summed in fp32, and what is left over is carried on",
    "stochastic": "they stay in bf16; their updates are now computed in fp32 and rounded stochastically",
    "none": "not repaired: they cannot be stored in fp32 here, and the optimizer rounds where the guard cannot reach",
}


class Code(Protocol):
    """A hook, or other code around the step."""

    name: str

    @property
    def source(self) -> str | None: ...


def _observation(cause: Cause, action: Action, found: str, advice: str, **more: Any) -> Observation:
    """Return a finding that needed no replay. `more` has further fields. Its remedy is optional unless they say so."""
    more.setdefault("remedy", "optional")
    return Observation(cause=cause, action=action, notes=(found,), advice=(advice,), **more)


def _fault_in(
    code: Code | None, cause: Cause, action: Action, found: str, done: str, advice: str, **more: Any
) -> Observation:
    """Return the finding for a fault in `code`. `more` has further fields."""
    where = {"hook": code.name, "source": code.source} if code else {}
    return _observation(cause, action, found, advice, done=(done, advice), **where | more)


def note(finding: Observation) -> str:
    """Return what is added to an exception that goes up."""
    return "\n  ".join([f"amp-guard: a dtype error in {finding.hook}", *finding.notes[1:], *finding.done])


def overflow_reached(
    code: Code | None, poisoned: Sequence[str], error: Exception | None, *, redone: bool = False
) -> Observation:
    """Return the finding for code that met overflowed gradients, and wrote `poisoned` or raised `error`."""
    harm = [f"wrote NaN or inf into {listing(poisoned)}"] if poisoned else []
    if error:
        harm.append(f"raised {_brief(error)}")
    if redone:
        done = "undid the step and redid it at a lower loss scale"
    else:
        done = "skipped the update and undid what that call wrote" if poisoned else "skipped the update"
    found = f"after a routine overflow of the gradients, this code {listing(harm) or 'made the loss NaN or inf'}"
    advice = "nothing needs fp32; have the code pass over gradients that are not finite"
    return _fault_in(code, "overflow", "skipped", found, done, advice, remedy="necessary")


def clipped_scaled(code: Code, shrink: float, scale: float, *, redone: bool, inside: bool) -> Observation:
    """Return the finding for code that clipped scaled gradients. It may run `inside` the backward pass."""
    found = f"it made gradients {figure(shrink)} times smaller while they carried the loss scale of {figure(scale)}"
    elsewhere = "clip in on_before_optimizer_step, or with self.clip_gradients just before the update"
    advice = f"to do without this, {'multiply the limit by the loss scale' if inside else elsewhere}"
    if redone:
        return _fault_in(
            code, "underflow", "rescaled", found, "it gets true gradients from now on; redid the step", advice
        )
    done = "this could not be verified or repaired, as the step cannot be redone"
    return _fault_in(code, "underflow", "reported", found, done, advice)


def stepped_directly(code: Code, step: str, scale: float) -> Observation:
    """Return the finding for a call of an optimizer's `step` on scaled gradients."""
    found = f"it calls {step} past Lightning, on gradients that carry the loss scale of {figure(scale)}"
    done = "from now on your code finds true gradients and a loss scale of 1, and that call is checked"
    return _fault_in(
        code, "overflow", "rescaled", found, done, "to do without this, call self.optimizers().step()", once=True
    )


def mixed_dtypes(code: Code, source: str | None, error: Exception, dtype: str, obstacle: str | None) -> Observation:
    """Return the finding for a hook that raised on a 16-bit tensor. An `obstacle` says why it is not repaired."""
    where = f"at {source}" if source else "in it"
    found = f"it raised {_brief(error)}"
    why = f"hooks run outside autocast, and an op {where} met a tensor in 16 bits"
    repaired = "ran the hook again; an op in it that refuses its dtypes now gets casts"
    done = f"not repaired: {obstacle}" if obstacle else repaired
    advice = "call .float() on that tensor, or run the code inside `with trainer.precision_plugin.forward_context():`"
    finding = _fault_in(code, "dtype", "reported" if obstacle else "widened", found, done, advice)
    return replace(finding, notes=(found, why), remedy="exception", dtype=dtype, source=source or code.source)


def no_cast_helps(hook: str) -> str:
    """Return the note for an exception of a hook that casts have not cured."""
    return (
        f"amp-guard: {hook} runs outside autocast, and torch was given a tensor in 16 bits here. Casting the arguments "
        "of an op does not cure it; if that dtype is the cause, call .float() on the tensor."
    )


def has_changed(names: Sequence[str]) -> str:
    """Return why a hook that has written to these weights is not run again."""
    what = listing(names) if names else "weights or gradients"
    return f"it had changed {what} before the error, so it cannot be run again"


def metric_overflowed(code: Code, metrics: Sequence[str], places: Sequence[str], redone: bool) -> Observation:
    """Return the finding for `metrics` that a hook computed from the fp16 values in `places`."""
    found = f"{listing(map(repr, metrics))} came out NaN or inf, and steps had left values in fp16 in {listing(places)}"
    done = (
        "ran the hook again, but what it printed or wrote to files and loggers stands"
        if redone
        else "this epoch's result stands"
    )
    done += "; from now on the hook computes in fp32"
    return _fault_in(
        code, "overflow", "widened", found, done, "to do without this, call .float() on what a step hands on"
    )


def stalled(
    model: nn.Module, lost: Mapping[str, float], slow: Collection[str], code: Code | None, dtype: str, *, again: bool
) -> Observation:
    """Return the finding for state that has `lost` these shares of its updates. `again`: it has been upcast before."""
    least, hook = min(lost.values()), code.name if code else None
    share = "all" if least > 0.99 else f"{100 * least:.0f}% or more"
    stored = f"{counted(len(slow), 'tensor')} with such updates {'is' if len(slow) == 1 else 'are'} now stored in fp32"
    found = f"{dtype} rounds away {share} of what {hook or 'the step'} changes in {listing(lost, 2)}"
    done = "widening has not helped, as the code casts it back to 16 bits" if again else stored
    advice = "to do without this, keep averages and totals in fp32"
    module = max((path for path, _ in named_modules(model) if all(is_within(name, path) for name in slow)), key=len)
    action: Action = "reported" if again else "widened"
    return _fault_in(None, "rounding", action, found, done, advice, module=module, dtype=dtype, hook=hook, once=True)


def half_weights(paths: Sequence[str], dtype: torch.dtype, words: Vocabulary) -> Observation:
    """Return the finding for modules whose trainable weights are stored in 16 bits."""
    scaled = dtype == torch.float16
    stored = "16 bits, where their gradients cannot be unscaled" if scaled else "fp16, where updates underflow"
    found = f"the trainable weights of {_owners(paths, words)} are stored in {stored}"
    done = ("they are now stored in fp32; frozen weights stay as they are",)
    advice = "call .float() on them"
    return _observation("dtype", "widened", found, advice, done=done, remedy="necessary", module=paths[0])


def lost_updates(names: Sequence[str], lost: float, remedy: WeightRemedy, needed: int, *, decay: bool) -> Observation:
    """Return the finding for bf16 weights that have `lost` this share of their updates, or their weight `decay`.

    Storing the trained weights in fp32 takes `needed` more bytes.
    """
    what = [f"{lost:.0%} of the updates"] if lost >= 0.005 or not decay else []
    if decay:
        what.append("the weight decay")
    found = f"bf16 rounds away {listing(what)} of {listing(names)}"
    cost = f"storing the trained weights in fp32 takes about {figure(needed)} more bytes"
    advice = "keep them in fp32, or use an optimizer with stochastic rounding or Kahan summation"
    further = {"none": (cost, advice), "stochastic": (cost,)}.get(remedy, ())
    done = (_WEIGHT_REMEDIES[remedy], *further)
    action: Action = "reported" if remedy == "none" else "widened"
    return _observation("rounding", action, found, advice, done=done, module=parent_of(names[0]), dtype="bf16")


def update_overflowed(
    optimizer: str, names: Sequence[str], op: str | None, source: str | None, dtype: str, *, matmuls: bool
) -> Observation:
    """Return the finding for an optimizer whose first update spoils these weights, and does not in fp32.

    With `matmuls` those need fp32 too. A resumed run knows that from `half_flop_share`.
    """
    done = "undid the update and made it again; from now on this optimizer computes in fp32"
    if not matmuls:
        done += ", apart from its 16-bit matmuls"
    where = f", first in {op}" if op else ""
    if op and source:
        where += f" at {source}"
    found = f"{optimizer} wrote NaN or inf into {listing(names)}{where}; in fp32 it does not"
    advice = "have the optimizer compute in fp32"
    place = {"module": parent_of(names[0]), "hook": optimizer, "source": source, "half_flop_share": float(not matmuls)}
    return _observation("rounding", "widened", found, advice, done=(done,), dtype=dtype, **place)


def update_spoiled(optimizer: str, names: Sequence[str], *, stops: bool) -> Observation:
    """Return the finding for weights that an update has left non-finite for good."""
    found = f"{optimizer}, or code that ran after it, has written NaN or inf into {listing(names)}"
    advice = "look at the optimizer's arithmetic, its 16-bit casts and its eps, and resume from an earlier checkpoint"
    place = {"module": parent_of(names[0]), "hook": optimizer}
    action: Action = "raised" if stops else "reported"
    remedy = "impossible" if stops else "necessary"
    return _observation("unknown", action, found, advice, done=(advice,), remedy=remedy, **place)


def closure_failed(optimizer: str) -> Observation:
    """Return the finding for a manual step's closure that failed at weights which the optimizer was trying out."""
    found = f"the closure gave NaN or inf when {optimizer} called it again, which cannot be replayed"
    done = "the optimizer got zero gradients and the first loss for that call"
    advice = "lower the learning rate, or pin to fp32 what fails"
    return _observation("unknown", "skipped", found, advice, done=(done, advice), remedy="necessary", hook=optimizer)


def spoiled_weights(names: Sequence[str]) -> Observation:
    """Return the finding for weights that are not finite when the run ends."""
    found = f"the run ended with NaN or inf in {listing(names)}, which no step was seen to cause"
    advice = "look at the optimizer and at hooks that write to weights, and resume from an earlier checkpoint"
    module = parent_of(names[0])
    return _observation("unknown", "raised", found, advice, done=(advice,), remedy="impossible", module=module)


def _owners(paths: Sequence[str], words: Vocabulary) -> str:
    return listing(path or (words.root if words.root_is_module else "the model") for path in paths)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {textwrap.shorten(first_line(error), 110, placeholder=' ...')}".rstrip(": ")
