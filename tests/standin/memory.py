"""Device tensors are plain tensors whose storage borrows the memory of a CPU storage, which it keeps as `backing`."""

import weakref

import torch

from tests.standin.card import NAME, Key, card, inside_kernel, on_card

aten = torch.ops.aten
_clone_host_storage = torch.UntypedStorage.clone


def host_view(tensor):
    """A CPU tensor that shares the memory of `tensor`."""
    if not on_card(tensor):
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(tensor.untyped_storage().backing, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = view._neg_view() if tensor.is_neg() else view
    return view.conj() if tensor.is_conj() else view


def adopt(host, into=None):
    """Allocate a device tensor that takes over the memory of `host`, or point `into` at that memory."""
    host = host.resolve_conj()
    backing = host.untyped_storage()
    size = backing.nbytes()
    card.check_room(size)
    storage = torch._C._construct_storage_from_data_pointer(backing.data_ptr(), torch.device(NAME, 0), size)
    storage.backing = backing
    _charge(card.memory, storage)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    aten.set_.source_Storage_storage_offset._op_dk(
        Key.CPU, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def _charge(gauge, storage):
    if not hasattr(storage, "refund"):
        gauge.add(storage.nbytes())
        storage.refund = weakref.finalize(storage, gauge.add, -storage.nbytes())
        storage.refund.atexit = False


def _copy_from(source, target, non_blocking=False):
    with inside_kernel():
        if not isinstance(source, torch.Tensor):  # The dispatcher unwraps a wrapped number for a Python kernel.
            source = torch.tensor(source, dtype=target.dtype)
        if not on_card(target):
            card.waits += 1  # There is no pinned memory, so `non_blocking` saves no wait in this direction.
            card.bytes_to_host += target.nbytes
            _charge(card.host_memory, target.untyped_storage())
        elif on_card(source):
            card.launches += 1
        else:
            card.waits += not non_blocking
            card.bytes_to_device += target.nbytes
        host_view(target).copy_(host_view(source))
    return target


def _to_copy(tensor, **options):
    if getattr(options.get("device"), "type", None) == "cpu":
        options["non_blocking"] = False  # Otherwise torch asks for pinned memory.
    return aten._to_copy.default._op_dk(Key.CompositeExplicitAutograd, tensor, **options)


def _resize(tensor, size, memory_format=None):
    with inside_kernel():
        if list(tensor.shape) != list(size):
            adopt(host_view(tensor).resize_(size), into=tensor)
    return tensor


def clone_storage(storage):
    """Replaces `UntypedStorage.clone`, which `deepcopy` calls and which needs an allocator."""
    if storage.device.type != NAME:
        return _clone_host_storage(storage)
    return adopt(torch.empty(0, dtype=torch.uint8).set_(storage.backing.clone())).untyped_storage()


KERNELS = {aten._copy_from.default: _copy_from, aten._to_copy.default: _to_copy, aten.resize_.default: _resize}
