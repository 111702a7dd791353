"""The state that DDP and FSDP2 keep between steps, and putting it right after a replay or an exception."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.torch_private import ddp as private
from lightning_amp_guard._utils.torch_private import fsdp


class Wrapper:
    """A model that is not wrapped. Only `before_step`, `start_over` and `join_with_nan` may be collectives."""

    sharded = False
    """Whether no rank can run the model without the others."""

    def reduces(self, weights: Iterable[Tensor]) -> bool:
        """Return whether one rank's non-finite gradient for any of `weights` is sure to be seen by all."""
        return False

    def is_syncing(self) -> bool:
        """Return whether a backward pass now would reduce its gradients."""
        return True

    def before_step(self, *, training: bool) -> None:
        """Do now what the wrapper would do at the start of the step, so that the snapshot comes after it."""

    def after_reduction(self) -> None:
        """A backward pass has reduced its gradients."""

    def before_rerun(self, *, in_backward: bool) -> None:
        """This rank alone is about to run its step again."""

    def after_replay(self) -> None:
        """One replay has ended, perhaps by an exception."""

    def forget_replays(self) -> None:
        """Replays have run backward passes, and the next real one starts a window."""

    def new_reducer(self) -> None:
        """Rebuild the gradient buckets, as when weights have changed their dtype. All ranks call this together."""

    def start_over(self) -> None:
        """Drop what an unfinished forward or backward pass has left in the wrapper. Under DDP, call it on all ranks."""

    def reductions(self) -> int | None:
        """Return how many collectives reduce the gradients, or None if `join_with_nan` cannot stand in for them."""
        return None

    def join_with_nan(self, done: int) -> None:
        """Take part in all but the first `done` of those collectives without a backward pass."""
        raise NotImplementedError


class Replicated(Wrapper):
    """DistributedDataParallel, among `ranks` processes. `restarted` is called when a static graph is learned anew."""

    def __init__(self, ddp: DistributedDataParallel, ranks: int, restarted: Callable[[], None] = lambda: None) -> None:
        self._ranks = ranks
        self._restarted = restarted
        self._ddp: Any = ddp
        private.check_available(ddp)
        self._weights, self._sparse = private.weights_to_reduce(ddp)
        self._ids = set(map(id, self._weights))
        self._learning_graph = ddp.static_graph

    def holds(self, weight: Tensor) -> bool:
        """Return whether this wrapper reduces the gradient of `weight`."""
        return id(weight) in self._ids

    def reduces(self, weights: Iterable[Tensor]) -> bool:
        from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

        ddp = self._ddp
        # Local SGD reduces within subgroups, and a communication hook of the user's may do anything.
        hooks = (
            isinstance(state, PostLocalSGDState) or not is_framework(hook.__module__)
            for hook, state in private.comm_hooks(ddp)
        )
        if any(hooks) or ddp.process_group.size() < self._ranks:
            return False
        # DDP never hears of a weight that was frozen when the model was wrapped.
        return all(self.holds(weight) for weight in weights if weight.requires_grad)

    def is_syncing(self) -> bool:
        return self._ddp.require_backward_grad_sync

    def before_step(self, *, training: bool) -> None:
        if training:
            private.rebuild_buckets(self._ddp)
        private.sync_buffers(self._ddp)

    def after_reduction(self) -> None:
        self._learning_graph = False

    def before_rerun(self, *, in_backward: bool) -> None:
        if in_backward and self._learning_graph:
            self.new_reducer()
        elif in_backward and self.is_syncing():
            private.reset_reducer(self._ddp)
        self._ddp.require_forward_param_sync = False

    def forget_replays(self) -> None:
        # The reducer's hooks fire in replays too. It ignores them, except to count how often each fires in a static
        # graph's first step, and to mark weights as used.
        if self._learning_graph:
            self.new_reducer()
        elif self._ddp.find_unused_parameters and not self._ddp.static_graph:
            private.reset_reducer(self._ddp)

    def start_over(self) -> None:
        if self._ddp.static_graph:
            self.new_reducer()
        else:
            private.reset_reducer(self._ddp)
        self._ddp.require_forward_param_sync = True

    def reductions(self) -> int | None:
        if self._learning_graph or private.comm_hooks(self._ddp):
            return None
        return sum(map(len, private.reduced_like(self._ddp)))

    def join_with_nan(self, done: int) -> None:
        ddp = self._ddp
        if self.is_syncing():
            buckets, maps = private.reduced_like(ddp)
            for tensor in [*(bucket.fill_(math.nan) for bucket in buckets[done:]), *maps]:
                ddp.process_group.allreduce(tensor).wait()
        for weight in self._weights:
            weight.grad = torch.full_like(weight, math.nan)
        ddp.require_forward_param_sync = self.is_syncing()

    def new_reducer(self) -> None:
        private.replace_reducer(self._ddp, self._weights, self._sparse)
        if self._ddp.static_graph:
            self._restarted()
            self._learning_graph = True


class Foreign(Wrapper):
    """A wrapper whose state is not known here, such as DeepSpeed's. No rank is taken to hold the whole model."""

    sharded = True


class Sharded(Wrapper):
    """FSDP2, and tensor parallelism."""

    sharded = True

    def __init__(self, model: nn.Module) -> None:
        self._modules: list[Any] = [module for module in model.modules() if fsdp.unit_of(module)]
        self.before_step(training=False)  # Weights that are still gathered in 16 bits would pass for stored ones.
        if any(weight.dtype in HALF for weight in model.parameters() if hasattr(weight, "device_mesh")):
            raise ValueError(
                "The guard needs sharded weights in fp32, and some are stored in 16 bits. Call .float() before "
                "fully_shard, and give that mp_policy=MixedPrecisionPolicy(param_dtype=...) to gather them in 16 bits."
            )

    def reduces(self, weights: Iterable[Tensor]) -> bool:
        # Unscaling a DTensor shares the verdict across its mesh.
        world = torch.distributed.get_world_size()
        return all(hasattr(weight, "device_mesh") and weight.device_mesh.size() == world for weight in weights)

    def before_step(self, *, training: bool) -> None:
        # A forward pass without a backward leaves the root gathered, in storage that a snapshot must not hold on to.
        for module in self._modules:
            module.reshard()

    def before_rerun(self, *, in_backward: bool) -> None:
        self.start_over()

    def after_replay(self) -> None:
        self.start_over()

    def start_over(self) -> None:
        for module in self._modules:
            fsdp.reset(module)


def _on_each_part(name: str) -> Callable[..., None]:
    """Return a method of `Combined` that calls the method of this name on each of its parts."""

    def method(self: Combined, **options: bool) -> None:
        for part in self._parts:
            getattr(part, name)(**options)

    return method


class Combined(Wrapper):
    """The DDP wrappers of several modules that one optimizer trains.

    It never `reduces` for certain, since a batch need not go through all of them.
    """

    def __init__(self, parts: Sequence[Replicated]) -> None:
        self._parts = parts

    def is_syncing(self) -> bool:
        return self._parts[0].is_syncing()

    after_reduction = _on_each_part("after_reduction")
    before_rerun = _on_each_part("before_rerun")
    forget_replays = _on_each_part("forget_replays")
    new_reducer = _on_each_part("new_reducer")
    start_over = _on_each_part("start_over")


def is_sharded(model: nn.Module) -> bool:
    """Return whether any weight of `model` is a DTensor."""
    return any(hasattr(weight, "device_mesh") for weight in model.parameters())
