"""CUDA's autocast, with the lists of ops read from the header that torch ships."""

import functools
import re
import sys
from pathlib import Path

import torch

from tests.standin import recurrent
from tests.standin.card import HALVES, NAME, Key, each_tensor, on_card, tensors_in

aten = torch.ops.aten


def all_rules():
    policies = {"LOWER_PRECISION_FP": _narrow, "FP32": _widen, "FP32_SET_OPT_DTYPE": _ask_for_fp32, "PROMOTE": _match}
    rules = {op: policy for macro, policy in policies.items() for op in _listed(macro)}
    rules |= dict.fromkeys(recurrent.LAYERS, _as_cudnn) | {aten.binary_cross_entropy.default: _refuse}
    return {op: functools.partial(_apply, policy, op) for op, policy in rules.items()}


def _listed(macro):
    folders = Path(torch.__file__).with_name("include"), Path(sys.prefix, "include")  # The latter under conda.
    header = next(filter(Path.exists, (folder / "ATen" / "autocast_mode.h" for folder in folders)))
    lines = header.read_text().replace("\\\n", " ").splitlines()
    (entries,) = (line.split("(_)")[1] for line in lines if line.startswith(f"#define AT_FORALL_{macro}(_)"))
    for name, overload in re.findall(r"_\((\w+),? ?(\w*)\)", entries):
        yield getattr(getattr(aten, name), overload or "default")


def _apply(policy, op, /, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
        return policy(op, args, kwargs)


def _cast(args, dtype):
    eligible = (torch.float32, *HALVES)
    return each_tensor(
        lambda tensor: tensor.to(dtype) if on_card(tensor) and tensor.dtype in eligible else tensor, args
    )


def _narrow(op, args, kwargs):
    return op(*_cast(args, torch.get_autocast_dtype(NAME)), **kwargs)


def _widen(op, args, kwargs):
    return op(*_cast(args, torch.float32), **kwargs)


def _match(op, args, kwargs):
    policy = _widen if torch.float32 in {tensor.dtype for tensor in tensors_in(args)} else _narrow
    return policy(op, args, kwargs)


def _ask_for_fp32(op, args, kwargs):
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if args[0].dtype in HALVES and named.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _as_cudnn(op, args, kwargs):
    return op(*_cast(args, torch.float16), **kwargs)


def _refuse(op, args, kwargs):
    raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")


def answer_to_cuda():
    """Make autocast for "cuda", and for no device in particular, mean this device's."""

    def translated(arguments):
        return [NAME if isinstance(argument, str) and argument == "cuda" else argument for argument in arguments]

    def redirect(name, default=()):
        function = getattr(torch, name)
        setattr(torch, name, lambda *args: function(*translated(args or default)))

    redirect("is_autocast_enabled", default=["cuda"])
    for name in ("set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        redirect(name)
    construct = torch.autocast.__init__

    def __init__(self, device_type, *args, **kwargs):
        construct(self, *translated([device_type]), *args, **kwargs)

    torch.autocast.__init__ = __init__
    torch.set_autocast_dtype(NAME, torch.float16)
