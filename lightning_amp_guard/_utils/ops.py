"""What each op does, as far as the modes that watch ops need to know."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lightning_amp_guard._utils.tensors import is_dense, local

_NO_VALUES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"}
_NO_VALUES |= {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "zero_"}
# Kernels with opaque workspaces, and those whose failed check would poison a GPU.
_ONCE_ONLY = ("rnn", "_assert", "binary_cross_entropy", "_foreach", "_fused", "_amp_")
_CHOICES = {"argmax", "argmin", "max", "min", "topk", "sort", "median", "kthvalue"}
# Where any dispatch mode is on, torch differentiates these by another formula, which rounds differently.
_TOUCHY = {"prod", "cumprod", "masked_fill"}
_BENDING = {"clamp", "clamp_min", "clamp_max", "minimum", "maximum", "hardtanh", "tanh", "abs", "pow", "gt", "lt"}
# Derivatives that are pointwise, though torch does not tag them so.
_ACTIVATIONS = ("leaky_relu", "_prelu_kernel", "elu", "hardtanh", "hardswish", "hardsigmoid", "softshrink")
_UNTAGGED = {f"{name}_backward" for name in (*_ACTIVATIONS, "mse_loss", "smooth_l1_loss", "huber_loss")}


class OpInfo(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    moves_no_values: bool
    """It makes a view, or a tensor whose values are exact or not yet written."""
    repeatable: bool
    """It may run a second time, if it has no dropout, on copies of what it writes to."""
    written: tuple[str, ...]
    """The arguments that it writes to, those that its schema hides included."""
    matmul: bool
    pointwise: bool
    chooses: bool
    bends: bool
    """It is one of those with which code limits values, or measures them to that end."""
    touchy: bool
    misreads_fp32: bool
    """It takes only 16 bits, and given fp32 returns noise instead of raising."""

    def named(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False)) | kwargs

    def written_in(self, args: Any, kwargs: Any) -> list[Tensor]:
        """The tensors whose values a call changes."""
        if not self.written:
            return []
        named = self.named(args, kwargs)
        frozen = named.get("training") is False or named.get("use_input_stats") is False
        targets = [named.get(name) for name in self.written if not (frozen and name.startswith("running_"))]
        return list(filter(is_dense, map(local, tensors_of(targets, {}))))


def tensors_of(args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors among the arguments of an op."""
    values = (
        item for value in (*args, *kwargs.values()) for item in (value if type(value) in (list, tuple) else (value,))
    )
    return [value for value in values if isinstance(value, Tensor)]


@functools.cache
def info_of(op: Any) -> OpInfo:
    name, schema, tags = op.overloadpacket.__name__, op._schema, op.tags
    arguments = tuple(argument.name for argument in schema.arguments)
    declared = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    hidden = [key for key in arguments if key.startswith("running_") and "backward" not in name and key not in declared]
    draws = torch.Tag.nondeterministic_seeded in tags and "dropout_p" not in arguments
    waits = torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and name != "index")
    once_only = any(part in name for part in _ONCE_ONLY) and "with_logits" not in name
    misreads_fp32 = "cudnn_attention" in name
    writes_elsewhere = any(key != arguments[0] and not key.startswith("running_") for key in declared)
    return OpInfo(
        name,
        arguments,
        moves_no_values=op.is_view or name in _NO_VALUES or name == "_unsafe_view" or torch.Tag.inplace_view in tags,
        repeatable=op.namespace == "aten" and not (draws or waits or once_only or writes_elsewhere or misreads_fp32),
        written=(*declared, *hidden),
        matmul=op.overloadpacket in flop_registry or "attention" in name or name in ("mv", "addmv", "dot"),
        pointwise=torch.Tag.pointwise in tags or name in _UNTAGGED,
        chooses=name in _CHOICES,
        bends=name.rstrip("_") in _BENDING or name in ("norm", "renorm", "linalg_vector_norm"),
        touchy=name in _TOUCHY,
        misreads_fp32=misreads_fp32,
    )
