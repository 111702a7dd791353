"""The state of the one card."""

import contextlib
import dataclasses
import math

import torch

from lightning_amp_guard._utils import frameworks

NAME = "standin"
HALVES = (torch.float16, torch.bfloat16)
Key = torch._C.DispatchKey


@dataclasses.dataclass
class Gauge:
    """The bytes that are in use, and the most that have been."""

    live: int = 0
    peak: int = 0

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class Card:
    def __init__(self):
        self.memory = Gauge()
        self.host_memory = Gauge()  # Only the host tensors that were filled from the device.
        self.generator = torch.Generator()
        self.rnn_generator = None
        self.reset()

    def reset(self):
        """Become a sound card with no limit, and with neither TF32 nor flash attention, as a T4."""
        self.capacity, self.ampere, self.asserted = math.inf, False, False
        # These only ever grow: a measurement takes their difference.
        self.launches = self.waits = self.bytes_to_host = self.bytes_to_device = self.failed_allocations = 0

    def check(self):
        if self.asserted:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    def check_room(self, size):
        """A real kernel has its outputs before it starts, so call this ahead of any work that has side effects."""
        if self.memory.live + size > self.capacity:
            self.failed_allocations += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")


card = Card()
frameworks.OUT_OF_REACH.add(Card)  # It stands for hardware, which no rollback can put back.


@contextlib.contextmanager
def inside_kernel():
    """Hides the CPU ops that do a kernel's work from autocast and from every mode."""
    card.check()
    with torch._C._ExcludeDispatchKeyGuard(_OUTER_KEYS), torch._C.DisableTorchFunction():
        yield


_OUTER_KEYS = torch._C.DispatchKeySet(Key.Python).add(Key.PythonTLSSnapshot)
_OUTER_KEYS = _OUTER_KEYS.add(Key.AutocastCPU).add(Key.AutocastPrivateUse1)


def on_card(tensor):
    return tensor.device.type == NAME


def each_tensor(function, value):
    """`value` with `function` applied to its tensors. Every op pays for this, and pytree is several times slower."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: each_tensor(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [each_tensor(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def tensors_in(value):
    tensors = []
    each_tensor(tensors.append, value)
    return tensors
