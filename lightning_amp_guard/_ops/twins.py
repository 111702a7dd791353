"""The fp32 results of the CUDA kernels that cannot run a second time in fp32, where the CPU's ops can.

Each twin takes the op's arguments by name, upcast, and the real outputs. It returns the first output in fp32, or None.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_amp_guard._ops.attention import for_each_head


def _dropout(arguments: Mapping[str, Any], outputs: Sequence[Tensor]) -> Tensor | None:
    """Apply the mask that the real op has drawn."""
    kept = 1.0 if arguments["train"] is False else 1 - arguments["p"]
    return torch.ops.aten.native_dropout_backward(arguments["input"], outputs[1], 1 / kept) if kept else None


def _attention(arguments: Mapping[str, Any], outputs: Sequence[Tensor]) -> Tensor | None:
    """Attend by the memory-efficient kernel, which takes fp32."""
    query, key, is_causal = arguments["query"], arguments["key"], arguments.get("is_causal", False)
    # Where the lengths differ, the kernels do not agree on which corner a causal mask starts in.
    is_ambiguous = is_causal and query.size(-2) != key.size(-2)
    if arguments.get("dropout_p") or is_ambiguous or not torch.backends.cuda.mem_efficient_sdp_enabled():
        return None
    key, value = for_each_head(query, key, arguments["value"])
    mask, scale = arguments.get("attn_bias"), arguments.get("scale")
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


TWINS: dict[str, Callable[[Mapping[str, Any], Sequence[Tensor]], Tensor | None]] = {
    "native_dropout": _dropout,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_scaled_dot_product_efficient_attention": _attention,  # It takes fp32, but an upcast mask has lost its padding.
}
