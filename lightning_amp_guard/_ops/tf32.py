"""Making fp32 matmuls, convolutions and RNNs keep all their bits.

From Ampere on, a GPU rounds their inputs to TF32's 11 bits: cuDNN by default, and cuBLAS if asked. oneDNN does the
like on some CPUs. Torch's switches for this belong to the whole process, so they are turned for one op at a time.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import OpMode, Proceed, Rewrite, has_only
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.patches import SharedPatch
from lightning_amp_guard._utils.torch_private import (
    current_mode,
    get_fp32_precision,
    set_cublas_allow_tf32,
    set_fp32_precision,
)

_KERNELS = ("matmul", "conv", "rnn")
_BACKENDS = ("cuda", "mkldnn")
_SWITCHES = [("generic", "all"), *((backend, kernel) for kernel in ("all", *_KERNELS) for backend in _BACKENDS)]
"""Each comes after those that it can inherit from."""


def rounds_fp32(device: torch.device, op: str | None = None) -> bool:
    """Return whether, as torch is set now, the op of this name or any op may round fp32 inputs on `device`."""
    kernels = _KERNELS if op is None else [next((kernel for kernel in _KERNELS if kernel in op), "matmul")]
    backend = "mkldnn" if device.type in ("cpu", "xpu") else "cuda"
    lowered = any(get_fp32_precision(backend, kernel) in ("tf32", "bf16") for kernel in kernels)
    return lowered and (device.type != "cuda" or torch.cuda.get_device_properties(device).major >= 8)


def _turn_off(undo: contextlib.ExitStack) -> None:
    """Set all of torch's fp32 precision switches to "ieee", until `undo` closes."""
    legacy = "highest"
    with ignoring(RuntimeError):  # Torch refuses to say once the newer switches contradict it.
        legacy = torch.get_float32_matmul_precision()
    # Torch tells only the value that is in effect, and cannot set a default back. So a switch that inherits is
    # changed through its parent alone, and goes on inheriting afterwards.
    turned = set()
    for switch in _SWITCHES:
        if (value := get_fp32_precision(*switch)) != "ieee":
            undo.callback(set_fp32_precision, *switch, value)
            set_fp32_precision(*switch, "ieee")
            turned.add(switch)
    # Some of cuBLAS's callers raise unless its older switch agrees.
    if legacy == "high" and ("cuda", "matmul") in turned:
        undo.callback(set_cublas_allow_tf32, True)
        set_cublas_allow_tf32(False)
    elif legacy == "medium" and {("cuda", "matmul"), ("mkldnn", "matmul")} <= turned:
        undo.callback(torch.set_float32_matmul_precision, legacy)
        set_cublas_allow_tf32(False)


_tf32_off = SharedPatch(_turn_off)


def without_tf32(op: Op) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `op` keeps all the bits of its fp32 inputs. Ops such as `cdist` hide a matmul."""
    rounds = not op.info.pointwise and any(rounds_fp32(tensor.device, op.info.name) for tensor in op.tensors[:1])
    return _tf32_off.applied() if rounds else contextlib.nullcontext()


class WithoutTF32(Rewrite):
    """Runs ops with TF32 off, and their backward passes too, even if those come after the mode has been left."""

    def handle(self, op: Op, proceed: Proceed) -> Any:
        """Return the output of `op` with TF32 off, and hook its autograd node to do the same in backward.

        It applies to every op that the mode gets, and does nothing where torch's settings keep fp32 exact anyway.
        """
        tensors = op.tensors
        if op.func.is_view or not tensors or not (_tf32_off.users or rounds_fp32(tensors[0].device)):
            return proceed(op)
        pointwise = torch.Tag.pointwise in op.func.tags
        with contextlib.nullcontext() if pointwise else _tf32_off.applied():
            output = proceed(op)
        # Without grad mode, this may be the last op of a custom autograd function.
        if not (pointwise and torch.is_grad_enabled()):
            op.mode.after_autograd(_disable_tf32_in_backward, tensors_of([output]))
        return output


def _disable_tf32_in_backward(outputs: list[Tensor]) -> None:
    """Have the autograd nodes of these tensors run without TF32."""
    bases = [tensor if tensor._base is None else tensor._base for tensor in outputs]
    for node in {base.grad_fn for base in bases if base.grad_fn is not None}:
        node.register_prehook(_enter)
        node.register_hook(_leave)


def _enter(_: Any) -> None:
    """Enter a `WithoutTF32` mode, as the pre-hook of an autograd node."""
    # If the node raises, autograd drops the mode with the rest of the thread's state.
    OpMode(WithoutTF32()).__enter__()


def _leave(*_: Any) -> None:
    """Exit the mode that `_enter` entered, as the hook of the same node."""
    if has_only(mode := current_mode(), WithoutTF32):
        mode.__exit__()
