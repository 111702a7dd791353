"""Half-precision FFTs, which cuFFT has for fp16 and for lengths that are powers of two."""

from typing import Any

import torch
from torch._ops import OpOverload

from lightning_amp_guard._emulation.overrides import Kernel, Overrides

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: half for half, wide in _WIDER.items()}


def install(overrides: Overrides) -> None:
    """Have the FFTs take and refuse the 16-bit inputs that cuFFT does."""
    # The `torch.fft` functions refuse fp16 on a CPU before they reach a kernel, so they are replaced themselves:
    # above autograd, and again below it for inference mode.
    for family in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
        for rank in ("", "2", "n"):
            for key in ("AutogradCPU", "CPU"):
                overrides.replace(f"fft_{family}{rank}", key, _like_cufft)
    # `torch.stft` and `torch.istft` call the kernels directly.
    for name in ("_fft_r2c", "_fft_c2r", "_fft_c2c"):
        overrides.replace(name, "CPU", _like_cufft)


def _like_cufft(op: OpOverload, original: Kernel, keys: Any, signal: torch.Tensor, *args: Any) -> torch.Tensor:
    """Return a half FFT computed in fp32, or raise as cuFFT does if a length is no power of two."""
    if signal.dtype not in _WIDER:
        # Inside a dispatch mode torch ignores lazy conjugation, on which `hfft` and its kin rely.
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.Conjugate, False):
            return original(keys, signal, *args)
    result = op(signal.to(_WIDER[signal.dtype]), *args)
    sizes = [int(length) for length in _lengths(op, signal, args, result)]
    if any(size & (size - 1) for size in sizes):
        # CUDA's wording, which is what people search for and what callers match on.
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, "
            f"but got a signal size of {sizes}"
        )
    return result.to(_NARROWER[result.dtype])


def _lengths(op: OpOverload, signal: torch.Tensor, args: tuple[Any, ...], result: torch.Tensor) -> list[int]:
    """Return the length of the transform along each of its dimensions."""
    parameters = op._schema.arguments[1:]
    given = {p.name: p.default_value for p in parameters} | {p.name: a for p, a in zip(parameters, args, strict=False)}
    sizes = _as_list(given.get("n", given.get("s")))
    dims = _as_list(given["dim"]) or range(-(len(sizes) or signal.ndim), 0)
    lengths = [result.shape[dim] for dim in dims]
    if result.is_complex() and not signal.is_complex():
        # The spectrum of a real signal may be one-sided, and so shorter than the transform.
        lengths[-1] = sizes[-1] if sizes and sizes[-1] != -1 else signal.shape[dims[-1]]
    return lengths


def _as_list(value: Any) -> list[int]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
