"""Computing in fp32 even where the code asks for 16 bits by name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import OpMode, Proceed, Rewrite, handlers_of
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.tf32 import WithoutTF32
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.torch_private import current_node, mode_stack, no_dispatch
from lightning_amp_guard._utils.tree import map_tensors


class Upcast(WithoutTF32):
    """Runs every op in fp32 with TF32 off, so that casts to 16 bits give fp32, those of autocast too.

    Only an op that refuses fp32 runs in 16 bits: in those of an input, or else in `half`. Another library's op gets
    its arguments as they come, unless it refuses them.
    """

    takes_subclasses = False
    needs_decomposition = True

    def __init__(self, half: torch.dtype = torch.float16) -> None:
        self._half = half
        self.on_upcast: Callable[[Tensor, Tensor], None] | None = None
        """Is given each 16-bit input of an op and its copy in fp32, since no observer sees that cast."""

    def handle(self, op: Op, proceed: Proceed) -> Any:
        if op.info.aliases:
            return proceed(op)
        # Autograd's own casts have to give each gradient the dtype of its tensor.
        in_backward = current_node() is not None and not torch.is_grad_enabled()
        if in_backward and (op.half_dtype_asked or all(tensor.dtype != torch.float32 for tensor in op.tensors)):
            return proceed(op)
        if op.info.misreads_fp32:
            return _run_in_half(op, proceed, self._half)
        if op.info.opaque and any(tensor.dtype in HALF for tensor in op.tensors):
            try:
                return super().handle(op, proceed)
            except RuntimeError as error:
                raise_if_interrupt(error)
                if not _is_refusal(error):
                    raise
        with no_dispatch():
            in_fp32 = op.in_fp32()
            if self.on_upcast is not None:
                for tensor, copy in zip(op.tensors, in_fp32.tensors, strict=True):
                    if copy is not tensor:
                        self.on_upcast(tensor, copy)
        try:
            return super().handle(in_fp32, proceed)
        except RuntimeError as error:
            raise_if_interrupt(error)
            if not _is_refusal(error):
                raise
            return _run_in_half(op, proceed, self._half, error)


class CastIfRefused(Rewrite):
    """Runs an op in `dtype` if it refuses its mix of 16-bit and fp32 inputs. Every other op runs as it is."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._dtype = dtype

    def handle(self, op: Op, proceed: Proceed) -> Any:
        try:
            return proceed(op)
        except RuntimeError as error:
            raise_if_interrupt(error)
            if op.func.namespace != "aten" or not _is_refusal(error):
                raise
        if self._dtype == torch.float32:
            return proceed(op.in_fp32())
        return proceed(_in_half(op, self._dtype))


def with_casts(dtype: torch.dtype, backward: Callable[..., Any], loss: Tensor, **options: Any) -> Any:
    """Return `backward(loss)`. Autocast does not reach into it, so an op there that refuses its inputs gets `dtype`."""
    with OpMode(CastIfRefused(dtype)):
        return backward(loss, **options)


def upcasting(*, active: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Return a context that switches this thread's `Upcast` on or off. If there is none to switch on, it enters one."""
    for mode in mode_stack():
        for handler in handlers_of(mode):
            if isinstance(handler, Upcast):
                return handler.pause(not active)
    return OpMode(Upcast()) if active else contextlib.nullcontext()


def _is_refusal(error: RuntimeError) -> bool:
    """Return whether other dtypes might cure the error, as they cannot a lack of memory or a failed device."""
    return not (is_out_of_memory(error) or isinstance(error, torch.AcceleratorError))


def _run_in_half(op: Op, proceed: Proceed, half: torch.dtype, refusal: RuntimeError | None = None) -> Any:
    """Run a kernel that takes only 16 bits, and return its output upcast. If it fails, raise its `refusal` of fp32."""
    half = next((tensor.dtype for tensor in op.tensors if tensor.dtype in HALF), half)
    try:
        with no_dispatch():
            op = _in_half(op, half)
        output = proceed(op)
    except RuntimeError as error:
        raise_if_interrupt(error)
        raise refusal or error from None
    written = set(map(id, op.written))

    def upcast(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in HALF and id(tensor) not in written and is_dense(tensor) else tensor

    with no_dispatch():
        return map_tensors(upcast, output)


def _in_half(op: Op, half: torch.dtype) -> Op:
    """Return the op with the fp32 tensors that it only reads cast to `half`."""
    # Attention kernels keep `logsumexp` in fp32 for their backward pass, whatever the other dtypes.
    kept = set(map(id, [*op.written, op.named.get("logsumexp")]))

    def cast(tensor: Tensor) -> Tensor:
        is_cast = tensor.dtype == torch.float32 and id(tensor) not in kept and is_dense(tensor)
        return tensor.to(half) if is_cast else tensor

    return op.map_arguments(cast)
