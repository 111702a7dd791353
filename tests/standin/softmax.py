"""Softmax from fp16 to fp32, which CUDA does in one kernel where the CPU casts first."""

import functools

import torch

from tests.standin.card import Key
from tests.standin.kernels import launch

aten = torch.ops.aten


def _choose_kernel(op, kernel, values, dim, dtype=None):
    if (values.dtype, dtype) == (torch.float16, torch.float32):
        return kernel(values, dim, True)
    return op._op_dk(Key.CompositeImplicitAutograd, values, dim, dtype)


def _forward(kernel, values, dim, half_to_float):
    if half_to_float and values.dtype != torch.float16:
        raise RuntimeError("conversion is supported for Half type only")
    return launch(kernel, values.float() if half_to_float else values, dim, False)


def _backward(kernel, gradient, output, dim, input_dtype):
    return launch(kernel, gradient, output, dim, gradient.dtype).to(input_dtype)


_FORWARD = {aten.softmax.int: aten._softmax.default, aten.log_softmax.int: aten._log_softmax.default}
_BACKWARD = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
KERNELS = {kernel: functools.partial(_forward, kernel) for kernel in _FORWARD.values()}
KERNELS |= {kernel: functools.partial(_backward, kernel) for kernel in _BACKWARD}
COMPOSITES = {op: functools.partial(_choose_kernel, op, kernel) for op, kernel in _FORWARD.items()}
