"""Writing to the Trainer's loggers: scalars to all of them, and the richer views to TensorBoard."""

from __future__ import annotations

import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

LOSS_SCALE = "amp_guard/loss_scale_log2"
SKIPPED = "amp_guard/skipped_updates"
HALF_FLOP_SHARE = "amp_guard/half_flop_share"
WORST_HEADROOM = "amp_guard/worst_headroom_bits"
WORST_GRADIENT_HEADROOM = "amp_guard/worst_gradient_headroom_bits"
WORST_UNDERFLOW = "amp_guard/worst_underflow_share"
WORST_GRADIENT_UNDERFLOW = "amp_guard/worst_gradient_underflow_share"
HEADROOM = "amp_guard/headroom_bits/"
EXPONENTS = "amp_guard/activation_exponents/"
GRADIENT_EXPONENTS = "amp_guard/gradient_exponents/"
HEAT_MAP = "amp_guard/headroom_map"
INCIDENTS = "amp_guard/incidents"

_PAGES = {
    "amp-guard: loss scale": {
        "Loss scale, as a power of two": [LOSS_SCALE],
        "Updates skipped so far": [SKIPPED],
        "Share of FLOPs in 16 bits (guarded16 only)": [HALF_FLOP_SHARE],
    },
    "amp-guard: fp16 range": {
        "Bits of headroom, worst module (0 overflows)": [WORST_HEADROOM],
        "Bits of headroom, modules most at risk": [HEADROOM],
        "Share of values that underflow, worst module": [WORST_UNDERFLOW, WORST_GRADIENT_UNDERFLOW],
    },
}

# The monitors share a Trainer's loggers, and between them should lay out a run once and complain about it once.
_laid_out: weakref.WeakSet[Any] = weakref.WeakSet()
_complained: weakref.WeakKeyDictionary[Trainer, set[str]] = weakref.WeakKeyDictionary()


def scalars(trainer: Trainer, values: Mapping[str, float], step: int) -> None:
    """Write past `self.log`, which would put these among the metrics that the user's callbacks act on."""
    if not values or not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        with tolerated(trainer, type(logger).__name__):
            logger.log_metrics(dict(values), step=step)
            if _summary_writer(logger) is None:  # That one saves in the background.
                logger.save()


def layout(trainer: Trainer) -> None:
    """Set up the Custom Scalars tab. A run has one layout, so write early: the user's own then replaces it."""
    # The tags are patterns, and a logger may put a prefix before them.
    pages = {
        page: {
            title: ["Multiline", [f".*{tag}" + ("" if tag.endswith("/") else "$") for tag in tags]]
            for title, tags in charts.items()
        }
        for page, charts in _PAGES.items()
    }

    def write(writer: Any) -> None:
        if writer not in _laid_out:
            _laid_out.add(writer)
            writer.add_custom_scalars(pages)

    _to_tensorboard(trainer, write)


def text(trainer: Trainer, tag: str, message: str, step: int) -> None:
    def write(writer: Any) -> None:
        writer.add_text(tag, _literal(message), step)
        writer.flush()

    _to_tensorboard(trainer, write)


def image(trainer: Trainer, tag: str, draw: Callable[[], np.ndarray], step: int) -> None:
    """`draw` returns height by width by RGB, and is called only if there is a TensorBoard to show it."""
    _to_tensorboard(trainer, lambda writer: writer.add_image(tag, draw(), step, dataformats="HWC"))


def histogram(trainer: Trainer, tag: str, counts: Sequence[int], lowest: int, step: int) -> None:
    """`counts[i]` values lie between `lowest + i` and the next whole number."""
    filled = [index for index, count in enumerate(counts) if count]
    if not filled:
        return
    kept = counts[filled[0] : filled[-1] + 1]
    edges = range(lowest + filled[0], lowest + filled[-1] + 2)
    total = sum(count * (edge + 0.5) for count, edge in zip(kept, edges, strict=False))
    squares = sum(count * (edge + 0.5) ** 2 for count, edge in zip(kept, edges, strict=False))
    summary = (edges[0], edges[-1], sum(kept), total, squares, list(edges[1:]), list(kept))
    _to_tensorboard(trainer, lambda writer: writer.add_histogram_raw(tag, *summary, global_step=step))


def tag_for(path: str, taken: Sequence[str]) -> str:
    """A module's path in the few characters that every logger accepts, and unlike those in `taken`."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", path)[-150:] or "LightningModule"
    tag, copies = plain, 1
    while tag in taken:
        copies += 1
        tag = f"{plain}-{copies}"
    return tag


@contextmanager
def tolerated(trainer: Trainer, destination: str) -> Iterator[None]:
    """A write that fails costs one warning for each destination, and keeps no other write from happening."""
    try:
        yield
    except Exception as error:
        known = _complained.setdefault(trainer, set())
        if destination not in known:
            known.add(destination)
            warnings.warn(
                f"amp-guard: writing to {destination} failed with {error!r}. Training goes on, but that log will "
                "have gaps. Check the disk and the logger's connection.",
                stacklevel=3,
            )


def _to_tensorboard(trainer: Trainer, write: Callable[[Any], None]) -> None:
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        with tolerated(trainer, type(logger).__name__):
            if (writer := _summary_writer(logger)) is not None:
                write(writer)


def _summary_writer(logger: object) -> Any:
    # By name, since Lightning has two TensorBoardLoggers, each with a choice of two SummaryWriters.
    writer = getattr(logger, "experiment", None)
    return writer if any(kind.__name__ == "SummaryWriter" for kind in type(writer).__mro__) else None


def _literal(message: str) -> str:
    """Markdown that shows `message` as it is: a code block whose fence is longer than any run of backticks in it."""
    shown = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in message)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", shown))])
    return f"{fence}\n{shown}\n{fence}"
