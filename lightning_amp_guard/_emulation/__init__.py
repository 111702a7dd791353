"""Rehearsing a CUDA mixed-precision run on a CPU, by replacing ATen kernels for as long as `cuda_numerics()` lasts.

It knows nothing of the guard, and may import only `_utils`.
"""

from lightning_amp_guard._emulation.context import cuda_numerics

__all__ = ["cuda_numerics"]
