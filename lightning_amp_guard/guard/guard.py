"""The guard during one call of fit, validate, test or predict: what its kinds of step have in common."""

from __future__ import annotations

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amp_guard.diagnosis.failure import diagnose, undiagnosed
from lightning_amp_guard.diagnosis.finding import Finding, Settings
from lightning_amp_guard.distributed.ranks import Ranks
from lightning_amp_guard.guard.ledger import Ledger
from lightning_amp_guard.guard.loss_scale import COLLAPSED
from lightning_amp_guard.guard.options import Options
from lightning_amp_guard.guard.scaler import Scaling
from lightning_amp_guard.incident import Action, AmpGuardError, Incident
from lightning_amp_guard.integrations import private
from lightning_amp_guard.integrations.callbacks.base import Monitor
from lightning_amp_guard.integrations.training_loop import is_due, loop_state, takes
from lightning_amp_guard.plan import Plan, encode
from lightning_amp_guard.plan.regions import STEP_NAMES, Regions
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.replay.replayer import Replayer, Step
from lightning_amp_guard.report.wording import action_of, agreement, change_made, to_incident
from lightning_amp_guard.rollback.health import Symptom
from lightning_amp_guard.rollback.state import ModelState
from lightning_amp_guard.rollback.window import Window

log = logging.getLogger("lightning_amp_guard")
T = TypeVar("T")

MOST_REPAIRS = 4
"""How often one step may be repaired and redone."""


