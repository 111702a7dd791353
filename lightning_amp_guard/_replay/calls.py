"""Changing how the calls of a window reach the step in a replay."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from lightning_amp_guard._ops.upcast import upcasting
from lightning_amp_guard._replay.pieces import cut
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._tracing.tracer import Tracer
from lightning_amp_guard._utils.torch_private import no_dispatch
from lightning_amp_guard._utils.tree import tensors_in

Calls = Iterator[tuple[Any, ...]]
"""The arguments of each call. When one is yielded, the state is as that call found it."""
_DRAWS_APART = 4099


def in_pieces(calls: Calls, pieces: int, recorder: Recorder) -> Calls:
    """Yield each call's arguments in pieces, and tell the recorder the share of the batch that each has."""
    for arguments in calls:
        for piece, share in cut(arguments, pieces):
            recorder.share = share
            yield piece


def with_other_draws(calls: Calls, redraws: int, device: torch.device) -> Calls:
    """Yield each call's arguments after advancing the default generators, so that the step draws other numbers."""
    for arguments in calls:
        with no_dispatch():
            for place in [*{device, torch.device("cpu")}] * redraws:
                torch.rand(_DRAWS_APART, device=place)
        yield arguments


def labelled(calls: Calls, tracer: Tracer) -> Calls:
    """Yield each call's arguments, with their tensors labelled as data. The tracer does not see them being fetched."""
    while True:
        with tracer.pause(), upcasting(active=False):
            arguments = next(calls, None)
            if arguments is None:
                return
            tracer.label(tensors_in(arguments, objects=True), "data")
        yield arguments
