"""Telling the user's code from that of frameworks. An integration adds its own framework to these sets on import."""

from __future__ import annotations

from types import FrameType

from torch import nn

from lightning_amp_guard._utils.torch_private import CHECKPOINTED, COMPILED

PACKAGES = {"torch", "torchmetrics", "lightning_amp_guard", "builtins", "contextlib", "functools"}
ENTRY_POINTS: set[str] = set()
"""The methods other than `forward` through which a framework runs a module."""
BOOKKEEPING = {*vars(nn.Module()), "_defaults", "_reductions", "_persistent"}
"""The attributes of a module that are the framework's business, and no state of the model."""
OUT_OF_REACH: set[type] = set()
"""The classes of the framework's own objects, which a rollback leaves alone."""
WRAPPED = {COMPILED, CHECKPOINTED}
"""The names under which a mere wrapper, such as that of `torch.compile`, holds the real module."""


def is_framework(module_name: str | None) -> bool:
    """Return whether the Python module of this name belongs to one of `PACKAGES`."""
    return (module_name or "").partition(".")[0] in PACKAGES


def is_torch_layer(value: object) -> bool:
    """Return whether `value` is a module of one of torch's own classes, and not of a subclass of the user's."""
    return isinstance(value, nn.Module) and type(value).__module__.startswith("torch.nn.")


def is_users_frame(frame: FrameType) -> bool:
    """Return whether `frame` is neither a framework's, nor one by which a tensor subclass passes a call on."""
    return not is_framework(frame.f_globals.get("__name__")) and frame.f_code.co_name != "__torch_function__"
