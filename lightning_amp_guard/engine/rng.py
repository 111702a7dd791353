"""The state of random number generators."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class RngState:
    """The global generators of torch, `device`, Python and NumPy as they are now, and any `private` ones."""

    def __init__(self, device: torch.device, private: Iterable[Any] = ()) -> None:
        self._device = device
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self._states: list[tuple[Any, Any]] = [
            (torch.default_generator, torch.default_generator.get_state()),
            (random, random.getstate()),
            (np.random, _read_numpy()),
            *[(source, _get(source)) for source in private],
        ]

    def restore(self) -> None:
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        for source, state in self._states:
            _set(source, state)


class _NumpyReader:
    """Reads NumPy's global state. That is slow, so it is done only when the generator's raw bytes have changed."""

    _BYTES = 625 * 4  # The Mersenne Twister's words, and its position among them.

    def __init__(self) -> None:
        self._latest: tuple[bytes, Any] = (b"", None)

    def __call__(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        raw = ctypes.string_at(generator.ctypes.state_address, self._BYTES)
        # The second value of a pair of normal draws is kept outside those bytes, and is used up without moving them.
        if raw != self._latest[0] or self._latest[1]["has_gauss"]:
            self._latest = raw, np.random.get_state(legacy=False)
        return self._latest[1]


_read_numpy = _NumpyReader()


def _get(source: Any) -> Any:
    if isinstance(source, random.Random):
        return None if isinstance(source, random.SystemRandom) else source.getstate()
    return source.bit_generator.state if isinstance(source, np.random.Generator) else source.get_state()


def _set(source: Any, state: Any) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    elif isinstance(state, tuple) and hasattr(source, "setstate"):
        source.setstate(state)
    elif state is not None:
        source.set_state(state)
