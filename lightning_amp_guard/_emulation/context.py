"""`cuda_numerics()`: installs every override on the first entry and removes them on the last exit.

It also honours code that names "cuda": its autocast blocks, `custom_fwd`, and `torch.is_autocast_enabled()`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.amp import autocast_mode

from lightning_amp_guard._emulation import casting, fft, kernels
from lightning_amp_guard._emulation.overrides import Overrides
from lightning_amp_guard._utils.patches import SharedPatch


@contextmanager
def cuda_numerics() -> Iterator[None]:
    """Give CPU autocast the casts of CUDA's, and make the CPU's half-precision kernels round about as CUDA's do.

    It does not turn autocast on. Keep the backward pass inside it too. The effect covers the whole process, all
    threads included, until the last of any nested or overlapping uses exits. On a machine with no GPU, autocast for
    "cuda" then means the CPU's. CUDA tensors, and fp32 results outside autocast, are unchanged.
    """
    with _emulation.applied():
        yield


def _install(stack: ExitStack) -> None:
    """Install every override, until `stack` closes."""
    from torch.compiler import config

    with warnings.catch_warnings():
        # The dispatcher warns the first time that anything replaces one of its kernels.
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        overrides = Overrides(stack)
        casting.install(overrides)
        kernels.install(overrides)
        fft.install(overrides)
        _make_cuda_mean_cpu(overrides)
        # The function's code is swapped, not the function: Dynamo recognises it by identity, and if it met a stand-in
        # first it would break the graph at every attention layer for the rest of the process.
        overrides.set(torch.backends.mha.get_fastpath_enabled, "__code__", _fast_path_enabled.__code__)
        # Compiled graphs are cached on disk with their casts, under a key that knows nothing of the cast policy.
        overrides.set(config, "cache_key_tag", f"{config.cache_key_tag}+cuda_numerics")


_emulation = SharedPatch(_install)


def _fast_path_enabled() -> bool:
    """`MultiheadAttention` and `TransformerEncoder` leave their fused inference path only for CUDA's autocast."""
    # This runs with the globals of `torch.backends.mha`, so it may use no other name than `torch`.
    if not torch.jit.is_scripting():
        return torch.backends.mha._is_fastpath_enabled and not torch.is_autocast_enabled("cpu")
    return True


def _make_cuda_mean_cpu(overrides: Overrides) -> None:
    """Make CUDA's autocast the CPU's, and keep CUDA's flags equal to the CPU's. A machine with a GPU is left alone."""
    if torch.cuda.is_available():
        return
    cls: Any = torch.autocast
    init, enter, leave, cast = cls.__init__, cls.__enter__, cls.__exit__, autocast_mode._cast

    @functools.wraps(init)
    def __init__(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
            enabled = enabled and dtype != torch.float32
        init(self, device_type, dtype, enabled, cache_enabled)

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        if self.device not in ("cpu", "cuda"):
            return enter(self)
        # One that was made earlier, as a decorator is, has been switched off by torch for want of a GPU.
        inner = self if self.device == "cpu" else torch.autocast("cpu", enabled=False)
        before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        vars(self).setdefault("_emulated", []).append((inner, *before))
        enter(inner)
        torch.set_autocast_enabled("cuda", torch.is_autocast_enabled("cpu"))
        if inner._enabled or inner.fast_dtype == torch.float32:
            torch.set_autocast_dtype("cuda", inner.fast_dtype)
        return self

    @functools.wraps(leave)
    def __exit__(self: Any, *error: Any) -> Any:
        if not vars(self).get("_emulated"):
            return leave(self, *error)
        inner, enabled, dtype = self._emulated.pop()
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)
        return leave(inner, *error)

    def _cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "cpu" if device_type == "cuda" else device_type, dtype)

    overrides.set(cls, "__init__", __init__)
    overrides.set(cls, "__enter__", __enter__)
    overrides.set(cls, "__exit__", __exit__)
    overrides.set(autocast_mode, "_cast", _cast)
