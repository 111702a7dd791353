"""Putting a guard between a Trainer and its model, for one call of fit, validate, test or predict."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from lightning.pytorch import LightningModule
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._distributed.group import Solo, TorchGroup
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Replicated, Sharded, Wrapper, is_sharded
from lightning_amp_guard._emulation import cuda_numerics
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.callbacks.base import VOCABULARY, Monitors, monitors_of
from lightning_amp_guard._frontends.surroundings import AroundModule
from lightning_amp_guard._frontends.trainer.automatic import AutomaticStep
from lightning_amp_guard._frontends.trainer.evaluation import TrainerEvaluation, attach_evaluation
from lightning_amp_guard._frontends.trainer.hooks import Hooks
from lightning_amp_guard._frontends.trainer.manual import ManualStep
from lightning_amp_guard._frontends.trainer.shared import SharedEvaluation
from lightning_amp_guard._frontends.trainer.training import TrainerStep
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.ledger import Ledger
from lightning_amp_guard._guard.options import Options
from lightning_amp_guard._guard.scaler import Scaler
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._report.wording import EMULATING
from lightning_amp_guard._rollback.state import ModelState


class Run:
    """All that is attached to the Trainer, the model and the process until `close()`."""

    def __init__(
        self,
        model: LightningModule,
        options: Options,
        ledger: Ledger,
        scaler: Scaler,
        forbidden: tuple[str, ...],
        widened: list[str],
    ) -> None:
        trainer, device = model.trainer, model.trainer.strategy.root_device
        ranks = _ranks_of(model)
        state = ModelState(
            model,
            AroundModule(model, options.state),
            # An attribute may differ from rank to rank in any way, so the ranks could not agree on its health.
            watch_attributes=not ranks.several,
        )
        self.model = model
        self.guard = guard = Guard(
            state,
            device,
            options,
            ledger,
            forbidden=forbidden,
            vocabulary=VOCABULARY,
            listener=Monitors(model),
            clock=lambda: trainer.global_step,
            prints=trainer.is_global_zero,
        )
        self.training: TrainerStep | None = None
        with contextlib.ExitStack() as stack:
            if device.type == "cpu" and options.emulate_cuda:
                stack.enter_context(cuda_numerics())
                if trainer.is_global_zero:
                    log.warning(EMULATING)
            stack.callback(guard.attachment.attach, None)
            kind = SharedEvaluation if ranks.several else TrainerEvaluation
            steps: dict[str, Any] = attach_evaluation(stack, model, functools.partial(kind, model, guard, ranks))
            if ranks.several:
                stack.enter_context(private.before_evaluation_ends(trainer, lambda stage: steps[stage].share()))
            hooks = Hooks(model, guard, ranks.group)
            if trainer.state.fn == "fit":
                training = AutomaticStep if model.automatic_optimization else ManualStep
                self.training = training(model, guard, ranks, scaler, widened, hooks.notices)
                self.training.attach(stack)
                stack.callback(self.training.release_window)
                for monitor in monitors_of(trainer):
                    stack.enter_context(private.skip_idle_hooks(monitor, monitor.idle_under_guard()))
            hooks.attach(stack, self.training)
            self.close = stack.pop_all().close


def _ranks_of(model: LightningModule) -> Ranks:
    trainer = model.trainer
    wrapped = trainer.strategy.model
    group = TorchGroup(trainer.strategy.root_device) if trainer.world_size > 1 else Solo()
    if isinstance(wrapped, DistributedDataParallel) and group.size > 1:
        return Ranks(group, Replicated(wrapped, group.size, lambda: private.restart_static_graph(trainer)))
    return Ranks(group, Sharded(model) if is_sharded(model) else Wrapper())
