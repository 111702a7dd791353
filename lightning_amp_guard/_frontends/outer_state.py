"""The state that a LightningModule's steps reach through the Trainer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.tree import tensors_in

_IN_REDO = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
"""The hooks that a redo calls again."""


class AroundModule(OuterState):
    def __init__(self, model: LightningModule, stateful: Sequence[Any] = (), *, with_logs: bool = True) -> None:
        self.stateful = stateful
        self._model = model
        self._trainer = model.trainer
        self._with_logs = with_logs
        steps = {name: getattr(type(model), name) for name in private.STEP_NAMES}
        self._steps = {f"{name}()": step for name, step in steps.items() if step and not is_framework(step.__module__)}

    def logs(self) -> Sequence[dict[Any, Any]]:
        return (private.logged_values(self._trainer) if self._with_logs else []) + private.loop_state(self._trainer)

    def optimizers(self) -> Iterable[Optimizer]:
        return self._trainer.strategy.optimizers

    def roots(self) -> Mapping[str, Any]:
        return self._steps

    def distant_roots(self) -> Mapping[str, Any]:
        roots: dict[str, Any] = {}
        for index, optimizer in enumerate(self._trainer.optimizers):
            state: Any = optimizer.state
            if not self._model.automatic_optimization:
                # The updates are made inside the step, and what they add to the state stays.
                state = tuple(tensors_in([*state.values()]))
            roots |= {f"optimizers[{index}].param_groups": optimizer.param_groups, f"optimizers[{index}].state": state}
        for index, config in enumerate(self._trainer.lr_scheduler_configs):
            roots[f"schedulers[{index}]"] = config.scheduler
        hooks = _IN_REDO if self._model.automatic_optimization else (*_IN_REDO, "on_before_optimizer_step")
        return roots | {label: one for label, one in self._callbacks().items() if _overrides(one, hooks)}

    def replay_roots(self) -> Mapping[str, Any]:
        trainer: Any = self._trainer
        dataset = getattr(trainer.train_dataloader, "dataset", None)
        return {
            "trainer.datamodule": trainer.datamodule,
            "trainer.train_dataloader.dataset": dataset,
        } | self._callbacks()

    def _callbacks(self) -> dict[str, Any]:
        callbacks = enumerate(self._trainer.callbacks)  # type: ignore[attr-defined]
        return {f"trainer.callbacks[{i}]": one for i, one in callbacks if not is_framework(type(one).__module__)}

    managed = optimizers


def _overrides(callback: Any, hooks: Sequence[str]) -> bool:
    return not all(is_framework(getattr(type(callback), name).__module__) for name in hooks)
