"""The precision plugin."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from lightning_amp_guard import _migrations
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Replicated, Sharded, is_sharded
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.callbacks.base import VOCABULARY, Monitors
from lightning_amp_guard._frontends.outer_state import AroundModule
from lightning_amp_guard._frontends.steps import retaining
from lightning_amp_guard._frontends.trainer import resuming
from lightning_amp_guard._frontends.trainer.evaluation import attach_evaluation
from lightning_amp_guard._frontends.trainer.hooks import attach_hooks
from lightning_amp_guard._frontends.trainer.training import TrainerTraining
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.manual import ManualTraining
from lightning_amp_guard._monitors.view import Advisor
from lightning_amp_guard._plan import CHECKPOINT_KEY
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._run.guard_state import SHARED, GuardState, Results, explaining_damage, limits_in
from lightning_amp_guard._run.options import OnFault, Options
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.pickling import PickledAsState, public

# Each of Lightning's namespaces needs a concrete class on its own MixedPrecision: one class on both would silently
# skip gradient clipping.
if TYPE_CHECKING:
    _Base = MixedPrecision
else:
    _Base = object


class GuardedMixin(Results, PickledAsState, _Base):
    """The plugin, apart from its base class. Test for a guarded run with `isinstance` of this."""

    _migrate = _migrations.plugin

    def __init__(
        self,
        *,
        dtype: str | torch.dtype = "float16",
        on_fault: OnFault = "repair",
        plan: Mapping[Any, Any] | Sequence[Any] | str | type | None = None,
        never_promote: Sequence[Any] | str | type = (),
        allow_bf16: bool | None = None,
        max_fp32_share: float = 0.25,
        audit: bool = True,
        patience: int = 20,
        hold_scheduler_on_skip: bool = False,
        emulate_cuda: bool = True,
        state: Any = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 2.0**-14,
    ) -> None:
        """
        Args:
            dtype: The 16-bit dtype to train in: float16, or bfloat16, which has no loss scale.
            on_fault: `"repair"`, `"warn"` or `"raise"`. `"warn"` suggests a plan and skips the batch, though an
                exception from the step still goes up. `"raise"` stops at the first fault with `AmpGuardError`.
            plan: Modules to pin from the start: a `Plan`, or what one is built from.
            never_promote: Modules that no repair may move to fp32, with all below them, by path, glob or class.
            allow_bf16: Whether a repair may switch to bf16. By default, only on a GPU that has it in hardware.
            max_fp32_share: The share of FLOPs in fp32 above which bf16 is tried instead.
            audit: Whether to compare steps 0, 1, 2, 4, 8, ... with fp32, to catch faults that stay finite. Stalled
                updates and the clipping of scaled gradients are looked for on the same steps.
            patience: The fewest updates in a row that must be lost to a fault before the run is stopped. A run that has
                been learning gets longer: twice that for bad data, or a tenth of its updates so far, up to 1,000.
            hold_scheduler_on_skip: Whether a skipped update also holds back the schedulers with `interval="step"`, and
                those that a manual step advances. With `AmpGuard`, test `result.ok` instead.
            emulate_cuda: Whether a run on the CPU is under `cuda_numerics()`.
            state: More objects to roll back when a step is redone: any with `state_dict` and `load_state_dict`.
            init_scale: The first loss scale.
            growth_factor: What the scale is multiplied by after `growth_interval` updates without overflow.
            backoff_factor: What the scale is multiplied by after an overflow.
            growth_interval: See `growth_factor`.
            min_scale: The scale never falls below this. It goes below 1 only if the gradients really are that large.
        """
        private.check_available()
        # The options are spelt out above for LightningCLI and for editors, which read the signature.
        arguments: dict[str, Any] = locals() | {"state": () if state is None else state}
        self._options = Options(**{option.name: arguments[option.name] for option in dataclasses.fields(Options)})
        self._guard_state = GuardState(self._options.first_scale)
        self._scaler = Scaler(torch.device("cpu"), self._options.first_scale)
        if self._options.dtype == torch.bfloat16:
            super().__init__("bf16-mixed", "cpu")
        else:
            super().__init__("16-mixed", "cpu", self._scaler.grad_scaler)
        self._widened: list[str] = []
        self._attached = contextlib.ExitStack()
        self._guard: Guard | None = None
        self._training: TrainerTraining | None = None

    __init__.__qualname__ = "GuardedPrecision"  # What Python calls it when an option is misspelt.

    @property
    def half_flop_share(self) -> float:
        """The share of a training step's matmul and convolution FLOPs that the plan leaves in 16 bits."""
        return self._guard_state.half_flop_share

    @property
    def advisor(self) -> Advisor | None:
        """What samples of ranges may ask of the guard, during a fit."""
        return self._guard.advisor(self._training.step) if self._guard and self._training else None

    def convert_module(self, module: Any) -> nn.Module:
        """Take over what earlier runs have learned of this module, and store its trainable half weights in fp32."""
        if not self._guard_state.plan.keys() <= dict(named_modules(module, shared=True)).keys():
            self._guard_state = GuardState(self._options.first_scale)  # What was learned is about another model.
        self._guard_state.promote(*resuming.recall(module))
        # This is the last moment before DDP and the optimizers get hold of the weights.
        self._widened = self._options.widen(module) if module.trainer.state.fn == "fit" else []
        return module

    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> Any:
        """Attach a new guard, once the strategy has wrapped the model and made the optimizers."""
        self._release()
        module: Any = next(module for module in model.modules() if hasattr(type(module), "training_step"))
        device = module.trainer.strategy.root_device
        self._scaler = Scaler(device, self._options.first_scale)
        self.device, self.scaler = device.type, self.scaler and self._scaler.grad_scaler
        self._attach(module, device)
        self._scaler.set(self._guard_state.progress[SHARED].scale.value)
        return model, optimizers, lr_schedulers

    def _attach(self, model: LightningModule, device: torch.device) -> None:
        """Put a guard between the Trainer and the model, for one call of fit, validate, test or predict."""
        stack, trainer, ranks, training = self._attached, model.trainer, _ranks_of(model), None
        around, monitors = AroundModule(model, self._options.state), Monitors(model)
        run = Run(model, around, ranks, device, self._options, self._guard_state, VOCABULARY, monitors)
        run.stage = lambda: trainer.state.stage.value if trainer.state.stage else "train"
        run.now, guard = trainer.global_step, Guard(run, self._widened)
        stack.enter_context(run.emulating())
        stack.callback(run.attachment.attach, None)
        share_evaluation = attach_evaluation(stack, model, guard, ranks)
        if trainer.state.fn == "fit":
            training = TrainerTraining(stack, model, guard, ranks, self._scaler, monitors)

        def end_loop(run_hooks: Callable[[], Any], is_fit: bool) -> Any:
            """Have the ranks share what they found, in the steps and then in the last hooks. A collective."""
            if not is_fit:
                share_evaluation()
            result = run_hooks()
            if is_fit and training is not None:
                training.check_weights()
            run.share(ranks)
            return result

        private.wrap_loop_ends(stack, trainer, end_loop)
        attach_hooks(stack, model, guard, ranks)
        self._guard, self._training = guard, training

    def teardown(self) -> None:
        """Take the guard off, keep its plan for the model's next Trainer, and after a fit print the summary."""
        guard, trained = self._guard, self._training is not None
        self._release()
        if guard is not None:
            resuming.remember(guard.run.model, self._guard_state)
            if trained:
                guard.run.summarize()

    def _release(self) -> None:
        self._guard = self._training = None
        self._attached.close()

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        if self._training is None:
            return super().pre_backward(tensor, module)
        return Precision.pre_backward(self, tensor, module)  # The guard has scaled it.

    def backward(self, tensor: Tensor, model: LightningModule, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        training = self._training and self._training.training
        window = training.window if training else None
        options = retaining(model, kwargs) if window is not None and window.retains_graph else kwargs
        if self._training is None or not isinstance(training, ManualTraining):
            return super().backward(tensor, model, *args, **options)
        with training.direct_steps.backward_pass, self._training.outside_autocast():
            return super().backward(tensor, model, *args, **options)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Run the closure, and step the optimizer if the guard agrees. Call it on all ranks."""
        # In fp16 stock Lightning explains why LBFGS cannot work. In bf16 it works, as does a SAM with a closure.
        if self._training is None or (self.scaler is not None and isinstance(optimizer, LBFGS)):
            return super().optimizer_step(optimizer, model=model, closure=closure, **kwargs)
        if self.scaler is None and not model.automatic_optimization and _may_drive(optimizer, closure):
            return self._training.closures.drive(optimizer, closure, kwargs)
        return self._training.optimizer_step(optimizer, closure, kwargs)

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        """Clip true gradients, those of fused optimizers too."""
        if clip_val <= 0:
            return
        optimizer = getattr(optimizer, "optimizer", optimizer) if hasattr(optimizer, "toggle_model") else optimizer
        clip = self.clip_grad_by_value if gradient_clip_algorithm == "value" else self.clip_grad_by_norm
        training = self._training and self._training.training
        if isinstance(training, ManualTraining) and not training.updating:
            with training.unscaled(optimizer):
                clip(optimizer, clip_val)
        else:
            clip(optimizer, clip_val)

    def state_dict(self) -> dict[str, Any]:
        return self._guard_state.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, or the state of a stock `GradScaler`."""
        guard_state = self._guard_state
        if "version" not in state_dict and "scale" in state_dict:
            with explaining_damage():
                scale = resuming.resume_from_stock(state_dict, self._options.first_scale)
            guard_state.progress[SHARED].scale = scale
        else:
            guard_state.load_state_dict(state_dict)
        self._scaler.set(guard_state.progress[SHARED].scale.value)

    def _options_and_state(self) -> _migrations.Upgraded:
        return dict(vars(self._options)), self._guard_state.state_dict()

    def _rebuild(self, options: dict[str, Any], state: dict[str, Any]) -> None:
        GuardedMixin.__init__(self, **options)
        GuardedMixin.load_state_dict(self, state)
        self._guard_state.limit(limits_in(state))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning files our state under the name of the class, which a subclass changes.
        checkpoint[CHECKPOINT_KEY] = checkpoint.pop(type(self).__qualname__)
        if not (scale := self._guard_state.progress[SHARED].scale).is_fixed:
            checkpoint[resuming.STOCK_KEY] = scale.to_record()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Load the guard's state, or else a stock run's loss scale, and the weights that were saved in fp32."""
        ours = checkpoint.get(CHECKPOINT_KEY)
        state = checkpoint.get(resuming.STOCK_KEY) or None if ours is None else ours
        if state is not None:
            self.load_state_dict(state)
        if self._guard is not None:
            widened = {*self._widened, *(ours or {}).get("widened", ())}
            resuming.reload_widened(self._guard.run.model, checkpoint.get("state_dict", {}), widened)
            resuming.warn_of_damage(self._guard.run.model)


def _ranks_of(model: LightningModule) -> Ranks:
    """Return the processes of the run, with whatever wrapper reduces their gradients."""
    trainer = model.trainer
    wrapped, size, device = trainer.strategy.model, trainer.world_size, trainer.strategy.root_device
    if isinstance(wrapped, DistributedDataParallel):
        return Ranks.of(size, device, Replicated(wrapped, size, lambda: private.restart_static_graph(trainer)))
    return Ranks.of(size, device, Sharded(model) if is_sharded(model) else None)


def _may_drive(optimizer: Optimizer, closure: Callable[[], Any]) -> bool:
    """Return whether the optimizer may call the user's closure more than once, or at weights of its own."""
    is_users = not is_framework(getattr(closure, "__module__", None))
    return isinstance(optimizer, LBFGS) or (is_users and not is_framework(type(optimizer).step.__module__))


@public
class GuardedPrecision(GuardedMixin, MixedPrecision):
    """Mixed precision that finds what fails, moves it to fp32 and redoes the step.

    `Trainer(precision="guarded16")` and `"guarded-bf16"` use it with its defaults. To set options, pass it in
    `Trainer(plugins=...)`. `trainer.precision` reads `"16-mixed"` or `"bf16-mixed"`, as other callbacks expect.

    The plan is on the model only while `fit`, `validate`, `test` or `predict` runs. Its repairs follow the model to
    the next guarded Trainer in the process. A stock one in 16 bits runs without them, and says so.
    """
