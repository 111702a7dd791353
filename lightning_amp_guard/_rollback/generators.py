"""The random generators that no object holds: torch's, Python's and NumPy's.

Asking Python or NumPy for its state takes as long as several small ops, and most steps draw from neither. So the state
is asked for only when the generator's bytes have changed.
"""

from __future__ import annotations

import ctypes
import functools
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lightning_amp_guard._rollback.kinds import Kind


def _fields_of(generator: Any, cls: type) -> Any:
    """Return a view of the bytes that the C class `cls` adds to an object."""
    size = cls.__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(generator) + object.__basicsize__)


_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_WORDS = _fields_of(_PYTHON, random.Random.__mro__[1])
"""Its words, and its position among them."""
_NUMPY_SPARE = _fields_of(np.random.get_state.__self__, np.random.RandomState)  # type: ignore[attr-defined]
"""They hold the normal number that NumPy has put by. Drawing that moves no word."""


@functools.lru_cache(maxsize=1)
def _words_of(bits: np.random.MT19937) -> Any:
    """Return a view of its 624 words and its position among them."""
    return (ctypes.c_char * (625 * 4)).from_address(bits.ctypes.state_address)


class _HostGenerators:
    """Reads and writes the states of torch's, Python's and NumPy's generators."""

    _python: Any = None, None
    _numpy: Any = None, None
    """The generator's bytes when it was last asked for its state, and that state."""

    def read(self) -> tuple[Any, ...]:
        python, numpy = self._python, self._numpy
        if (words := (_PYTHON_WORDS.raw, _PYTHON.gauss_next)) != python[0]:
            python = self._python = words, random.getstate()
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        raw = (_words_of(bits).raw, _NUMPY_SPARE.raw) if type(bits) is np.random.MT19937 else None
        if raw is None or raw != numpy[0]:
            numpy = self._numpy = raw, np.random.get_state(legacy=False)
        return torch.default_generator.clone_state(), python[1], numpy[1]

    def write(self, states: tuple[Any, ...]) -> None:
        torch.default_generator.set_state(states[0].get_state())
        random.setstate(states[1])
        np.random.set_state(states[2])


_ON_HOST = _HostGenerators(), Kind(_HostGenerators.read, write=_HostGenerators.write)
_ON_DEVICE = Kind(
    read=lambda device: torch.get_device_module(device).get_rng_state(device),
    write=lambda device, state: torch.get_device_module(device).set_rng_state(state, device),
)


def global_generators(devices: Iterable[torch.device]) -> list[tuple[Any, Kind]]:
    """Return the generators of the host and of these devices, each with its kind."""
    return [_ON_HOST, *((device, _ON_DEVICE) for device in devices if device.type not in ("cpu", "meta"))]
