"""The state of random number generators."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_OTHER_LIBRARIES = {"Python": random, "NumPy": np.random}


class RngState:
    """Torch's generators for the CPU and `devices` as they are now.

    The global generators of Python and NumPy are slow to read, so they are included only with `others`.
    """

    def __init__(self, *devices: torch.device, others: bool) -> None:
        self._on_host = torch.default_generator.get_state()
        self._on_devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in set(devices)
            if device.type not in ("cpu", "meta")
        }
        self._others = {name: state_of(source) for name, source in _OTHER_LIBRARIES.items()} if others else {}

    @property
    def holds_others(self) -> bool:
        return bool(self._others)

    def moved_others(self) -> list[str]:
        """The libraries whose global generator has been drawn from since."""
        return [name for name, state in self._others.items() if has_moved(_OTHER_LIBRARIES[name], state)]

    def restore(self) -> None:
        torch.default_generator.set_state(self._on_host)
        for device, state in self._on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for name, state in self._others.items():
            set_state(_OTHER_LIBRARIES[name], state)


def has_moved(source: Any, state: Any) -> bool:
    now = state_of(source)
    return not torch.equal(now, state) if isinstance(state, torch.Tensor) else pickle.dumps(now) != pickle.dumps(state)


def state_of(source: Any) -> Any:
    if source is random or isinstance(source, random.Random):
        return None if isinstance(source, random.SystemRandom) else source.getstate()
    return source.bit_generator.state if isinstance(source, np.random.Generator) else source.get_state()


def set_state(source: Any, state: Any) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    elif state is not None:
        (source.setstate if hasattr(source, "setstate") else source.set_state)(state)
