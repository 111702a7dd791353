"""The private functions and classes of torch that the package relies on. Only `_emulation` uses others.

`tests/test_torch_private.py` looks up each of them, and says which one a new version of torch has dropped. A name that
every step needs is bound on import. The rest are looked up when they are used, so that only their feature breaks.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.utils._python_dispatch

try:
    TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
    OpOverload = torch._ops.OpOverload
    DataLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter

    push_mode = torch.utils._python_dispatch._push_mode
    pop_mode = torch.utils._python_dispatch._pop_mode
    current_mode = torch.utils._python_dispatch._get_current_dispatch_mode
    mode_stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack
    """Returns this thread's dispatch modes. The last is the first to see each op."""
    mode_count = torch._C._len_torch_dispatch_stack
    no_dispatch = torch._C._DisableTorchDispatch
    """A context for our own ops, which no mode then sees or counts. Tensor subclasses do not work in it."""
    no_autocast = torch._C._DisableAutocast

    check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
    foreach_norm = torch._foreach_norm
    has_storage = torch._C._has_storage
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    """Takes an op's name and a dispatch key. The op's own method of this kind also counts Python decompositions."""

    current_node = torch._C._current_autograd_node
    """Returns the autograd node that is running, or None outside a backward pass."""
    next_node_number = torch.autograd._get_sequence_nr
    RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
    """The code of the innermost Python frame around a backward pass."""

    get_fp32_precision = torch._C._get_fp32_precision_getter
    set_fp32_precision = torch._C._set_fp32_precision_setter
except AttributeError as error:
    raise ImportError(
        f"lightning_amp_guard relies on a private name that torch {torch.__version__} does not have: {error}. "
        "Upgrade lightning_amp_guard, or install a version of torch that docs/support.md lists."
    ) from error

COMPILE_WRAPPER = "compile_wrapper"


def set_mode_stack(modes: list[Any]) -> None:
    """Replace this thread's dispatch modes, without entering or leaving any."""
    for _ in range(mode_count()):
        pop_mode()
    for mode in modes:
        push_mode(mode)


def no_modes() -> AbstractContextManager[Any]:
    """Return a context with no dispatch mode. It is slower than `no_dispatch`, but tensor subclasses work in it."""
    return torch.utils._python_dispatch._disable_current_modes()


def set_cublas_allow_tf32(allow: bool) -> None:
    torch._C._set_cublas_allow_tf32(allow)


def schema_of(func: Any) -> Any:
    return func._schema


def run_kernel(func: Any, key: torch.DispatchKey, args: Any, kwargs: Any) -> Any:
    """Call the kernel that an op has for one dispatch key, and return its output."""
    return func._op_dk(key, *args, **kwargs)


def number_of(node: Any) -> int:
    """Return what `next_node_number` gave just before autograd made `node`."""
    return node._sequence_nr()


def in_autograd_grad() -> bool:
    """Return whether the backward pass that is running is for chosen inputs, as that of `torch.autograd.grad` is."""
    return not torch.autograd._is_checkpoint_valid()


def in_func_transform() -> bool:
    """Return whether `torch.func` is at work, under which nothing may be written to a tensor that outlives it."""
    return torch._C._are_functorch_transforms_active()


def eager_stance() -> tuple[object, str, object]:
    """Return the owner, the name and the value of what `torch.compiler.set_stance("force_eager")` sets."""
    from torch._dynamo import eval_frame

    return eval_frame, "_stance", eval_frame.DynamoStance("force_eager")


def enters_compiled_code(frame: FrameType) -> bool:
    """Return whether `frame` is that of the wrapper which `torch.compile` puts around a function."""
    return frame.f_code.co_name == COMPILE_WRAPPER and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


def collectives_of(group: Any) -> int:
    """Return how many collectives this process has started in a group. Not a collective."""
    return group._get_sequence_number_for_group()


def finished_work(result: list[torch.Tensor]) -> Any:
    """Return the handle that a c10d op gives for a collective, already finished with `result`."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def tells_its_kind(reduce_op: Any) -> bool:
    """Return whether the boxed `ReduceOp` of a c10d op has the method `op`."""
    return reduce_op._has_method("op")


def register_comm_hook(reducer: Any, state: Any, hook: Any) -> None:
    """Give DDP's reducer a communication hook, without DDP's own bookkeeping."""
    torch.distributed._register_comm_hook(reducer, state, hook)
