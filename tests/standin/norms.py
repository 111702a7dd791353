"""cuDNN's batch norm, which torch prefers to its own for images, and which hands a workspace to its backward pass."""

import torch

from tests.standin.card import Key, card, each_tensor, inside_kernel
from tests.standin.kernels import batch_norm_bytes
from tests.standin.memory import adopt, host_view
from tests.standin.numerics import compute

aten = torch.ops.aten


def _choose_kernel(values, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    arguments = (values, weight, bias, mean, variance, training, momentum, eps)
    affine = weight is not None and bias is not None and weight.dtype == torch.float32
    if cudnn_enabled and affine and values.ndim >= 3 and values.dtype in (torch.float16, torch.float32):
        return aten.cudnn_batch_norm(*arguments)[0]
    return aten.batch_norm.default._op_dk(Key.CompositeImplicitAutograd, *arguments, cudnn_enabled)


def _forward(values, weight, bias, mean, variance, *options):
    with inside_kernel():
        card.check_room(batch_norm_bytes(values))
        card.launches += 1
        arguments = each_tensor(host_view, (values, weight, bias, mean, variance, *options))
        results = compute(aten.native_batch_norm.default, arguments, {})
        return each_tensor(adopt, (*results, torch.empty(0, dtype=torch.uint8)))


def _backward(values, gradient, weight, mean, variance, batch_mean, batch_spread, eps, workspace):
    with inside_kernel():
        card.launches += 1
        tensors = each_tensor(host_view, (gradient, values, weight, mean, variance, batch_mean, batch_spread))
        results = compute(aten.native_batch_norm_backward.default, (*tensors, True, eps, [True] * 3), {})
        return each_tensor(adopt, results)


KERNELS = {aten.cudnn_batch_norm.default: _forward, aten.cudnn_batch_norm_backward.default: _backward}
COMPOSITES = {aten.batch_norm.default: _choose_kernel}
