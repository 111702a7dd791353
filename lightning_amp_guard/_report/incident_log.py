"""Keeping a record of each incident: as text in the run's logs, in a JSON Lines file, and with its batch."""

from __future__ import annotations

import io
import itertools
import json
import math
from typing import Any

import torch
from fsspec.core import url_to_fs

from lightning_amp_guard._incident import RECORD_VERSION, Incident, to_record
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.board import Board
from lightning_amp_guard._utils.tree import map_tensors

FOLDER = "amp_guard"
FILE = "incidents.jsonl"
_MOST_STEPS = 200


class IncidentLog:
    """Writes incidents, and remembers the texts of recent steps."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def write(self, out: Board, folder: str | None, incident: Incident, batch_file: str | None = None) -> None:
        """Add to the log below `folder`, if there is one, and to the logs that take text."""
        if folder is not None and out.speaks:
            with out.tolerating(FILE):
                _append(folder, incident, batch_file)
        # Logs keep one text for a tag and a step, so a later one has to repeat those before it.
        text = "\n\n".join(filter(None, [self._texts.pop(incident.step, None), str(incident)]))
        self._texts = dict([*self._texts.items(), (incident.step, text)][-_MOST_STEPS:])
        out.texts(board.INCIDENTS, self._texts)


def make_folder(folder: str) -> tuple[Any, str]:
    """Create the guard's own folder below the path or URL `folder`. Return its fsspec filesystem and its path."""
    filesystem, path = url_to_fs(f"{folder}/{FOLDER}")
    filesystem.makedirs(path, exist_ok=True)
    return filesystem, path


def _strict(value: Any) -> Any:
    """Return NaN and inf as the strings "NaN" and "Infinity", since JSON lacks them, and other values as they are."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _append(folder: str, incident: Incident, batch_file: str | None) -> None:
    """Append one line to the incident file below `folder`."""
    record = {"version": RECORD_VERSION, **to_record(incident), "message": str(incident), "batch": batch_file}
    line = json.dumps({key: _strict(value) for key, value in record.items()}, allow_nan=False)
    filesystem, path = make_folder(folder)
    path = f"{path}/{FILE}"
    # A write that was cut short, as by a full disk, must not take the next record with it.
    size = filesystem.size(path) if filesystem.exists(path) else 0
    unfinished = size > 0 and filesystem.cat_file(path, start=size - 1) != b"\n"
    with filesystem.open(path, "ab") as file:
        file.write((f"\n{line}\n" if unfinished else f"{line}\n").encode("ascii"))


def save_batch(folder: str, stem: str, batch: Any) -> str:
    """Save a batch beside the log, and return the name of its file."""
    # A batch may be a view of the whole data set, all of which torch.save would write.
    own = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch, objects=True)
    content = io.BytesIO()
    torch.save(own, content)
    filesystem, path = make_folder(folder)
    names = itertools.chain([f"{stem}.pt"], (f"{stem}-{copy}.pt" for copy in itertools.count(2)))
    name = next(name for name in names if not filesystem.exists(f"{path}/{name}"))
    filesystem.pipe_file(f"{path}/{name}", content.getvalue())
    return name