class Session:
    def __init__(
        self, model: LightningModule, options: Options, ledger: Ledger, scaling: Scaling, forbidden: tuple[str, ...]
    ) -> None:
        self.model = model
        self.trainer = model.trainer
        self.options = options
        self.ledger = ledger
        self.scaling = scaling
        self.ranks = Ranks(self.trainer)
        self.device = self.trainer.strategy.root_device
        steps = [getattr(model, name) for name in STEP_NAMES]
        # An attribute may differ from rank to rank in any way, so the ranks could not agree on its health.
        self.state = ModelState(model, steps, self._loop_state, watch_attributes=not self.ranks.several)
        self.stage = ""
        self._forbidden = forbidden
        self.replayable = True
        self._regions: dict[Plan, Regions] = {}
        self._attached: Plan | None = None
        self._unrepaired: dict[tuple[str, Symptom], tuple[Finding, int]] = {}
        self._warned: set[str] = set()

    def _loop_state(self) -> list[dict[Any, Any]]:
        return private.logged_values(self.trainer) + loop_state(self.trainer)

    @property
    def plan(self) -> Plan:
        """The plan for the stage that is running."""
        return self.ledger.training_plan if self.stage == "train" else self.ledger.plan

    def enter(self, stage: str, step_name: str) -> None:
        """Get ready for a step."""
        self.ranks.wrapper.before_step(training=stage == "train")
        if stage != self.stage:
            self.stage = stage
            self.replayable = not takes(getattr(self.model, step_name), "dataloader_iter")
            self.state.scan()
        if self._attached is not self.plan:
            self.attach()

    def attach(self) -> None:
        self.detach()
        if self.plan not in self._regions:
            in_use = (self.ledger.plan, self.ledger.training_plan)
            self._regions = {plan: regions for plan, regions in self._regions.items() if plan in in_use}
            self._regions[self.plan] = Regions(self.model, self.plan)
        self._regions[self.plan].attach()
        self._attached = self.plan

    def detach(self) -> None:
        if self._attached is not None:
            self._regions[self._attached].detach()
        self._attached = None

    @property
    def monitors(self) -> list[Monitor]:
        return [callback for callback in self.trainer.callbacks if isinstance(callback, Monitor)]  # type: ignore[attr-defined]

    def record(
        self, window: Window | None, arguments: tuple[Any, ...], *, full: bool = False, moving: Sequence[Tensor] = ()
    ) -> Window | None:
        """Add a call to `window`, or to a new one. Returns None if the step cannot be recorded."""
        try:
            window = Window(self.state, self.device, full=full, moving=moving) if window is None else window
            window.add(arguments if self.replayable else (None,))
        except Exception as error:
            self.warn_once("record", f"a step could not be recorded ({error!r}), so it could not be repaired either.")
            return None
        return window

    def settings(self) -> Settings:
        options, scale = self.options, self.scaling.value if self.stage == "train" else 1.0
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        epsilons = [group["eps"] for group in groups if isinstance(group.get("eps"), float) and self.stage == "train"]
        return Settings(
            plan=self.plan,
            scale=scale,
            top_scale=max(scale, options.init_scale) if scale <= COLLAPSED and self.stage == "train" else scale,
            min_scale=options.min_scale,
            forbidden=self._forbidden,
            allow_bf16=options.bf16_allowed(self.device),
            max_fp32_share=options.max_fp32_share,
            may_dismiss=not self.ranks.several,
            negligible_gradient=min(epsilons, default=math.inf),
        )

    def examine(self, window: Window | None, step: Step, procedure: Callable[[Replayer], T]) -> tuple[T, int]:
        """Run `procedure` on replays of `window`. Returns its result and the replays it took, or raises ReplayError."""
        for monitor in self.monitors:
            monitor.on_guard_replay(self.trainer)
        if not self.replayable:
            raise ReplayError("it takes dataloader_iter, so its batches are not known")
        if self.ranks.lacks(window) or window is None:
            raise ReplayError("it could not be recorded")
        try:
            with self._detached():
                return self.ranks.replay(window, step, procedure)
        except ReplayError:
            raise
        except Exception as error:
            log.debug("A replay failed", exc_info=True)
            raise ReplayError(f"replaying it failed with {error!r}") from error

    @contextlib.contextmanager
    def _detached(self) -> Iterator[None]:
        self.detach()
        try:
            yield
        finally:
            self.attach()

    def diagnose(self, window: Window | None, step: Step, symptom: Symptom, *, repair: bool = True) -> Finding:
        """This rank's verdict on a failed step."""
        key = self.stage, symptom
        earlier, times = self._unrepaired.get(key, (None, 0))
        # A fault that keeps coming back gets a fresh look ever more rarely, in case it is another by now.
        earlier = None if times > 4 and is_due(times) else earlier
        runaway = self.ledger.trend.runaway() if self.stage == "train" else None

        def procedure(replayer: Replayer) -> Finding:
            return diagnose(replayer, self.settings(), symptom, runaway=runaway, earlier=earlier, repair=repair)

        try:
            finding, replays = self.examine(window, step, procedure)
        except ReplayError as error:
            return undiagnosed(symptom, error)
        if finding.cause is not None and not self.will_repair(finding) and symptom != "exception":
            self._unrepaired[key] = finding, times + 1
        return replace(finding, replays=replays)

    def will_repair(self, finding: Finding) -> bool:
        return finding.repair is not None and self.options.on_fault == "repair"

    def repair(self, finding: Finding, batch: Any, done: str, caveats: tuple[str, ...] = ()) -> None:
        """Adopt the repair that `finding` holds. `done` says what happens to the step."""
        repair, before, training = finding.repair, self.plan, self.stage == "train"
        assert repair is not None
        self.ledger.adopt(repair.plan, training=training)
        self.attach()
        self._unrepaired.clear()
        change = ("" if training else "for evaluation only, ") + change_made(repair, before)
        if training:
            self.ledger.half_flop_share = repair.half_flop_share
            policy = self.scaling.policy
            if repair.needs_scale or (policy.value <= COLLAPSED and repair.scale > policy.value):
                policy = policy.reset_to(repair.scale)
            self.scaling.adopt(policy._replace(helps_down_to=repair.scale if repair.scale < policy.value else None))
        check = agreement(repair, "gradients" if training else "outputs")
        self.report(finding, action_of(repair, before), (change, *caveats, f"{done}; {check}"), batch)

    def act_on_audit(self, finding: Finding, batch: Any, done: str) -> bool:
        """Repair a fault that stays finite, or else report it. Returns whether it was repaired."""
        if self.will_repair(finding):
            self.repair(finding, batch, done)
        else:
            self.give_up(finding, "reported", "the run goes on unchanged", batch)
        return self.will_repair(finding)

    def give_up(self, finding: Finding, action: Action, done: str, batch: Any) -> Incident:
        """Report a fault that is not being repaired. Under `on_fault="raise"`, raise it."""
        lines = []
        if finding.repair is not None:
            lines.append(f"a replay agrees with fp32 under GuardedPrecision(plan={encode(finding.repair.plan)})")
            if finding.repair.needs_scale:
                lines[-1] = f"{lines[-1][:-1]}, init_scale=2.0**{round(math.log2(finding.repair.scale))})"
        elif finding.is_about_precision:
            limit = ", within what never_promote allows" if self._forbidden else ""
            lines.append(f"no plan was found that makes the step agree with fp32{limit}")
        if self.options.on_fault == "raise":
            raise AmpGuardError(self.report(finding, "raised", (*lines, "stopped, as on_fault is 'raise'"), batch))
        return self.report(finding, action, (*lines, done), batch)

    def report(self, finding: Finding, action: Action, outcome: tuple[str, ...], batch: Any) -> Incident:
        step, stage = self.trainer.global_step, self.stage
        return self.announce(
            to_incident(finding, self.model, step=step, stage=stage, action=action, outcome=outcome), batch
        )

    def announce(self, incident: Incident, batch: Any = None) -> Incident:
        incident, new = self.ledger.record(incident)
        if new:
            if incident.action != "raised" and self.trainer.is_global_zero:
                if self.options.on_fault == "warn":
                    warnings.warn(str(incident), stacklevel=2)
                else:
                    log.warning("%s", incident)
            for monitor in self.monitors:
                monitor.on_guard_incident(self.trainer, self.model, incident, batch)
        return incident

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"amp-guard: {message}", stacklevel=2)
