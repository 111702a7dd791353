"""The private parts of DistributedDataParallel and of its reducer. Only `sync_buffers` and `rebuild_buckets` send."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._utils.errors import ignoring

_OF_DDP = (
    "_build_params_for_reducer",
    "_check_sync_bufs_pre_fwd",
    "_comm_hooks",
    "_ddp_init_helper",
    "_join_config",
    "_remove_autograd_hooks",
    "_sync_buffers",
)
_OF_REDUCER = ("_get_local_used_map", "_get_zeros_like_grad_buckets", "_rebuild_buckets", "_reset_state")


def check_available(ddp: Any) -> None:
    """Raise now if this version of torch lacks a method that a run might first call after days."""
    needed = [*((ddp, name) for name in _OF_DDP), *((ddp.reducer, name) for name in _OF_REDUCER)]
    if missing := [f"{type(owner).__name__}.{name}" for owner, name in needed if not hasattr(owner, name)]:
        raise RuntimeError(
            f"Under DDP the guard relies on {', '.join(missing)}, which torch {torch.__version__} does not have. "
            "Upgrade lightning_amp_guard, or install a version that docs/support.md lists."
        )


def weights_to_reduce(ddp: Any) -> tuple[list[Tensor], list[bool]]:
    """Return the weights that a new reducer would get, and whether each has a sparse gradient."""
    return ddp._build_params_for_reducer()


def has_join(ddp: Any) -> bool:
    """Return whether the wrapper has been put under `join()`. DDP does not note when that ends."""
    return ddp._join_config.enable


def comm_hooks(ddp: Any) -> list[tuple[Any, Any]]:
    """Return each communication hook with its state."""
    return ddp._comm_hooks


def sync_buffers(ddp: Any) -> None:
    """Broadcast the buffers now, if the next forward pass would. A collective."""
    if ddp._check_sync_bufs_pre_fwd():
        ddp._sync_buffers()
        ddp.require_forward_param_sync = False


def rebuild_buckets(ddp: Any) -> None:
    """Sort the buckets by the order of the first backward pass, if the next forward pass would. A collective."""
    ddp.reducer._rebuild_buckets()


def reset_reducer(ddp: Any) -> None:
    """Have the reducer forget a backward pass that it has begun."""
    ddp.reducer._reset_state()


def reduced_like(ddp: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return zeros like all that a backward pass reduces: the buckets, and any map of the weights that were used."""
    buckets = [bucket.buffer() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
    has_map = ddp.find_unused_parameters and not ddp.static_graph
    return buckets, [torch.zeros_like(ddp.reducer._get_local_used_map())] if has_map else []


def replace_reducer(ddp: Any, weights: list[Tensor], sparse: list[bool]) -> None:
    """Give the wrapper a new reducer for these `weights_to_reduce`, which learns any static graph anew.

    Unlike wrapping the model again, this needs no collective and keeps the user's communication hook.
    """
    ddp._remove_autograd_hooks()
    frozen = [weight for weight in weights if not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad = True
    names = {}
    with ignoring(AssertionError, ValueError):  # Weights have been unfrozen since. Only messages use the names.
        names = ddp._build_debug_param_to_name_mapping(weights)
    ddp._ddp_init_helper(weights, sparse, names, ddp.static_graph)
    for weight in frozen:
        weight.requires_grad = False
    for hook, state in comm_hooks(ddp):
        torch.distributed._register_comm_hook(ddp.reducer, state, hook)
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
        ddp._static_graph_delay_allreduce_enqueued = False
