"""Counting the collectives that a step makes, and answering them without the other ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_amp_guard._ops.mode import Proceed, Rewrite
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.patches import in_this_thread
from lightning_amp_guard._utils.torch_private import (
    collectives_of,
    finished_work,
    process_groups,
    schema_of,
    tells_its_kind,
)

_SUM = 0
_ALL_REDUCE = ("allreduce_", "allreduce_coalesced_", "reduce_")
_GATHER = ("allgather_", "allgather_coalesced_", "_allgather_base_", "allgather_into_tensor_coalesced_", "gather_")
_ALL_TO_ALL = ("alltoall_", "alltoall_base_")
_NOTHING_TO_WRITE = ("barrier", "monitored_barrier_", "broadcast_", "send")


def collectives_made() -> int:
    """How many collectives this process has started, in all its groups. The backends count them anyway."""
    total = 0
    for group in process_groups():
        with ignoring(RuntimeError):  # MPI and third-party backends keep no count.
            total += collectives_of(group)
    return total


def is_lost_connection(error: BaseException) -> bool:
    """Whether a collective itself failed, after which no other can be trusted to end."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())


class LocalCollectives(Rewrite):
    """Answers collectives as if every rank held this one's values.

    `is_local` is asked once for each collective, in order, and lets it through to the other ranks by saying no.
    Give it an `OpMode` of its own, so that the observers of a replay see the ops that write its answers.
    """

    def __init__(self, is_local: Callable[[], bool] = lambda: True) -> None:
        self.answered = 0
        self.sent_values = 0
        """How many collectives of floating point tensors were let through."""
        self._is_local = is_local

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        def broadcast_objects(*args: Any, **kwargs: Any) -> None:
            # A receiver would unpickle memory that nobody wrote. It is two collectives: the sizes, then the bytes.
            if self._is_local():
                self._is_local()
                self.answered += 2
            else:
                broadcast(*args, **kwargs)

        broadcast = stack.enter_context(in_this_thread(dist, "broadcast_object_list", broadcast_objects))

    def handle(self, op: Op, proceed: Proceed) -> Any:
        func, args, key = op.func, op.args, torch.DispatchKey.CompositeExplicitAutograd
        if func.namespace == "_c10d_functional" and func.has_kernel_for_dispatch_key(key):
            return op.mode.decompose(op, key)  # These are written in terms of the c10d ops.
        if func.namespace != "c10d" or op.info.name == "check_for_nan":
            return proceed(op)
        if not self._is_local():
            self.sent_values += any(tensor.is_floating_point() for tensor in _flat(args[0]))
            return proceed(op)
        self.answered += 1
        with torch.no_grad():
            _answer(op.info.name, args, op.named)
        work = finished_work(_flat(args[0]))
        return (None, work, (args[0], work))[len(schema_of(func).returns)]


def _answer(name: str, args: Any, named: dict[str, Any]) -> None:
    """Write the result into the first argument, where every c10d op has its output."""
    group = dist.ProcessGroup.unbox(named["process_group"])
    rank, size = group.rank(), group.size()
    outputs = _flat(args[0])
    if name in _NOTHING_TO_WRITE:
        return
    if name in _GATHER + _ALL_TO_ALL:
        inputs = _flat(args[1])
        for index, output in enumerate(outputs):
            _fill(output, inputs[index % len(inputs)])
    elif name in ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"):
        for output, tensor in zip(outputs, _flat(args[1]), strict=True):
            _fill(output, tensor.reshape(size, -1)[rank])
    elif name in ("reduce_scatter_", "scatter_") and args[1]:
        for output, tensors in zip(outputs, args[1], strict=True):
            _fill(output, tensors[rank])
    elif name == "scatter_":  # On gloo, the backward pass of a gather receives the others' gradients this way.
        for output in outputs:
            output.zero_()
    elif name not in _ALL_REDUCE:
        raise ReplayError(f"it needs values that only another rank has ({name.strip('_')})")
    # Older versions of torch do not tell the kind. There a sum is answered as if the other ranks had added nothing.
    if (reduce_op := named.get("reduce_op")) is not None and tells_its_kind(reduce_op) and reduce_op.op() == _SUM:
        for output in outputs:
            if output.dtype != torch.bool:
                output.mul_(size)


def _fill(output: Tensor, values: Tensor) -> None:
    """Repeat `values` until `output` is full."""
    if not values.numel():
        output.zero_()
        return
    repeats = -(-output.numel() // values.numel())
    output.copy_(values.reshape(-1).repeat(repeats)[: output.numel()].view(output.shape))


def _flat(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else [tensor for inner in tensors for tensor in _flat(inner)]
