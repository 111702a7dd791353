"""`cuda_numerics()`: installs every override on the first entry and removes them on the last exit."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from lightning_amp_guard._emulation import casting, fft, kernels, naming, norms, rnn
from lightning_amp_guard._emulation.overrides import Overrides

_lock = threading.Lock()
_entries = 0
_installed = ExitStack()


@contextmanager
def cuda_numerics() -> Iterator[None]:
    """Make CPU autocast, and CPU half-precision kernels, compute as CUDA's do.

    ```python
    with cuda_numerics(), torch.autocast("cpu", torch.float16):
        loss = model(batch)
    ```

    It does not turn autocast on. Keep the backward pass inside it too. The effect covers the whole process, all
    threads included, until the last of any nested or overlapping uses exits. On a machine with no GPU, autocast for
    "cuda" then means the CPU's. CUDA tensors, and fp32 results outside autocast, are unchanged.
    """
    global _entries, _installed
    with _lock:
        if _entries == 0:
            _installed = _install()
        _entries += 1
    try:
        yield
    finally:
        with _lock:
            _entries -= 1
            if _entries == 0:
                _installed.close()


def _install() -> ExitStack:
    """Install every override, or none if one fails. Return what takes them out."""
    from torch.compiler import config

    with ExitStack() as stack, warnings.catch_warnings():
        # The dispatcher warns the first time that anything replaces one of its kernels.
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        overrides = Overrides(stack)
        for part in (casting, kernels, norms, rnn, fft, naming):
            part.install(overrides)
        # The function's code is swapped, not the function: Dynamo recognises it by identity, and if it met a stand-in
        # first it would break the graph at every attention layer for the rest of the process.
        overrides.set(torch.backends.mha.get_fastpath_enabled, "__code__", _fast_path_enabled.__code__)
        # Compiled graphs are cached on disk with their casts, under a key that knows nothing of the cast policy.
        overrides.set(config, "cache_key_tag", f"{config.cache_key_tag}+cuda_numerics")
        return stack.pop_all()


def _fast_path_enabled() -> bool:
    """`MultiheadAttention` and `TransformerEncoder` leave their fused inference path only for CUDA's autocast."""
    # This runs with the globals of `torch.backends.mha`, so it may use no other name than `torch`.
    if not torch.jit.is_scripting():
        return torch.backends.mha._is_fastpath_enabled and not torch.is_autocast_enabled("cpu")
    return True
