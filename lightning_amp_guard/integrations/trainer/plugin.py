"""The precision plugin."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_amp_guard.emulation import cuda_numerics
from lightning_amp_guard.guard.guard import Session, log
from lightning_amp_guard.guard.ledger import Ledger
from lightning_amp_guard.guard.options import OnFault, Options
from lightning_amp_guard.guard.scaler import Scaling
from lightning_amp_guard.guard.training import TrainingGuard
from lightning_amp_guard.incident import Incident
from lightning_amp_guard.integrations import private
from lightning_amp_guard.integrations.callbacks.base import Guard
from lightning_amp_guard.integrations.trainer import checkpoints
from lightning_amp_guard.integrations.trainer.automatic import AutomaticGuard
from lightning_amp_guard.integrations.trainer.evaluation import EvaluationGuard
from lightning_amp_guard.integrations.trainer.manual import ManualGuard
from lightning_amp_guard.integrations.trainer.shared_evaluation import SharedEvaluationGuard
from lightning_amp_guard.integrations.training_loop import weights_of
from lightning_amp_guard.plan import CHECKPOINT_KEY, FORMAT_VERSION, Plan, check_version, merge
from lightning_amp_guard.plan.modules import named_modules
from lightning_amp_guard.plan.paths import dtype_at
from lightning_amp_guard.plan.selectors import check_pins, check_selectors, resolve_pins, select
from lightning_amp_guard.plan.weights import widen_trainable

# Each of Lightning's namespaces needs a concrete class on its own MixedPrecision: one class on both would silently
# skip gradient clipping.
if TYPE_CHECKING:
    _Base = MixedPrecision
else:
    _Base = object


class GuardedMixin(Guard, _Base):
    def __init__(
        self,
        *,
        on_fault: OnFault = "repair",
        plan: Mapping[Any, Any] | Sequence[Any] | str | type | None = None,
        never_promote: Sequence[Any] | str | type = (),
        allow_bf16: bool | None = None,
        max_fp32_share: float = 0.25,
        audit: bool = True,
        patience: int = 20,
        hold_scheduler_on_skip: bool = False,
        emulate_cuda: bool = True,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 2.0**-14,
    ) -> None:
        """
        Args:
            on_fault: Whether to repair a fault, only warn and suggest a plan, or raise `AmpGuardError` at once.
            plan: Modules to pin from the start, by path, glob or class: a mapping to dtypes, or a list for fp32.
            never_promote: Modules that no repair may move to fp32, by path, glob or class.
            allow_bf16: Whether a repair may switch to bf16. By default, only on a GPU that has it in hardware.
            max_fp32_share: The share of FLOPs in fp32 above which bf16 is tried instead.
            audit: Whether to compare steps 0, 1, 2, 4, 8, ... with fp32, to catch faults that stay finite.
            patience: The fewest updates in a row that must be lost to a fault before the run is stopped.
            hold_scheduler_on_skip: Whether a skipped update also skips its learning rate scheduler step.
            emulate_cuda: Whether a run on the CPU computes as CUDA would.
            init_scale: The first loss scale.
            growth_factor: What the scale is multiplied by after `growth_interval` updates without overflow.
            backoff_factor: What the scale is multiplied by after an overflow.
            growth_interval: See `growth_factor`.
            min_scale: The scale never falls below this.
        """
        private.check_available()
        self._options = Options(
            on_fault=on_fault,
            pins={} if plan is None else check_pins(plan),
            never_promote=check_selectors(never_promote, "never_promote"),
            allow_bf16=allow_bf16,
            max_fp32_share=max_fp32_share,
            audit=audit,
            patience=patience,
            hold_scheduler_on_skip=hold_scheduler_on_skip,
            emulate_cuda=emulate_cuda,
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            min_scale=min_scale,
        )
        self._scaling = Scaling(self._options)
        super().__init__("16-mixed", "cpu", self._scaling.scaler)
        self._pinned = Plan()
        self._ledger = Ledger(self._pinned)
        self._forbidden: tuple[str, ...] = ()
        self._widened: list[str] = []
        self._session: Session | None = None
        self._training: TrainingGuard | None = None
        self._attached: contextlib.ExitStack | None = None

    __init__.__qualname__ = "GuardedPrecision"  # What Python calls it when an option is misspelt.

    @property
    def plan(self) -> Plan:
        """Every module that is pinned or has been moved, those that only evaluation needs included."""
        return self._ledger.plan

    @property
    def training_plan(self) -> Plan:
        """The part of `plan` that training steps follow."""
        return self._ledger.training_plan

    @property
    def incidents(self) -> list[Incident]:
        return list(self._ledger.incidents)

    @property
    def half_flop_share(self) -> float:
        return self._ledger.half_flop_share

    def audit_soon(self) -> None:
        self._ledger.schedule = self._ledger.schedule.brought_forward()

    def request_promotion(self, peaks: Mapping[str, float]) -> None:
        if self._training is not None:
            self._training.auditor.request_promotion(peaks)

    def convert_module(self, module: Any) -> nn.Module:
        options, ledger = self._options, self._ledger
        self._pinned = resolve_pins(module, options.pins)
        self._forbidden = tuple(p for s in options.never_promote for p in select(module, s, "never_promote"))
        for path in self._forbidden:
            if dtype_at(self._pinned, path) == torch.float32:
                raise ValueError(f"{path!r} is pinned to fp32 by plan and also in never_promote. Remove it from one.")
        if not ledger.plan.keys() <= dict(named_modules(module, shared=True)).keys():
            ledger = self._ledger = Ledger(self._pinned)  # What was learned is about another model.
        self._pin()
        # This is the last moment before DDP and the optimizers get hold of the weights.
        self._widened = widen_trainable(module) if module.trainer.state.fn == "fit" else []
        return module

    def _pin(self) -> None:
        ledger = self._ledger
        ledger.training_plan, ledger.plan = merge(ledger.training_plan, self._pinned), merge(ledger.plan, self._pinned)

    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> Any:
        self._release()
        module: Any = next(module for module in model.modules() if hasattr(type(module), "training_step"))
        device = module.trainer.strategy.root_device
        self.device = device.type
        self._scaling.place(device)
        self.scaler = self._scaling.scaler
        self._attached = stack = contextlib.ExitStack()
        if device.type == "cpu" and self._options.emulate_cuda:
            stack.enter_context(cuda_numerics())
            if module.trainer.is_global_zero:
                log.warning("amp-guard: no GPU in use, so fp16 computes as it would on CUDA (emulate_cuda=True)")
        self._session = session = Session(module, self._options, self._ledger, self._scaling, self._forbidden)
        stack.callback(session.detach)
        session.ranks.attach(stack)
        (SharedEvaluationGuard if session.ranks.several else EvaluationGuard)(session).attach(stack)
        if module.trainer.state.fn == "fit":
            self._training = AutomaticGuard(session) if module.automatic_optimization else ManualGuard(session)
            self._training.widened_at_start(self._widened)
            self._training.attach(stack)
            for monitor in session.monitors:
                stack.enter_context(private.skip_idle_hooks(monitor, monitor.idle_under_guard()))
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        session, fitting = self._session, self._training is not None
        self._release()
        if session is not None and fitting and self._ledger.incidents and session.trainer.is_global_zero:
            log.warning("%s", self._ledger.summary())

    def _release(self) -> None:
        stack, self._attached, self._session, self._training = self._attached, None, None, None
        if stack is not None:
            stack.close()

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(self._training.before_backward(tensor) if self._training else tensor, module)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        manual = self._training if isinstance(self._training, ManualGuard) else None
        with manual.around_backward() if manual else contextlib.nullcontext():
            super().backward(*args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self._training is None or isinstance(optimizer, LBFGS):  # Stock Lightning explains why LBFGS cannot work.
            return super().optimizer_step(optimizer, model=model, closure=closure, **kwargs)
        return self._training.optimizer_step(optimizer, closure, kwargs)

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        """Clip true gradients, those of fused optimizers too."""
        if clip_val <= 0:
            return
        optimizer = getattr(optimizer, "optimizer", optimizer) if hasattr(optimizer, "toggle_model") else optimizer
        clip = self.clip_grad_by_value if gradient_clip_algorithm == "value" else self.clip_grad_by_norm
        still_scaled = isinstance(self._training, ManualGuard) and not self._training.updating
        found_inf = self._scaling.unscale(optimizer) if still_scaled else []
        clip(optimizer, clip_val)
        if found_inf:
            self._scaling.rescale(weights_of(optimizer), found_inf)

    def state_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "scaler": self._scaling.state_dict(), **self._ledger.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "version" not in state_dict and "scale" in state_dict:
            checkpoints.resume_from_stock(self._scaling, state_dict, self._options.init_scale)
            return
        check_version(state_dict.get("version"), FORMAT_VERSION, "The guard's state in this checkpoint")
        self._scaling.load_state_dict(state_dict["scaler"])
        self._ledger.load_state_dict(state_dict)
        self._pin()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning files our state under the name of the class, which a subclass changes.
        checkpoint[CHECKPOINT_KEY] = checkpoint.pop(type(self).__qualname__)
        checkpoint[checkpoints.STOCK_KEY] = self._scaling.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = checkpoint.get(CHECKPOINT_KEY)
        if state := ours or checkpoint.get(checkpoints.STOCK_KEY):
            self.load_state_dict(state)
        if self._session is not None:
            widened = {*self._widened, *(ours or {}).get("widened", ())}
            checkpoints.reload_widened(self._session.model, checkpoint.get("state_dict", {}), widened)
            checkpoints.warn_of_damage(self._session.model)


class GuardedPrecision(GuardedMixin, MixedPrecision):
    """Mixed fp16 precision that finds what fails, moves it to fp32 and redoes the step.

    `Trainer(precision="guarded16")` uses it with its defaults. To set options, pass it in `Trainer(plugins=...)`.
    """
