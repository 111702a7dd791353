"""Every op that has a CPU kernel runs that kernel, under the rules of a GPU."""

import contextlib
import functools
import math

import torch

from tests.standin import numerics
from tests.standin.card import NAME, Key, card, each_tensor, inside_kernel, on_card, tensors_in
from tests.standin.memory import adopt, host_view

_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The host needs a value from the device, or the size of the result depends on one.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_WITHOUT_LAUNCH = {"_local_scalar_dense", "empty", "empty_strided"}
_TENSORS_PER_LAUNCH = 100  # From 30 to 770 in MultiTensorApply.cuh, by the number of lists and the CUDA version.
# The CPU's words for the checks that a GPU makes inside the kernel.
_ASSERTS = (
    "out of bounds",
    "index out of range in self",
    "should be between 0 and 1",
    "probability tensor contains",
    "invalid multinomial",
)


def all_kernels():
    kernels = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        if not qualified.startswith("aten::"):
            continue
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        # Some ops would otherwise fall apart into pieces, each with its own rounding or launch.
        undivided = name in numerics.PRODUCTS or name.startswith("_foreach")
        if undivided or torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if op.is_view or name in ("set_", "is_set_to"):
                kernels[op] = functools.partial(op._op_dk, Key.CPU)  # These touch no values.
            else:
                kernels[op] = functools.partial(_launch_lists if name.startswith("_foreach") else launch, op)
    return kernels


def _launch_lists(op, /, *args, **kwargs):
    """A foreach op has a fast path only for tensors of one device and dtype. Otherwise it takes them in turn."""
    kinds = {(tensor.device.type, tensor.dtype) for tensor in tensors_in(args[0])}
    if len(kinds) == 1 and on_card(args[0][0]):
        return launch(op, *args, **kwargs)
    return op._op_dk(Key.CompositeExplicitAutograd, *args, **kwargs)


def launch(op, /, *args, **kwargs):
    originals = {}

    def lower(tensor):
        view = host_view(tensor)
        originals[id(view)] = tensor, view
        return view

    with inside_kernel():
        _refuse_host_tensors(op, args, kwargs)
        args, kwargs = each_tensor(lower, (_with_tensors(op, args), kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if op is torch.ops.aten.native_batch_norm.default:
            card.check_room(batch_norm_bytes(args[0]))
        results = _run(op, args, kwargs)
        _count(op.overloadpacket.__name__, args)
        if op._schema.is_mutable:
            for tensor, view in originals.values():
                if tensor.shape != view.shape:  # The op resized its `out`.
                    adopt(view, into=tensor)
        return each_tensor(lambda view: originals[id(view)][0] if id(view) in originals else adopt(view), results)


def _with_tensors(op, args):
    """In `x % 2` the dispatcher hands over the number itself for a tensor, and only some ops take that back."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args
    return [
        torch.tensor(value, dtype=torch.result_type(tensors_in(args)[0], value))
        if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
        else value
        for value, argument in zip(args, op._schema.arguments, strict=False)
    ]


def batch_norm_bytes(values):
    """The output, and two statistics in fp32 for each channel."""
    return values.nbytes + 8 * values.shape[1]


def _refuse_host_tensors(op, args, kwargs):
    """Only indices and scalars that are just read may be on the host."""
    operands = (args[0], *args[2:]) if op.overloadpacket.__name__ in _INDEXING else (*args, kwargs)
    for tensor in tensors_in(operands):
        if not on_card(tensor) and (tensor.ndim > 0 or (op._schema.is_mutable and tensor is args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu")


def _run(op, args, kwargs):
    try:
        with _cards_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
            results = numerics.compute(op, args, kwargs)
            if not op._schema.is_mutable:
                card.check_room(sum(tensor.nbytes for tensor in tensors_in(results)))
            return results
    except (IndexError, RuntimeError) as error:
        if not any(words in str(error) for words in _ASSERTS):
            raise
    card.asserted = True
    return card.check()


@contextlib.contextmanager
def _cards_generator():
    """Not every op that draws takes a generator, so the card's state goes into the CPU's for the time."""
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(card.generator.get_state())
    try:
        yield
        card.generator.set_state(torch.default_generator.get_state())  # An op that failed has drawn nothing.
    finally:
        torch.default_generator.set_state(hosts)


def _count(name, args):
    if name.startswith(("_foreach", "_amp_foreach", "_fused")):
        card.launches += math.ceil(len(args[0]) / _TENSORS_PER_LAUNCH)
    elif name not in _WITHOUT_LAUNCH:
        card.launches += 1
    by_mask = name in _INDEXING and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    card.waits += name in _WAITING or by_mask
