"""The state of random number generators."""

from __future__ import annotations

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
        self._states = [(source, _get(source)) for source in (torch.default_generator, random, np.random, *private)]

    def restore(self) -> None:
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        for source, state in self._states:
            _set(source, state)


def _get(source: Any) -> Any:
    if source is random or isinstance(source, random.Random):
        return None if isinstance(source, random.SystemRandom) else source.getstate()
    return source.bit_generator.state if isinstance(source, np.random.Generator) else source.get_state()


def _set(source: Any, state: Any) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    elif isinstance(state, tuple) and hasattr(source, "setstate"):
        source.setstate(state)
    elif state is not None:
        source.set_state(state)
