"""Rehearse a CUDA mixed-precision run on a CPU."""

from .context import cuda_numerics

__all__ = ["cuda_numerics"]
