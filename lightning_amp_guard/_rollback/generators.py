"""The random generators that no object holds: torch's, Python's and NumPy's.

Asking Python or NumPy for its state takes as long as several small ops, and most steps draw from neither. So the state
is asked for only when the generator's bytes have changed.
"""

from __future__ import annotations

import ctypes
import functools
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from lightning_amp_guard._rollback.kinds import Kind

_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
"""What the C base class of `random.Random` adds to an object: its words, and its position among them."""
_PYTHON_WORDS = (ctypes.c_char * _PYTHON_BYTES).from_address(id(_PYTHON) + object.__basicsize__)
_latest: dict[Callable[[], Any], tuple[Any, Any]] = {}
"""For each function that gives a generator's state, the bytes at its last call and what it gave then."""


def _state(get_state: Callable[[], Any], words: Any) -> Any:
    """Return `get_state()`, which is called only if the generator's `words` have changed."""
    latest = _latest.get(get_state)
    if latest is None or latest[0] != words:
        latest = _latest[get_state] = words, get_state()
    return latest[1]


def _read_python(_: Any) -> Any:
    return _state(random.getstate, (_PYTHON_WORDS.raw, _PYTHON.gauss_next))


@functools.lru_cache(maxsize=1)
def _words_of(bits: np.random.MT19937) -> Any:
    """Return a view of its 624 words and its position among them."""
    return (ctypes.c_char * (625 * 4)).from_address(bits.ctypes.state_address)


_numpy_state = functools.partial(np.random.get_state, legacy=False)


def _read_numpy(_: Any) -> Any:
    """Return the state of NumPy's global generator."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        state = _state(_numpy_state, _words_of(bits).raw)
        if not state["has_gauss"]:  # Drawing a normal number that was put by moves no word.
            return state
    return _numpy_state()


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
