"""Making the stand-in torch's PrivateUse1 backend."""

import contextlib
import ctypes
import functools
import sys
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.standin import attention, autocast, kernels, memory, norms, recurrent, softmax
from tests.standin.card import HALVES, NAME, card


@functools.cache
def install():
    """Register the device for the rest of the process. The cache keeps the registrations alive."""
    _setup_privateuseone_for_python_backend(NAME, backend_module=_device_module(), device_guard=_DeviceGuard())
    torch.autograd.Variable._execution_engine = _Engine(torch.autograd.Variable._execution_engine)
    torch.UntypedStorage.clone = memory.clone_storage

    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    composites = attention.COMPOSITES | norms.COMPOSITES | recurrent.COMPOSITES | softmax.COMPOSITES
    own = memory.KERNELS | attention.KERNELS | norms.KERNELS | softmax.KERNELS
    tables = {
        "PrivateUse1": kernels.all_kernels() | own | composites,
        "AutogradPrivateUse1": composites,
        "AutocastPrivateUse1": autocast.all_rules(),
    }
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key, table in tables.items():
        for op, function in table.items():
            aten.impl(op, function, key)
    autocast.answer_to_cuda()

    # Real kernels leave no Python frames. The guard looks for the user's line, and passes over frames of torch's.
    for name in [name for name in sys.modules if name.startswith(f"{__package__}.")]:
        sys.modules[name].__name__ = f"torch.{NAME}"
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


_caught = []
_raise_pending = ctypes.pythonapi.PyErr_Occurred
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


class _DeviceGuard(torch._C._acc.DeviceGuard):
    """C++ destructors call `type_` while an exception of backward unwinds, and abort if Python then reports it."""

    __slots__ = ()  # With an exception pending, a look into an instance's dict would fail before the method is found.

    def type_(self):
        try:
            _raise_pending()
        except BaseException as error:
            _caught.append(error)
        return _DEVICE_TYPE


class _Engine:
    """Autograd's engine, raising the exception that the device guard had to take from it."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        try:
            return self._engine.run_backward(*args, **kwargs)
        except SystemError:
            if not _caught:
                raise
        raise _caught.pop()
