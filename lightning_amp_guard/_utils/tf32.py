"""Making fp32 matmuls, convolutions and RNNs keep all their bits.

From Ampere on, a GPU rounds their inputs to TF32's 11 bits: cuDNN by default, and cuBLAS if asked. oneDNN does the
like on some CPUs. Torch's switches for this belong to the whole process, so they are turned for one op at a time.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.modes import Mode
from lightning_amp_guard._utils.ops import tensors_of

_KERNELS = ("matmul", "conv", "rnn")
_BACKENDS = ("cuda", "mkldnn")
_SWITCHES = [("generic", "all"), *((backend, kernel) for kernel in ("all", *_KERNELS) for backend in _BACKENDS)]
"""Each comes after those that it can inherit from."""
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def rounds_fp32(device: torch.device, op: str | None = None) -> bool:
    """Whether, as torch is set now, the op of this name or any op may compute fp32 with fewer bits on `device`."""
    kernels = _KERNELS if op is None else [next((kernel for kernel in _KERNELS if kernel in op), "matmul")]
    backend = "mkldnn" if device.type in ("cpu", "xpu") else "cuda"
    lowered = any(_get(backend, kernel) in ("tf32", "bf16") for kernel in kernels)
    return lowered and (device.type != "cuda" or torch.cuda.get_device_properties(device).major >= 8)


class _Switches:
    """Counts its users, so that the last thread to leave puts the settings back."""

    def __init__(self) -> None:
        self.users = 0
        self._lock = threading.Lock()
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        try:
            with self._lock:
                self.users += 1
                if self.users == 1:
                    self._turn_off()
            yield
        finally:
            with self._lock:
                self.users -= 1
                if not self.users:
                    self._undo.close()

    def _turn_off(self) -> None:
        legacy = "highest"
        with ignoring(RuntimeError):  # Torch refuses to say once the newer switches contradict it.
            legacy = torch.get_float32_matmul_precision()
        # Torch tells only the value that is in effect, and cannot set a default back. So a switch that inherits is
        # changed through its parent alone, and goes on inheriting afterwards.
        turned = set()
        for switch in _SWITCHES:
            if (value := _get(*switch)) != "ieee":
                self._undo.callback(_set, *switch, value)
                _set(*switch, "ieee")
                turned.add(switch)
        # Some of cuBLAS's callers raise unless its older switch agrees.
        if legacy == "high" and ("cuda", "matmul") in turned:
            self._undo.callback(torch._C._set_cublas_allow_tf32, True)
            torch._C._set_cublas_allow_tf32(False)
        elif legacy == "medium" and {("cuda", "matmul"), ("mkldnn", "matmul")} <= turned:
            self._undo.callback(torch.set_float32_matmul_precision, legacy)
            torch._C._set_cublas_allow_tf32(False)


_switches = _Switches()


class WithoutTF32(Mode):
    """Runs ops with TF32 off, and their backward passes too, even if those come after the mode has ended."""

    def __init__(self) -> None:
        super().__init__()
        self._last: list[Tensor] = []

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.follow_last()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.follow_last()
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_of(args, kwargs)
        if getattr(op, "is_view", True) or not tensors or not (_switches.users or rounds_fp32(tensors[0].device)):
            return op(*args, **kwargs)
        pointwise = torch.Tag.pointwise in op.tags
        with contextlib.nullcontext() if pointwise else _switches.exact():
            output = op(*args, **kwargs)
        # Without grad mode, this may be the last op of a custom autograd function.
        self._last = [] if pointwise and torch.is_grad_enabled() else tensors_of([output], {})
        return output

    def follow_last(self) -> None:
        """Call ahead of each op: only by then has autograd given the last one its node."""
        outputs, self._last = self._last, []
        for node in {(tensor if tensor._base is None else tensor._base).grad_fn for tensor in outputs} - {None}:
            node.register_prehook(_enter)  # type: ignore[union-attr]
            node.register_hook(_leave)  # type: ignore[union-attr]


def _enter(_: Any) -> None:
    # If the node raises, autograd drops the mode with the rest of the thread's state.
    _push_mode(WithoutTF32())


def _leave(*_: Any) -> None:
    if type(mode := _get_current_dispatch_mode()) is WithoutTF32:
        _pop_mode()
        mode.follow_last()
