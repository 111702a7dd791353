"""The private names of torch that the package relies on. Only `_emulation` uses others.

`tests/test_torch_private.py` looks up each of them, and says which one a new version of torch has dropped. A name that
every op needs is bound on import. The rest are looked up when they are used, so that only their feature breaks.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch
import torch.utils._python_dispatch

TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
OpOverload = torch._ops.OpOverload

push_mode = torch.utils._python_dispatch._push_mode
pop_mode = torch.utils._python_dispatch._pop_mode
current_mode = torch.utils._python_dispatch._get_current_dispatch_mode
mode_stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack
"""Returns this thread's dispatch modes. The last is the first to see each op."""
mode_count = torch._C._len_torch_dispatch_stack
no_dispatch = torch._C._DisableTorchDispatch
"""A context for our own ops, which no mode then sees or counts. Tensor subclasses do not work in it."""

has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
"""Takes an op's name and a dispatch key. The op's own method of this kind also counts Python decompositions."""

current_node = torch._C._current_autograd_node
"""Returns the autograd node that is running, or None outside a backward pass."""
next_node_number = torch.autograd._get_sequence_nr
RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
"""The code of the innermost Python frame around a backward pass."""
COMPILE_WRAPPER = "compile_wrapper"

get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter


def set_mode_stack(modes: list[Any]) -> None:
    """Replace this thread's dispatch modes, without entering or leaving any."""
    for _ in range(mode_count()):
        pop_mode()
    for mode in modes:
        push_mode(mode)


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


def enters_compiled_code(frame: FrameType) -> bool:
    """Return whether `frame` is that of the wrapper which `torch.compile` puts around a function."""
    return frame.f_code.co_name == COMPILE_WRAPPER and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
