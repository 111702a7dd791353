"""One audit: the shadows of a real step, and what they mean for it."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable
from types import CodeType

import torch
from torch import Tensor

from lightning_amp_guard._diagnosis.finding import SEARCH_FLOOR
from lightning_amp_guard._guard.diagnoser import Diagnoser
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._plan.paths import has_compiled_parts
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._tracing.shadows import Shadows
from lightning_amp_guard._tracing.stalls import StallObserver
from lightning_amp_guard._tracing.suspects import Reading, Suspect
from lightning_amp_guard._utils.formats import FP16
from lightning_amp_guard._utils.tensors import local

_GRADIENT_PER_LOSS = 100


class Audit:
    """Made before a step that is to be audited. `everywhere` says whether all ranks audit this step."""

    def __init__(self, run: Run, diagnoser: Diagnoser, *, everywhere: bool, scale: Tensor | None = None) -> None:
        self.everywhere = everywhere
        self._run = run
        self._began = time.monotonic() - run.replay_seconds  # On a clock that stands still during replays.
        self._diagnoser = diagnoser
        self._shadows: Shadows | None = None
        self._mode = OpMode(until_compiled=True)
        self.reading: Reading | None = None
        with self._tolerating():
            run.compiled |= has_compiled_parts(run.model)
            if not run.compiled:
                self._shadows = Shadows(run.model, run.device)
                self._mode.handlers = [self._shadows]
                if scale is not None:
                    self._shadows.mark_scale(scale)

    def watching(self, window: Window | None, *, goes_on: bool = False) -> contextlib.AbstractContextManager[object]:
        """The context for each call of the user's code, with its backward pass. `window` is told of its writes.

        A call that is made in several stretches `goes_on` after all but the last.
        """
        if self._shadows is None:
            return contextlib.nullcontext()
        self._shadows.before_write = None if window is None else window.before_write
        self._shadows.goes_on = goes_on
        return self._mode

    def follow(self, follower: StallObserver | None) -> None:
        """Show the step's ops to `follower` too."""
        if self._shadows is not None:
            self._mode.handlers = [self._shadows, follower] if follower else [self._shadows]

    def pause(self) -> contextlib.AbstractContextManager[None]:
        """A context for the guard's own work, and the optimizer's, inside a call."""
        return self._mode.pause()

    def read(self, kept: Iterable[Tensor], ranked: Iterable[Tensor] = ()) -> None:
        """Set `reading` to what the shadows have shown so far, or to None. The arguments are as for `Shadows.read`."""
        shadows, self.reading = self._shadows, None
        if shadows is None:
            return
        self._run.compiled |= self._mode.met_compiled_code
        with self._tolerating():
            if shadows.error is not None:
                raise shadows.error
            self.reading = None if self._mode.met_compiled_code else shadows.read(kept, ranked)

    @property
    def needs_replay(self) -> bool:
        """Whether the step is compiled, so that only a replay can have shadows."""
        return self._run.compiled and self._run.options.audit

    def descends_from_scale(self, tensor: Tensor) -> bool:
        return self._shadows is not None and self._shadows.is_scaled(local(tensor))

    @property
    def clipping_code(self) -> set[CodeType | None]:
        return set() if self._shadows is None else self._shadows.clipping_code

    def tell_errors(self, *, repaired: bool) -> None:
        """Hand the reading to the monitors. The peaks of a step that is then `repaired` may stem from its fault."""
        if self.reading is not None:
            seconds = time.monotonic() - self._run.replay_seconds - self._began
            peaks = {} if repaired else self.reading.peaks()
            self._run.listener.on_audit(self.reading.errors(), peaks, self._run.now, seconds)

    def suspects(self, scale: float = 1.0) -> tuple[Suspect, ...]:
        """Return the ops that the last `read` has flagged, given the loss scale that the step had."""
        if self.reading is None or not self._run.options.audit:
            return ()
        with self._tolerating():
            return tuple(self._diagnoser.screen().suspects(self.reading, scale))
        return ()

    def helps_down_to(self, scale: float, loss: float | None) -> float | None:
        """For gradients that overflowed at `scale`: how far backing off helps. inf if no op here was at fault."""
        if self.reading is None:
            return None
        if not (helps := self.reading.backing_off_helps()):
            return math.inf if helps is None else None
        fits = scale * min(FP16.largest / max(self.reading.gradient_peak, 1.0), 1.0) / 2
        # Gradients that need a scale below the usual floor are routine only beside a loss that is as large.
        explained = FP16.largest / fits < _GRADIENT_PER_LOSS * abs(loss or 0.0)
        return fits if 2 * fits >= SEARCH_FLOOR or explained else None

    def _tolerating(self) -> contextlib.AbstractContextManager[None]:
        return self._run.warnings.tolerating("an audit", "that step went unchecked", (torch.AcceleratorError,))
