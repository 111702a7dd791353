"""`ActivationRangeMonitor`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_amp_guard import _migrations
from lightning_amp_guard._frontends.callbacks.base import ChartingMonitor, ranks_of, view_of
from lightning_amp_guard._monitors.monitoring import harmless
from lightning_amp_guard._monitors.range_log import RangeLog
from lightning_amp_guard._monitors.recorder import ModuleRange, Range
from lightning_amp_guard._utils import checks
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.pickling import public

_IF_BLIND = (
    "amp-guard: ActivationRangeMonitor saw no module's output. If the model is compiled, "
    "ActivationRangeMonitor(eager_samples=True) looks inside it."
)


@public
class ActivationRangeMonitor(ChartingMonitor):
    """On sampled steps, measures how near each module's outputs and their gradients come to fp16's limits.

    A module that is running out of headroom moves to fp32 under `guarded16`, and is named in a warning otherwise.
    In a guarded run it also charts the rounding errors that audits measure, which is what matters in bf16.
    Gradients and masks such as -1e9 are never flagged, nor is a module that only hands on a flagged one's values.
    Under `bf16-mixed` and `32-true` it answers whether the model would fit fp16.

    It sees what modules return, and nothing inside a `forward`, TorchScript, a `torch.func` transform or a
    `TransformerEncoderLayer` in eval mode. Underflow shares, histograms and the peak of a tensor with a mask come from
    up to 256 values. Zeros count as underflow where most other values are tiny. In a model of over 40 modules,
    gradients and underflow shares take turns over 11 samples, except in modules at risk.

    Args:
        every_n_steps: Optimizer steps between samples. By default the samples start dense, when ranges change
            fastest, and thin out to one in 200 steps. If it is set, a compiled function that calls your modules
            compiles once more.
        min_headroom_bits: Flag a module whose largest output cannot double this many times. 0 flags only what is
            already past fp16's limit.
        top_k: How many of the modules most at risk get charts and histograms of their own. Over a run, at most four
            times as many do.
        eager_samples: Run sampled steps uncompiled, so as to see inside compiled code. Those steps then
            round as eager code does, and take its time and memory.
    """

    _log: RangeLog
    _migrate = _migrations.activation_range_monitor

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        min_headroom_bits: float = 1.0,
        top_k: int = 5,
        eager_samples: bool = False,
    ) -> None:
        super().__init__()
        self.every_n_steps = None if every_n_steps is None else checks.steps("every_n_steps", every_n_steps)
        self.min_headroom_bits = checks.non_negative("min_headroom_bits", min_headroom_bits)
        self.top_k = checks.check("top_k", top_k, (int,), "a whole number, 0 or more", lambda value: value >= 0)
        self.eager_samples = checks.flag("eager_samples", eager_samples)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._log = RangeLog(
            "LightningModule", self.every_n_steps, self.min_headroom_bits, self.top_k, self.eager_samples, _IF_BLIND
        )

    @property
    def ranges(self) -> Mapping[str, ModuleRange]:
        """The latest sample, by module path. A module that only hands on another's output is not listed."""
        return self._log.ranges

    @property
    def flagged(self) -> Mapping[str, int]:
        """The modules that were found short of headroom, each with the step at which it was."""
        return dict(self._log.flagged)

    @harmless
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.global_step >= self._log.due:
            self._log.begin(view_of(trainer))

    @harmless
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._log.hooks is not None:
            self._log.end(view_of(trainer))

    @harmless
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log.unhook()  # A module that returns -1 from on_train_batch_start gets no on_train_batch_end.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_last_sample(trainer, exception)
        super().on_exception(trainer, pl_module, exception)

    def _end_last_sample(self, trainer: Trainer, exception: BaseException) -> None:
        """Chart what the step that has ended a stock run got to, unless that takes other ranks."""
        if self._log.hooks is not None and isinstance(exception, Exception):
            with ignoring(Exception):  # Not even a warning that is raised may take the place of `exception`.
                if ranks_of(trainer).knows_all((view := view_of(trainer)).handle is None):
                    self._log.end(view)

    def _options_and_state(self) -> _migrations.Upgraded:
        names = ("every_n_steps", "min_headroom_bits", "top_k", "eager_samples")
        ranges = {path: dataclasses.asdict(entry) for path, entry in self.ranges.items()}
        return {name: getattr(self, name) for name in names}, self._log.state_dict() | {"ranges": ranges}

    def _rebuild(self, options: dict[str, Any], state: dict[str, Any]) -> None:
        ActivationRangeMonitor.__init__(self, **options)
        self._log.load_state_dict(state)
        self._log.ranges = {
            path: ModuleRange(Range(**entry["activation"]), entry["gradient"] and Range(**entry["gradient"]))
            for path, entry in state["ranges"].items()
        }
