"""Checking the reference: finding by experiment the kernels that misread what it has upcast.

Such a kernel raises nothing, and a plan that upcasts as much agrees with the broken reference. So each kernel gets the
same small values twice, in the dtypes of the real step and in fp32, and has to make the same of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
from torch import nn

from lightning_amp_guard._diagnosis.origin import first_drift
from lightning_amp_guard._ops.narrowing import Narrowing
from lightning_amp_guard._replay.outcome import Outcome, ReplayError, result_error
from lightning_amp_guard._tracing.trace import Trace

_FAR = 0.2
"""The distance between two replays' gradients that is more than their kernels' rounding."""


class KernelCheck:
    """Experiments on the kernels of one step.

    Args:
        real: The trace of the step under the plan that the run has now.
        base: What the reference has had to leave in 16 bits so far.
        run: Returns the traced outcome of the reference under another narrowing.
    """

    def __init__(self, real: Trace, base: Narrowing, run: Callable[[Narrowing], Outcome]) -> None:
        self._real = real.kernels
        self._base = base
        self._run = run
        self._spared: set[str] = set()
        """The modules whose kernels get their real dtypes only under autocast, or from weights."""

    def find_misreaders(self, fp32: Trace, modules: Mapping[str, nn.Module]) -> set[str]:
        """Return the modules whose kernels must not get fp32. Raises `ReplayError` if no replay can tell."""
        widened = self._widened_in(fp32)
        if not widened:
            return set()
        sound = self._probe(widened, widened)
        if rest := (widened if sound.error else self._widened_in(sound.trace)):
            self._spared = rest
            sound = self._probe(widened, widened)
            if not sound.error and (rest := self._widened_in(sound.trace)):
                site = self._real[min(rest)].site
                raise ReplayError(f"its fp32 replay cannot be checked, as {site.op} at {site.source} always gets fp32")
        in_fp32 = self._probe(widened, ())
        if sound.error and not in_fp32.error:
            raise ReplayError(f"its fp32 replay cannot be checked, as its kernels then raise {sound.error!r}")
        if are_alike(in_fp32, sound):
            return set()
        # The real dtype may be what is at fault. Bytes that are misread give other nonsense in each dtype.
        other = torch.bfloat16 if self._base.half == torch.float16 else torch.float16
        in_other = self._run(replace(self.narrowing(widened).in_dtype(other), tamed=True))
        if in_other.symptom is None and not self._spared and are_alike(in_fp32, in_other):
            return set()
        kinds = defaultdict(set)
        for path in sorted(widened):
            kinds[type(modules[path])].add(path)
        if len(kinds) == 1:
            return widened
        guilty = [paths for paths in kinds.values() if not are_alike(self._probe(widened, widened - paths), sound)]
        return set().union(*guilty) or widened

    def narrowing(self, paths: Collection[str]) -> Narrowing:
        """Return the narrowing under which the kernels of these modules get what they get in the real step."""
        makers = {site: dtype for path in paths for site, dtype in self._real[path].makers.items()}
        return replace(
            self._base,
            makers={**self._base.makers, **makers},
            spared=self._base.spared | self._spared.intersection(paths),
        )

    def _widened_in(self, trace: Trace) -> set[str]:
        """Return the modules whose kernels got other dtypes there than in the real step."""
        return {
            path
            for path, kernel in trace.kernels.items()
            if path in self._real and any(a != b for a, b in zip(kernel.dtypes, self._real[path].dtypes, strict=False))
        }

    def _probe(self, widened: Collection[str], narrow: Collection[str]) -> Outcome:
        """Replay with small values for the kernels of the `widened` modules, in 16 bits for the `narrow` among them."""
        narrowing = self.narrowing(narrow)
        in_fp32 = dict.fromkeys(self.narrowing(widened).makers, torch.float32)
        return self._run(replace(narrowing, makers=in_fp32 | dict(narrowing.makers), tamed=True))


def are_alike(got: Outcome, sound: Outcome) -> bool:
    """Return whether two replays show no more than rounding between them, as far as the second is finite."""
    if first_drift(got.trace, sound.trace) is not None:
        return False
    return sound.symptom is not None or (got.symptom is None and result_error(got, sound) <= _FAR)
