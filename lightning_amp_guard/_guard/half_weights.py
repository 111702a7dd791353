"""Weights that are trained in 16 bits, as after `model.half()` or `model.bfloat16()`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._hooks.stalls import Stalls
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._plan.weights import modules_training_in, widen_modules
from lightning_amp_guard._report import observations
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import bytes_of, free_memory
from lightning_amp_guard._utils.tensors import is_dense, read, sample, weights_of

_SAMPLE = 256
_STALLED = 0.9
_MEMORY_FACTOR = 8
"""Widening adds a weight's size four times, with its gradient and Adam's moments. As much again must stay free."""


class _Sample(NamedTuple):
    weight: Tensor
    version: int
    values: Tensor
    pushed: Tensor
    """Which of them have a gradient."""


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
        self._narrow = [
            (path, weight)
            for path, module in named_modules(run.model)
            for weight in module.parameters(recurse=False)
            if weight.requires_grad and weight.dtype == torch.bfloat16 and is_dense(weight)
        ]
        self._replays = run.replays
        self._unconverted: set[int] = set()
        """The `id` of each widened weight whose optimizer may still hold its state in 16 bits."""
        self._told: list[Wrapper] | None = None
        """The wrappers that know of the last change of a dtype, if there has been one."""
        self._audited = False
        self._measured = not run.options.audit
        self._samples: list[_Sample] = []
        self._rates: list[tuple[dict[str, float], float]] = []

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
            self._note_widened(paths)
            run.resolve(observations.half_weights(paths, run.options.dtype, run.vocabulary))

    def _note_widened(self, paths: list[str]) -> None:
        known, modules = self._run.guard_state.widened, dict(named_modules(self._run.model))
        known += [path for path in paths if path not in known]
        self._unconverted |= {id(weight) for path in paths for weight in modules[path].parameters(recurse=False)}

    def before_window(self, step: Step, *, audited: bool) -> None:
        """Call on all ranks, with the plan attached. It may be a collective."""
        self._audited = audited
        self._widen_trained(step.ranks)
        self.stalls.before_window(step.optimizers(), step.ranks, audited=audited)
        self.pending = bool(self._frozen or self._narrow or self._unconverted or self._told is not None)

    def before_redo(self, ranks: Ranks) -> None:
        """Call on all ranks, with the plan attached. It may be a collective."""
        self._widen_trained(ranks)
        self.stalls.after_window(sound=False)

    def _widen_trained(self, ranks: Ranks) -> None:
        if self._narrow:
            self._widen(ranks)
        if self._told is not None and ranks.wrapper not in self._told:  # A loop has a wrapper for each optimizer.
            self._told.append(ranks.wrapper)
            ranks.wrapper.new_reducer()

    def _widen(self, ranks: Ranks) -> None:
        run, lost = self._run, self._share_lost()
        wide = {path for path, weight in self._narrow if weight.dtype == torch.float32}
        # A replay widens weights for a while, after which autograd no longer calls DDP's hooks on them.
        replayed, self._replays = run.replays != self._replays, run.replays
        if not ranks.any(bool(wide) or replayed or lost > _STALLED):
            return
        fits = _MEMORY_FACTOR * bytes_of(weight for _, weight in self._narrow) < free_memory(run.device)
        wide_on_ranks, losses, fitting = zip(*ranks.gather((wide, lost, fits)), strict=True)
        wide = wide.union(*wide_on_ranks)
        if max(losses) > _STALLED and self._report_stall(max(losses), fits=all(fitting)):
            wide = {path for path, _ in self._narrow}
        widen_modules(run.model, wide.intersection(modules_training_in(run.model, HALF)))
        self._note_widened(sorted(wide))
        self._narrow = [(path, weight) for path, weight in self._narrow if path not in wide]
        self._told = []

    def before_update(self, optimizers: Sequence[Optimizer]) -> None:
        """Call when the gradients for these optimizers are there, and before they are unscaled."""
        self.check()
        for optimizer in optimizers:
            for weight in weights_of(optimizer):
                if id(weight) in self._unconverted:
                    self._unconverted.remove(id(weight))
                    state = optimizer.state.get(weight, {})
                    state.update({k: v.float() for k, v in state.items() if getattr(v, "dtype", None) in HALF})
        if self._narrow and not (self._measured or self._samples) and self._audited:
            self._rates = [(group, float(group.get("lr") or 0.0)) for o in optimizers for group in o.param_groups]
            self._samples = [
                _Sample(
                    weight,
                    weight._version,
                    sample(weight.detach(), _SAMPLE).clone(),
                    sample(weight.grad.detach(), _SAMPLE) != 0,
                )
                for weight in weights_of(*optimizers)
                if weight.dtype == torch.bfloat16 and weight.grad is not None and is_dense(weight.grad)
                if weight.numel()
            ]

    def _share_lost(self) -> float:
        """The share of the weights that the last update left as they were. It is measured once, after any warm-up."""
        samples, self._samples = [s for s in self._samples if s.weight._version != s.version], []
        if not samples or any(not 0 < float(group.get("lr") or 0.0) <= rate for group, rate in self._rates):
            return 0.0
        self._measured = True
        counts = [
            (flags.sum() * (weight.numel() / len(values))).to(self._run.device)
            for weight, _, values, pushed in samples
            for flags in (pushed & (sample(weight.detach(), _SAMPLE) == values), pushed)
        ]
        totals = read(counts, self._run.device)
        return sum(totals[::2]) / max(sum(totals[1::2]), 1.0)

    def _report_stall(self, lost: float, *, fits: bool) -> bool:
        """Returns whether the weights are to be widened."""
        paths = list(dict.fromkeys(path for path, _ in self._narrow))
        return self._run.resolve(observations.stalled_weights(paths, lost, self._run.vocabulary, fits=fits)) and fits
