"""Making the stand-in torch's PrivateUse1 backend."""

import contextlib
import ctypes
import functools
import sys
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.standin import attention, autocast, kernels, memory, recurrent
from tests.standin.card import HALVES, NAME, card


@functools.cache
def install():
    """Register the device for the rest of the process. The cache keeps the registrations alive."""
    guard = _DeviceGuard()
    _setup_privateuseone_for_python_backend(NAME, backend_module=_device_module(), device_guard=guard)
    torch.autograd.Variable._execution_engine = _Engine(torch.autograd.Variable._execution_engine, guard)
    torch.UntypedStorage.clone = memory.clone_storage

    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    composites = attention.COMPOSITES | recurrent.COMPOSITES
    tables = {
        "PrivateUse1": kernels.all_kernels() | memory.KERNELS | attention.KERNELS | composites,
        "AutogradPrivateUse1": composites,
        "AutocastPrivateUse1": autocast.all_rules(),
    }
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key, table in tables.items():
        for op, function in table.items():
            aten.impl(op, function, key)
    autocast.answer_to_cuda()

    # Real kernels leave no Python frames. The guard looks for the user's line, and passes over frames of torch's.
    for module in (attention, autocast, kernels, kernels.numerics, memory, recurrent, sys.modules[__name__]):
        module.__name__ = f"torch.{NAME}"
    sys.modules["tests.standin.card"].__name__ = f"torch.{NAME}"
    return aten, everything


def _device_module():
    """What `torch.cuda` is to CUDA."""

    def set_rng_state(state, device=None):
        card.generator.set_state(state)
        card.rnn_generator = None

    def manual_seed_all(seed):
        # The same seed must not give the CPU's numbers.
        set_rng_state(torch.Generator().manual_seed(seed ^ 0x5EED).get_state())

    module = types.ModuleType(f"torch.{NAME}")
    module.get_rng_state = lambda device=None: card.generator.get_state()
    module.set_rng_state, module.manual_seed_all = set_rng_state, manual_seed_all
    module.default_generators = (_DefaultGenerator(),)
    module.is_available = module.is_initialized = lambda: True
    module._initialized, module._is_in_bad_fork = True, lambda: False
    module.current_device, module.device_count = lambda: 0, lambda: 1
    module.device = contextlib.nullcontext
    module.get_amp_supported_dtype = lambda: list(HALVES)
    return module


class _DefaultGenerator:
    """Swapping the state through these methods leaves cuDNN's generator alone, unlike `set_rng_state`."""

    def clone_state(self):
        return card.generator.clone_state()

    def graphsafe_get_state(self):
        return card.generator

    def graphsafe_set_state(self, generator):
        card.generator = generator


class _DeviceGuard(torch._C._acc.DeviceGuard):
    """C++ destructors call `type_` while an exception of backward unwinds, and abort if Python then reports it."""

    def __init__(self):
        super().__init__()
        self.caught = []
        self._raise_pending = ctypes.pythonapi.PyErr_Occurred
        self._type = torch._C._autograd.DeviceType.PrivateUse1

    def type_(self):
        try:
            self._raise_pending()
        except BaseException as error:
            self.caught.append(error)
        return self._type


class _Engine:
    """Autograd's engine, raising the exception that the device guard had to take from it."""

    def __init__(self, engine, guard):
        self._engine, self._guard = engine, guard

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        try:
            return self._engine.run_backward(*args, **kwargs)
        except SystemError:
            if not self._guard.caught:
                raise
        raise self._guard.caught.pop()
