"""What each op does, whatever its arguments, and how much arithmetic a call of it takes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tag, Tensor
from torch.utils.flop_counter import flop_registry

from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.torch_private import schema_of
from lightning_amp_guard._utils.tree import tensors_in

BACKWARD = (Tensor.backward, torch.autograd.backward)
"""The torch functions that give leaves their gradients."""
_ASSIGNMENTS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_CONSTANTS = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "zero_"}
_FILLS = ("copy_", "fill_", "zero_")
# Kernels with opaque workspaces, and those whose failed check would poison a GPU.
_ONCE_ONLY = ("rnn", "_assert", "binary_cross_entropy", "_fused_ada", "_fused_sgd", "_fused_moving_avg", "_amp_")
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "minimum", "maximum", "hardtanh", "tanh", "sign", "gt", "ge", "lt", "le"}
_NORMS = {"norm", "renorm", "linalg_vector_norm", "_foreach_norm", "abs", "pow", "sqrt", "rsqrt", "std", "max", "amax"}
# Derivatives that are pointwise, though torch does not tag them so.
_ACTIVATIONS = ("leaky_relu", "_prelu_kernel", "elu", "hardtanh", "hardswish", "hardsigmoid", "softshrink")
_UNTAGGED = {f"{name}_backward" for name in (*_ACTIVATIONS, "mse_loss", "smooth_l1_loss", "huber_loss")}
_TORCH = ("aten", "prim", "prims", "profiler", "fsdp", "c10d", "_c10d_functional", "_dtensor")
_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps")


class OpInfo:
    """What holds for every call of one overload. Get it from `info_of`."""

    def __init__(self, func: Any) -> None:
        name, schema, tags = func.overloadpacket.__name__, schema_of(func), func.tags
        self.name: str = name
        self.arguments: list[str] = [argument.name for argument in schema.arguments]

        declared = [arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        statistics = [key for key in self.arguments if key.startswith("running_") and "backward" not in name]
        self.written = list(dict.fromkeys([*declared, *statistics]))
        """The arguments that it writes to, with a norm's running statistics, which some schemas hide."""
        self.has_out_argument = any(key != self.arguments[0] and key not in statistics for key in declared)

        self.overwrites = self.has_out_argument or name in _FILLS or Tag.nondeterministic_seeded in tags
        """It does not read what it writes to."""

        self.aliases: bool = func.is_view or Tag.inplace_view in tags or name in ("set_", "_unsafe_view")
        """It makes a view, or changes only which memory a tensor shows."""
        self.allocates = name in _ALLOCATIONS
        """The values of its output are not yet written."""
        self.moves_no_values = self.aliases or self.allocates or name in _CONSTANTS

        self.opaque = func.namespace not in _TORCH
        """It is another library's kernel, to which an argument may be numbers or packed bytes."""
        self.matmul = func.overloadpacket in flop_registry or "attention" in name or name in ("mv", "addmv", "dot")
        self.pointwise = Tag.pointwise in tags or name in _UNTAGGED
        self.foreach = name.startswith("_foreach")
        self.chooses = name in ("argmax", "argmin", "max", "min", "topk", "sort", "median", "kthvalue")
        """It picks among its input's values, and can return their indices."""
        self.takes_coordinates = "grid_sampler" in name
        """One of its floating point inputs says where to read, as indices do."""
        self.is_clamp_or_norm = name.rstrip("_") in _CLAMPS | _NORMS
        """It is one of those with which code limits values, or measures them to that end."""
        self.backward_differs_under_mode = name in ("prod", "cumprod", "masked_fill")
        """Where any dispatch mode is on, torch differentiates it by another formula, which rounds differently."""
        self.autocasts_inside = name == "affine_grid_generator"
        """Its kernel calls ops that autocast knows. Called by a mode, it would do so with autocast off."""
        self.misreads_fp32 = "cudnn_attention" in name
        """It takes only 16 bits, and given fp32 returns noise instead of raising."""

        draws = Tag.nondeterministic_seeded in tags and "dropout_p" not in self.arguments
        waits = Tag.data_dependent_output in tags or (Tag.dynamic_output_shape in tags and name != "index")
        once_only = any(part in name for part in _ONCE_ONLY) and "with_logits" not in name
        self.repeatable = func.namespace == "aten" and not (draws or waits or once_only or self.misreads_fp32)
        """It is among the ops that may run twice. Ask `Op.can_run_twice`, which also checks for dropout."""


info_of = functools.cache(OpInfo)


def works_in_place(name: str) -> bool:
    """Return whether the torch function of this name writes to its first argument."""
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def count_flops(func: Any, args: Any, kwargs: Any, output: Any) -> int:
    """Return the FLOPs of a call, counting only what tensor cores speed up.

    It is torch's own count, with estimates for the recurrent kernels that torch leaves out and for attention, whose
    formulas raise on grouped queries in some versions.
    """
    packet = func.overloadpacket
    name = packet.__name__.removesuffix("_backward")
    passes = 1 if name == packet.__name__ else 2
    if name in _RECURRENT:
        steps = args[0].numel() // args[0].shape[-1]
        return 2 * passes * steps * sum(weight.numel() for weight in tensors_in(args[1:3]) if weight.ndim == 2)
    if name.startswith("_scaled_dot_product") and not args[0].is_nested:
        query, key = args[passes - 1], args[passes]
        return 4 * passes * query.numel() * key.shape[-2]
    with ignoring(Exception):  # A count is not worth a diagnosis.
        return int(flop_registry[packet](*args, **kwargs, out_val=output)) if packet in flop_registry else 0
    return 0
