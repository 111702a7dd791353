"""The state of random number generators."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_OTHER_LIBRARIES = (random, np.random)


class RngState:
    """Torch's generators for the CPU and `device` as they are now, and any `private` ones.

    The global generators of Python and NumPy are slow to read, so they are included only with `others`.
    """

    def __init__(self, device: torch.device, private: Iterable[Any] = (), *, others: bool) -> None:
        self._device = device
        self._on_host = torch.default_generator.get_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self._private = [(source, _get(source)) for source in private]
        self._others = [(source, _get(source)) for source in _OTHER_LIBRARIES] if others else []

    def others_have_moved(self) -> bool:
        return any(pickle.dumps(_get(source)) != pickle.dumps(state) for source, state in self._others)

    def restore(self) -> None:
        torch.default_generator.set_state(self._on_host)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        for source, state in [*self._private, *self._others]:
            _set(source, state)


def _get(source: Any) -> Any:
    if source is random or isinstance(source, random.Random):
        return None if isinstance(source, random.SystemRandom) else source.getstate()
    return source.bit_generator.state if isinstance(source, np.random.Generator) else source.get_state()


def _set(source: Any, state: Any) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    elif state is not None:
        (source.setstate if hasattr(source, "setstate") else source.set_state)(state)
