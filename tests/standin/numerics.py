"""Where a CUDA kernel rounds differently from the CPU's. This shares no code with the emulation, which it checks."""

import torch

from tests.standin.card import HALVES, card, each_tensor, tensors_in

_GEMMS = {"mm", "bmm", "addmm", "addbmm", "baddbmm"}
_CONVOLUTIONS = {"convolution", "convolution_backward"}
PRODUCTS = _GEMMS | _CONVOLUTIONS | {"dot", "mv", "addmv"}
_ACCUMULATING = PRODUCTS | {"_log_softmax", "_log_softmax_backward_data", "avg_pool3d", "embedding_dense_backward"}
_BIAS_POSITION = {"addmm": 0, "addbmm": 0, "baddbmm": 0, "convolution": 2}


def compute(op, args, kwargs):
    """Run `op` on CPU tensors."""
    name = op.overloadpacket.__name__
    dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
    if op._schema.is_mutable:
        return op(*args, **kwargs)
    if name in ("native_batch_norm", "native_batch_norm_backward") and args[0].dtype in HALVES and len(dtypes) > 1:
        values, *statistics = op(*each_tensor(torch.Tensor.float, args), **kwargs)
        return each_tensor(lambda tensor: tensor.to(args[0].dtype), values), *statistics
    if name in _ACCUMULATING and len(dtypes) == 1 and dtypes <= set(HALVES):
        return _rounded_once(op, dtypes.pop(), args, kwargs)
    if dtypes == {torch.float32} and _takes_tf32(name):
        args = [arg if at == _BIAS_POSITION.get(name) else each_tensor(_as_tf32, arg) for at, arg in enumerate(args)]
    return op(*args, **kwargs)


def _rounded_once(op, half, args, kwargs):
    args = each_tensor(lambda tensor: tensor.float() if tensor.dtype == half else tensor, args)
    results = op(*(torch.float32 if arg is half else arg for arg in args), **kwargs)
    return each_tensor(lambda tensor: tensor.to(half), results)


def _takes_tf32(name):
    if not card.ampere or name not in _GEMMS | _CONVOLUTIONS:
        return False
    switch = torch.backends.cuda.matmul if name in _GEMMS else torch.backends.cudnn.conv
    return switch.fp32_precision == "tf32"


def _as_tf32(tensor):
    """Round to 10 of the 23 bits of the mantissa."""
    dropped = 23 - 10
    bits = (tensor.contiguous().view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped
    return torch.where(tensor.isfinite(), bits.view(torch.float32), tensor)
