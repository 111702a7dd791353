"""Flash attention and cuDNN's: each is one kernel for 16 bits, which works in fp32 inside and draws its own dropout."""

import math

import torch

from tests.standin.card import HALVES, card, each_tensor, inside_kernel
from tests.standin.memory import adopt, host_view

aten = torch.ops.aten


def _choose_kernel(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    switches = torch.backends.cuda
    plain = query.ndim == 4 and mask is None and not enable_gqa
    if card.ampere and plain and query.dtype in HALVES:
        if switches.flash_sdp_enabled():
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal, scale=scale)[0]
        if switches.cudnn_sdp_enabled():  # An H100 takes this one first.
            attend = aten._scaled_dot_product_cudnn_attention
            return attend(query, key, value, None, True, dropout, causal, scale=scale)[0]
    # The math path also plays the memory-efficient kernel, which takes fp32.
    if not switches.math_sdp_enabled() and not switches.mem_efficient_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    attend = aten._scaled_dot_product_attention_math
    return attend(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]


def _refuse_fp32(query):
    if query.dtype not in HALVES:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


def _widened(*tensors):
    return [host_view(tensor).float() for tensor in tensors]


def _scores(query, key, causal, scale):
    scores = scale * (query @ key.mT)
    return scores + torch.full(scores.shape[-2:], -math.inf).triu(1) if causal else scores


def _dropout_factors(shape, dropout, seed):
    return torch.empty(shape).bernoulli_(1 - dropout, generator=torch.Generator().manual_seed(seed)) / (1 - dropout)


def _forward(query, key, value, dropout=0.0, causal=False, return_debug_mask=False, *, scale=None):
    with inside_kernel():
        _refuse_fp32(query)
        card.check_room(query.nbytes)
        card.launches += 1
        seed = torch.randint(2**31, (2,), generator=card.generator) if dropout else torch.zeros(2, dtype=torch.int64)
        q, k, v = _widened(query, key, value)
        scores = _scores(q, k, causal, scale or 1 / math.sqrt(q.shape[-1]))
        mixed = (scores.softmax(-1) * _dropout_factors(scores.shape, dropout, int(seed[0]))) @ v
        unused = torch.empty(0)
        results = (mixed.to(query.dtype), scores.logsumexp(-1), unused, unused, *scores.shape[-2:])
        return each_tensor(adopt, (*results, seed, torch.tensor(0), unused))


def _backward(gradient, query, key, value, output, logsumexp, *rest, scale=None):
    *_, dropout, causal, seed, _ = rest
    with inside_kernel():
        _refuse_fp32(query)
        assert logsumexp.dtype == torch.float32, "the real kernels read this as fp32, whatever it is"
        card.launches += 1
        g, q, k, v, mixed = _widened(gradient, query, key, value, output)
        scale = scale or 1 / math.sqrt(q.shape[-1])
        weights = _scores(q, k, causal, scale).softmax(-1)
        factors = _dropout_factors(weights.shape, dropout, int(host_view(seed)[0]))
        of_scores = scale * weights * (factors * (g @ v.mT) - (g * mixed).sum(-1, keepdim=True))
        gradients = of_scores @ k, of_scores.mT @ q, (weights * factors).mT @ g
        return each_tensor(lambda tensor: adopt(tensor.to(query.dtype)), gradients)


def _as_cudnn_reads(tensor):
    """cuDNN is told fp16 for whatever is not bf16, so it finds noise in fp32 and raises nothing."""
    if tensor.dtype in HALVES:
        return tensor
    with inside_kernel():
        return adopt(host_view(tensor).contiguous().view(torch.float16)[..., : tensor.shape[-1]])


def _cudnn_forward(query, key, value, bias, with_logsumexp, *options, scale=None):
    mixed, *rest = _forward(*map(_as_cudnn_reads, (query, key, value)), *options, scale=scale)
    return mixed.to(query.dtype), *rest


def _cudnn_backward(gradient, query, key, value, output, logsumexp, seed, offset, *rest, scale=None):
    tensors = map(_as_cudnn_reads, (gradient, query, key, value, output))
    gradients = _backward(*tensors, logsumexp, *rest, seed, offset, scale=scale)
    return tuple(tensor.to(query.dtype) for tensor in gradients)


KERNELS = {
    aten._scaled_dot_product_cudnn_attention.default: _cudnn_forward,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten._scaled_dot_product_flash_attention.default: _forward,
    aten._scaled_dot_product_flash_attention_backward.default: _backward,
}
COMPOSITES = {aten.scaled_dot_product_attention.default: _choose_kernel}
