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

_MT19937_BYTES = 625 * 4
"""Its words and its position among them."""
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
"""What the C base class of `random.Random` adds to an object: the same words and position."""


@functools.lru_cache(maxsize=1)
def _python_state_with(_words: bytes, _next_gauss: float | None) -> Any:
    return random.getstate()


@functools.lru_cache(maxsize=1)
def _numpy_state_with(_words: bytes) -> Any:
    return np.random.get_state(legacy=False)


def _read_python(_: Any) -> Any:
    """Return `random.getstate()`."""
    words = ctypes.string_at(id(_PYTHON) + object.__basicsize__, _PYTHON_BYTES)
    return _python_state_with(words, _PYTHON.gauss_next)


def _read_numpy(_: Any) -> Any:
    """Return `np.random.get_state()`."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        state = _numpy_state_with(ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES))
        if not state["has_gauss"]:  # Drawing a normal number that was put by moves no word.
            return state
    return np.random.get_state(legacy=False)


_ON_HOST: list[tuple[Any, Kind]] = [
    (torch.default_generator, Kind(torch.Generator.get_state, write=torch.Generator.set_state)),
    (random, Kind(_read_python, write=lambda _, state: random.setstate(state))),
    (np.random, Kind(_read_numpy, write=lambda _, state: np.random.set_state(state))),
]
_ON_DEVICE = Kind(
    read=lambda device: torch.get_device_module(device).get_rng_state(device),
    write=lambda device, state: torch.get_device_module(device).set_rng_state(state, device),
)


def global_generators(devices: Iterable[torch.device]) -> list[tuple[Any, Kind]]:
    """Return the generators of the host and of these devices, each with its kind."""
    return [*_ON_HOST, *((device, _ON_DEVICE) for device in devices if device.type not in ("cpu", "meta"))]
