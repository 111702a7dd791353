"""What a step reports to while it is being replayed."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._ops.upcast import upcasting, with_casts
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.paths import clean_path, parent_of
from lightning_amp_guard._replay.outcome import Outcome
from lightning_amp_guard._rollback.effects import state_tensors, stored_tensors
from lightning_amp_guard._rollback.health import poisoned_slots
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Slot
from lightning_amp_guard._tracing.metrics import collected_tensors, computed_metrics
from lightning_amp_guard._tracing.shadows import Shadows
from lightning_amp_guard._tracing.trace import Event
from lightning_amp_guard._tracing.tracer import Tracer
from lightning_amp_guard._utils.formats import at_least_fp32
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import (
    gradients_of,
    holds_numbers,
    is_measurable,
    is_plain,
    local,
    non_finite,
    read_all,
)
from lightning_amp_guard._utils.tree import numbers_in

_ALL_BUT_EQUAL = 1e-4
"""The standard deviation below which a weight's values count as equal. It is one step of Adam at a low rate."""


@dataclass(eq=False, repr=False)
class Recorder:
    """Fills an `Outcome`. With `keep_values` false it notes only what is finite."""

    model: nn.Module
    plan: Plan
    outcome: Outcome
    tracer: Tracer | None
    shadows: Shadows | None
    keep_values: bool
    on_all_ranks: Callable[[bool], bool]
    copy: Callable[[Tensor], Tensor]
    retains_graph: bool = False
    excused: frozenset[int] = frozenset()
    casts: torch.dtype | None = None
    """The dtype for ops that refuse their inputs in a backward pass."""
    share: float = 1.0
    """The part of its batch that the current call has, by which its loss is weighted."""
    until_backward: list[Tensor] = field(default_factory=list)
    """Memory that a real step would hold through its forward pass."""
    kept: list[Tensor] = field(default_factory=list)
    """The tensors that outlive the step."""
    ranked: list[Tensor] = field(default_factory=list)
    """Those that metrics have collected in an evaluation step."""

    def __post_init__(self) -> None:
        self._names = {id(parameter): clean_path(name) for name, parameter in self.model.named_parameters()}

    def backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """Record `loss`, then call `run` on it times the loss scale and this micro-batch's share."""
        self.until_backward.clear()
        with self._unobserved():
            self.outcome.losses.append(self.share * float(loss.detach().sum()))
            if not math.isfinite(self.outcome.losses[-1]):
                self._blame(loss)
            scale = torch.full((), self.share * self.outcome.scale, dtype=torch.float32, device=loss.device)
        if self.shadows:
            self.shadows.mark_scale(scale)
        if self.tracer:
            self.tracer.stored(scale).carries_scale = True
        if self.casts is not None:
            run = functools.partial(with_casts, self.casts, run)
        with patched(self.tracer, scaled=True) if self.tracer else contextlib.nullcontext():
            run(loss * scale)

    def check_gradients(self, parameters: Iterable[Tensor], part: int) -> bool:
        """Return whether the gradients are finite on every rank that replays. If this rank's are not, mark `part` bad.

        It is a collective if ranks replay together.
        """
        with self._unobserved():
            gradients = gradients_of(parameters)
            peaks = [peak for (peak,) in read_all([torch.linalg.vector_norm(g, math.inf) for g in gradients])]
            bad = [gradient for gradient, peak in zip(gradients, peaks, strict=True) if not math.isfinite(peak)]
            self.outcome.any_gradient |= not bad and any(peaks)
            if bad and self.outcome.symptom is None:
                for gradient in bad:
                    self._blame(gradient)
        if bad:
            self.outcome.bad_parts.add(part)
        # The step drops gradients that are not finite, and gathering those that one rank has dropped would hang.
        return self.on_all_ranks(not bad)

    def keep_gradients(self, parameters: Iterable[Tensor], *, scaled: bool = True) -> None:
        """Record the gradients that an optimizer would now apply, which are `scaled` or else true."""
        if self.keep_values:
            with self._unobserved():
                known = [weight for weight in parameters if id(weight) in self._names]
                gradients = {self._names[id(weight)]: weight.grad for weight in known if weight.grad is not None}
                scale = self.outcome.scale if scaled else 1.0
                self.outcome.results.append({name: self.copy(value).div_(scale) for name, value in gradients.items()})

    def keep_outputs(self, outputs: Any, start: Snapshot) -> None:
        """Record what an evaluation step returned or logged, and what it has stored since `start`."""
        with self._unobserved():
            produced = list(stored_tensors(start))
            was_bad = non_finite([old for _, old in produced])
            self.kept += numbers_in(outputs)
            self.kept += [new for (new, _), bad in zip(produced, was_bad, strict=True) if not bad]
            self.keep_extras([tensor for tensor in numbers_in(outputs) if not tensor.is_floating_point()], "an output")
            self.ranked = collected_tensors(self.model, start)
            if self.keep_values:
                for name, value in computed_metrics(self.model, start):
                    self.keep_extras(value, f"what {name} computes from this batch")
            tensors = list(filter(is_measurable, map(local, self.kept)))
            is_bad = non_finite(tensors, masks=[True] * len(tensors))
            for position, tensor in enumerate(tensors):
                if is_bad[position] and position not in self.excused:
                    self.outcome.bad_outputs |= {position}
                    self._blame(tensor)
                if self.keep_values:
                    self.outcome.results.append({"output": self.copy(tensor)})
        if self.tracer:
            self.tracer.catch_up()
        trace = self.outcome.trace
        if trace.swallowed and not self.outcome.bad_outputs:
            self.outcome.hides_overflow, trace.blamed = True, trace.swallowed

    def keep_extras(self, values: Any, phrase: str) -> None:
        """Record values that are no part of the result, and can still show that a suspect does harm."""
        if self.keep_values:
            with self._unobserved():
                for tensor in filter(is_plain, map(local, numbers_in(values))):
                    self._add_effect(phrase, self.copy(tensor))

    def _add_effect(self, phrase: str, values: Tensor) -> None:
        while phrase in self.outcome.effects:  # Spaces keep equal phrases apart, and `worst_part` strips them.
            phrase += " "
        self.outcome.effects[phrase] = values

    def keep_buffers(self, start: Snapshot, slots: list[Slot]) -> None:
        """Record what the step has written to `slots` since `start`, and which of them turned non-finite."""
        if self.tracer:
            self.tracer.catch_up()
        with self._unobserved():
            for name, new, old in state_tensors(start, slots):
                self.kept.append(new)
                if self.keep_values and is_plain(local(new)) and holds_numbers(new) and not _is_at_its_start(new):
                    new = local(new)
                    change = self.copy(new)
                    if old is not None and local(old).shape == new.shape:
                        change = change.to(at_least_fp32(change.dtype))
                        change -= local(old).to(change)
                    self._add_effect(f"what it wrote to {name}", change)
            poisoned = poisoned_slots(start, slots)
            if self.outcome.symptom in (None, "gradient") and poisoned:
                self.outcome.trace.blamed = ()
                for slot in poisoned:
                    self._blame(slot.holder[slot.key])
                self._blame_owner(poisoned[0])
            self.outcome.poisoned = [slot.name for slot in poisoned]
            if not self.keep_values:
                return
            by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
            for slot in slots:
                if not slot.attribute and slot.tensor is not None and is_measurable(local(slot.tensor)):
                    by_module[parent_of(slot.name)][slot.key] = self.copy(local(slot.tensor))
            self.outcome.buffers = list(by_module.values())

    def _blame_owner(self, slot: Slot) -> None:
        """If nothing is blamed yet, blame an op of the module that owns the non-finite `slot`.

        BatchNorm's kernels do not declare that they write to its statistics, so no trace leads there.
        """
        trace = self.outcome.trace
        sites = [site for site in trace.sites if site.module == parent_of(slot.name) and site.phase == "forward"]
        if sites and not trace.blamed:
            last = trace.sites[sites[-1]]
            own = Event("overflow", sites[-1], last.order, input_magnitude=last.input_peak)
            trace.blamed = next((trace.sites[site].events for site in sites if trace.sites[site].events), (own,))

    def _blame(self, tensor: Tensor) -> None:
        if self.tracer:
            self.tracer.blame(tensor)

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Run the recorder's own ops without grad mode, the reference's upcast, the tracer or the shadows."""
        with torch.no_grad(), upcasting(active=False), contextlib.ExitStack() as stack:
            for observer in filter(None, (self.tracer, self.shadows)):
                stack.enter_context(observer.pause())
            yield


def _is_at_its_start(tensor: Tensor) -> bool:
    """Return whether it is a trained weight whose values are all but equal, as after an initialisation to 0 or 1.

    What a step has written there is next to nothing, so it can be far off in proportion and do no harm.
    """
    is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad and is_measurable(local(tensor))
    return is_trained and local(tensor).numel() > 1 and float(local(tensor).std()) < _ALL_BUT_EQUAL
