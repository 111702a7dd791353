"""Weights that are trained in 16 bits, as after `model.half()` or `model.bfloat16()`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._guard.lost_updates import LostUpdates
from lightning_amp_guard._guard.optimizer_steps import OptimizerSteps
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._hooks.stalls import Stalls
from lightning_amp_guard._plan.paths import named_modules, parent_of
from lightning_amp_guard._plan.weights import modules_training_in, widen_modules
from lightning_amp_guard._report import observations
from lightning_amp_guard._rollback.discover import discover
from lightning_amp_guard._rollback.kinds import TENSOR
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import state_of, weights_of


class HalfWeights:
    """Stores in fp32 the half weights that cannot be trained, and those in bf16 whose updates round away.

    GradScaler cannot unscale half gradients. Once a weight is in fp32, its optimizer's state and DDP's buckets follow.

    Args:
        widened: The modules that were widened before the run began, and before any checkpoint's incidents were loaded.
    """

    def __init__(self, run: Run, widened: list[str]) -> None:
        self.stalls = Stalls(run, self._note_pending)
        self.pending = True
        """Whether there is anything to check before the next window or update. In most runs there never is."""
        self._run = run
        self._unreported = widened
        self._frozen = self._untrainable()
        self._lost = LostUpdates(run)
        self.steps = OptimizerSteps(run, self._lost, self._note_pending)
        self._replays = run.replays
        self._unconverted: set[int] = set()
        """The `id` of each widened weight whose optimizer may still hold its state in 16 bits."""
        self._told: list[Wrapper] | None = None
        """The wrappers that know of the last change of a dtype, if there has been one."""
        self._audited = False
        self._ranks = run.ranks

    def _note_pending(self) -> None:
        self.pending = True

    def _untrainable(self) -> list[nn.Parameter]:
        return [weight for weight in self._run.model.parameters() if weight.dtype in self._run.options.untrainable]

    def check(self) -> None:
        """Widen the weights that have become trainable."""
        run = self._run
        paths, self._unreported = [path for path in self._unreported if path not in run.guard_state.widened], []
        if any(weight.requires_grad for weight in self._frozen):
            paths += run.options.widen(run.model)
            self._frozen = self._untrainable()
            run.state.scan()
        if paths:
            new = [path for path in paths if path not in run.guard_state.widened]
            self._note_widened(paths)
            if new:
                run.resolve(observations.half_weights(new, run.options.dtype, run.vocabulary))

    def widen_narrowed(self) -> None:
        """Widen the weights that the step has given 16-bit values, as an initialisation from the data does.

        Among several ranks their gradients have not been reduced, so it leaves them for `GradScaler` to refuse.
        """
        if self._ranks.knows_all(True):
            self._frozen, self._told, self.pending = self._untrainable(), [], True
            self.check()

    def _note_widened(self, paths: list[str]) -> None:
        known, modules = self._run.guard_state.widened, dict(named_modules(self._run.model))
        known += [path for path in paths if path not in known]
        self._unconverted |= {id(weight) for path in paths for weight in modules[path].parameters(recurse=False)}

    def before_window(self, step: Step, *, audited: bool) -> None:
        """Call on all ranks, with the plan attached. It may be a collective."""
        self._audited, self._ranks = audited, step.ranks
        self._widen_trained(step.ranks)
        if audited:
            self._lost.scan()
        self.stalls.before_window(step.optimizers(), step.ranks, audited=audited)
        has_halves = self._frozen or self._lost.weights or self._unconverted or self._told is not None
        self.pending = bool(has_halves) or self.steps.are_watched()

    def before_redo(self, ranks: Ranks) -> None:
        """Call on all ranks, with the plan attached. It may be a collective."""
        self._widen_trained(ranks)
        self.stalls.after_window(sound=False)

    def _widen_trained(self, ranks: Ranks) -> None:
        """Store in fp32 the weights whose updates round away, and have DDP's buckets follow. A collective."""
        if self._lost.weights:
            self._widen(ranks)
        if self._told is not None and ranks.wrapper not in self._told:  # A loop has a wrapper for each optimizer.
            self._told.append(ranks.wrapper)
            ranks.wrapper.new_reducer()

    def _widen(self, ranks: Ranks) -> None:
        """Agree on the remedy for updates that round away, and widen the modules that any rank needs. A collective."""
        run, found = self._run, self._lost.found()
        wide = {parent_of(name) for name, weight in self._lost.weights.items() if weight.dtype == torch.float32}
        # A replay widens weights for a while, after which autograd no longer calls DDP's hooks on them.
        replayed, self._replays = run.replays != self._replays, run.replays
        if not ranks.any(bool(wide or found) or replayed):
            return
        wide = wide.union(*ranks.gather(wide), self._lost.repair(found, ranks))
        widen_modules(run.model, wide.intersection(modules_training_in(run.model, HALF)))
        self._note_widened(sorted(wide))
        self._lost.scan()
        self._told = []

    def before_update(self, optimizer: Optimizer) -> None:
        """Call before the optimizer's gradients are unscaled, if anything is `pending` or it is new."""
        self.pending = True
        self.check()
        if self._unconverted and (widened := [one for one in weights_of(optimizer) if id(one) in self._unconverted]):
            self._unconverted -= set(map(id, widened))
            _widen_state(optimizer, widened)
        self.steps.watch(optimizer, self._ranks, audited=self._audited)


def _widen_state(optimizer: Optimizer, widened: Sequence[Tensor]) -> None:
    """Store in fp32 what an optimizer, and any that it wraps, keeps for these weights."""
    held: list[Any] = [state_of(optimizer).get(weight) for weight in widened]
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer):
            _widen_state(value, widened)
        elif isinstance(value, (list, dict)) and not any(weight.dtype in HALF for weight in weights_of(optimizer)):
            held.append(value)  # Whichever weight its tensors are for, that is in fp32.
    for node in discover({"state": held}, enter=lambda node: isinstance(node.value, (list, tuple, dict))):
        if node.kind is TENSOR and node.value.dtype in HALF and not isinstance(node.value, nn.Parameter):
            node.value.data = node.value.data.float()
