"""Putting a guard between a Trainer and its model, for one call of fit, validate, test or predict."""

from __future__ import annotations

import contextlib

from lightning.pytorch import LightningModule
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Replicated, Sharded, is_sharded
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.callbacks.base import VOCABULARY, Monitors
from lightning_amp_guard._frontends.outer_state import AroundModule
from lightning_amp_guard._frontends.trainer.evaluation import attach_evaluation
from lightning_amp_guard._frontends.trainer.hooks import attach_hooks
from lightning_amp_guard._frontends.trainer.training import TrainerTraining
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._hooks.wrapper import Hooks
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._run.ledger import Ledger
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler


def attach(
    stack: contextlib.ExitStack,
    model: LightningModule,
    options: Options,
    ledger: Ledger,
    scaler: Scaler,
    forbidden: tuple[str, ...],
    widened: list[str],
) -> tuple[Guard, TrainerTraining | None]:
    """Guard the model until `stack` closes. Return the guard, and in a fit what sends it the training step."""
    trainer, device, ranks = model.trainer, model.trainer.strategy.root_device, _ranks_of(model)
    run = Run(
        # An attribute may differ from rank to rank in any way, so the ranks could not agree on its health.
        ModelState(model, AroundModule(model, options.state), watch_attributes=ranks.is_alone),
        device,
        options,
        ledger,
        forbidden=forbidden,
        vocabulary=VOCABULARY,
        listener=(monitors := Monitors(model)),
        prints=trainer.is_global_zero,
        stage=lambda: trainer.state.stage.value if trainer.state.stage else "train",
    )
    run.now, guard, hooks, training = trainer.global_step, Guard(run, widened), Hooks(run, ranks), None
    stack.enter_context(run.emulating())
    stack.callback(run.attachment.attach, None)
    attach_evaluation(stack, model, guard, ranks)
    if trainer.state.fn == "fit":
        training = TrainerTraining(stack, model, guard, ranks, scaler, monitors)
        hooks.watch_training(guard.training.overflows, guard.training.clipping, guard.training.half_weights.stalls)
    stack.enter_context(private.after_loops_end(trainer, lambda: run.share(ranks)))
    attach_hooks(stack, model, hooks)
    return guard, training


def _ranks_of(model: LightningModule) -> Ranks:
    trainer = model.trainer
    wrapped, size, device = trainer.strategy.model, trainer.world_size, trainer.strategy.root_device
    if isinstance(wrapped, DistributedDataParallel) and size > 1:
        return Ranks.of(size, device, Replicated(wrapped, size, lambda: private.restart_static_graph(trainer)))
    return Ranks.of(size, device, Sharded(model) if is_sharded(model) else None)
