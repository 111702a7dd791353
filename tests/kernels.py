"""Imitations of what fine-tuning runs on: kernels that work through pointers, packed weights and tensor subclasses."""

import ctypes

import numpy as np
import torch
from torch import nn

WIDTH = 8
_NUMPY = {torch.float16: np.float16, torch.float32: np.float32}


def load(tensor, dtype=None):
    """The values behind a pointer, taken for `dtype`. With none the kernel is compiled for the tensor's own."""
    dtype = dtype or tensor.dtype
    raw = np.frombuffer(ctypes.string_at(tensor.data_ptr(), tensor.numel() * dtype.itemsize), np.uint8)
    values = (
        (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if dtype == torch.bfloat16
        else raw.view(_NUMPY[dtype])
    )
    return values.astype(np.float32).reshape(tensor.shape)


def store(tensor, values, dtype=None):
    dtype, values = dtype or tensor.dtype, np.ascontiguousarray(values, np.float32)
    with np.errstate(all="ignore"):
        raw = (
            (values.view(np.uint32) >> 16).astype(np.uint16)
            if dtype == torch.bfloat16
            else values.astype(_NUMPY[dtype])
        )
    ctypes.memmove(tensor.data_ptr(), raw.ctypes.data, raw.nbytes)


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, factor, dtype, in_place):
        ctx.factor = factor
        output = values if in_place else torch.empty_like(values)
        store(output, np.nan_to_num(load(values, dtype), 0, posinf=np.inf, neginf=-np.inf) * factor, dtype)
        return output.view_as(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None, None


class Fused(nn.Module):
    """A kernel that multiplies. One with a `dtype` takes every pointer for that, and checks nothing."""

    def __init__(self, factor=-0.5, dtype=None, *, casts=False, in_place=False):
        super().__init__()
        self.options, self.casts = (factor, dtype, in_place), casts

    def forward(self, hidden):
        return Times.apply(hidden.half() if self.casts else hidden, *self.options)


class OtherFused(Fused):
    pass


class Dequantized(nn.Module):
    """A kernel unpacks the weight into a tensor that is always in fp16."""

    def __init__(self, step=0.05):
        super().__init__()
        self.step = step
        self.register_buffer("codes", torch.randint(-7, 8, (WIDTH, WIDTH), dtype=torch.int8))

    def forward(self, hidden):
        weight = torch.full((WIDTH, WIDTH), 0.0, dtype=torch.float16)
        store(weight, self.codes.numpy() * self.step, torch.float16)
        return hidden @ weight


@torch.library.custom_op("imitated::amplify", mutates_args=())
def amplify(values: torch.Tensor, factor: float) -> torch.Tensor:
    if values.dtype == torch.float32:
        raise RuntimeError("16 bits only")
    return (values.float() * factor).to(values.dtype)


def _keep_factor(ctx, inputs, output):
    ctx.factor = inputs[1]


amplify.register_autograd(lambda ctx, gradient: (gradient * ctx.factor, None), setup_context=_keep_factor)


class Amplify(nn.Module):
    """An op of another library, which refuses fp32."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, hidden):
        return amplify(hidden, self.factor)


class PackedParameter(nn.Parameter):
    pass


class Packed(nn.Module):
    """Random bytes under a float dtype, many of which look like NaN, held in one of three ways."""

    def __init__(self, held, dtype=torch.float16, rows=WIDTH):
        super().__init__()
        codes = torch.randint(256, (rows, WIDTH), dtype=torch.uint8)
        codes[0] = 255
        if held == "buffer":
            self.register_buffer("weight", codes.view(dtype))
        else:
            self.weight = (PackedParameter if held == "subclass" else nn.Parameter)(codes.view(dtype), False)

    def forward(self, hidden):
        return hidden @ (self.weight.view(torch.uint8)[:WIDTH, :WIDTH] / 256 - 0.5)


class Sealed(torch.Tensor):
    """A wrapper that can be copied and unwrapped, and refuses every other op."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float16)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(func(args[0].inner))
        raise NotImplementedError(func)


class Wrapped(nn.Module):
    def __init__(self, held="parameter"):
        super().__init__()
        weight = Sealed(torch.randint(-7, 8, (WIDTH, WIDTH), dtype=torch.int8))
        if held == "buffer":
            self.register_buffer("weight", weight)
        else:
            self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, hidden):
        return hidden @ (self.weight.inner / 20)


def stack(*middle, gain=1.0):
    """Return a linear layer whose weight is multiplied by `gain`, then `middle`, then a norm and a head."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2))
    model[0].weight.data *= gain
    return model
