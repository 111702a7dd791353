"""Rehearse a CUDA mixed-precision run on a CPU."""

from lightning_amp_guard._emulation.context import cuda_numerics

__all__ = ["cuda_numerics"]
