"""Taking what the guard has learned from a spawned or forked rank 0 back to the process that called `fit`."""

from __future__ import annotations

import os
import pickle
import tempfile

import torch
from lightning.pytorch import Trainer

from lightning_amp_guard._frontends.callbacks.base import GuardPlugin, monitors_of
from lightning_amp_guard._plan.weights import set_dtype
from lightning_amp_guard._utils.formats import HALF


def pack(trainer: Trainer) -> str | None:
    """In the worker: write the state to a file, and return its path.

    Lightning reads a worker's result only once the worker has ended, so one that outgrows the pipe would hang both.
    """
    if not isinstance(trainer.precision_plugin, GuardPlugin):
        return None
    state = {
        "plugin": trainer.precision_plugin.state_dict(),
        "monitors": {monitor.state_key: monitor.state_dict() for monitor in monitors_of(trainer)},
        "wide": [name for name, tensor in _tensors(trainer).items() if tensor.dtype == torch.float32],
    }
    with tempfile.NamedTemporaryFile(prefix="amp_guard", suffix=".pickle", delete=False) as file:
        pickle.dump(state, file)
    return file.name


def unpack(trainer: Trainer, path: str) -> None:
    """In the parent, before Lightning loads the worker's weights, which would round those that were widened."""
    try:
        with open(path, "rb") as file:
            state = pickle.load(file)
    finally:
        os.remove(path)
    trainer.precision_plugin.load_state_dict(state["plugin"])
    tensors = _tensors(trainer)
    for name in state["wide"]:
        if name in tensors and tensors[name].dtype in HALF:
            set_dtype(tensors[name], torch.float32)
    for monitor in monitors_of(trainer):
        if saved := state["monitors"].get(monitor.state_key):
            monitor.load_state_dict(saved)


def _tensors(trainer: Trainer) -> dict[str, torch.Tensor]:
    model = trainer.lightning_module
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
