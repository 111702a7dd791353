"""Writing to logs: scalars to all of them, text to those that take it, and the richer views to TensorBoard."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_amp_guard._incident import printable
from lightning_amp_guard._utils.repeats import Once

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
WORST_ROUNDING_ERROR = "amp_guard/worst_rounding_error"
ROUNDING_ERROR = "amp_guard/rounding_error/"
ROUNDING_ERRORS = "amp_guard/rounding_errors"
HEAT_MAP = "amp_guard/headroom_map"
INCIDENTS = "amp_guard/incidents"
REPORT = "amp_guard/report"

_PAGES = {
    "amp-guard: loss scale": {
        "Loss scale, as a power of two": [LOSS_SCALE],
        "Updates skipped so far": [SKIPPED],
        "Share of FLOPs in 16 bits (guarded runs only)": [HALF_FLOP_SHARE],
    },
    "amp-guard: fp16 range": {
        "Bits of headroom, worst module (0 overflows)": [WORST_HEADROOM],
        "Bits of headroom, modules most at risk": [HEADROOM],
        "Share of values that underflow, worst module": [WORST_UNDERFLOW, WORST_GRADIENT_UNDERFLOW],
    },
    "amp-guard: rounding": {
        "Relative distance from fp32, worst module": [WORST_ROUNDING_ERROR],
        "Relative distance from fp32, modules with the most": [ROUNDING_ERROR],
    },
}

_laid_out: weakref.WeakSet[Any] = weakref.WeakSet()


class Writer:
    """One destination. Unless a subclass has other means, everything goes through `tensorboard`."""

    name: str

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            self.tensorboard().add_scalar(tag, value, step)

    def texts(self, tag: str, texts: Mapping[int, str]) -> None:
        """Write plain text, if there is no `tensorboard`. `texts` are by step, and the last is new."""

    def tensorboard(self) -> Any:
        """Return its `SummaryWriter`, or None."""


class FolderWriter(Writer):
    """Writes event files to a folder, which it makes on first use."""

    def __init__(self, folder: str) -> None:
        self.name = folder
        self._writer: Any = None

    def tensorboard(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = self._writer or SummaryWriter(self.name)
        return self._writer

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Board:
    """Writes to all of a run's loggers. It does nothing unless this is the rank that `speaks`."""

    def __init__(self, writers: Sequence[Writer], warnings: Once, *, speaks: bool) -> None:
        self.speaks = speaks
        self._writers = writers if speaks else ()
        self._warnings = warnings

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        """Write `values`, by tag, to every destination."""
        if not values:
            return
        for writer in self._writers:
            with self.tolerating(writer.name):
                writer.scalars(values, step)

    def layout(self) -> None:
        """Set up the Custom Scalars tab. A run has one layout, so write early: the user's own then replaces it."""
        # The tags are patterns, and a logger may put a prefix before them.
        pages = {
            page: {title: ["Multiline", [f".*{tag}" for tag in tags]] for title, tags in charts.items()}
            for page, charts in _PAGES.items()
        }

        def write(writer: Any) -> None:
            if writer not in _laid_out:
                _laid_out.add(writer)
                writer.add_custom_scalars(pages)

        self._to_tensorboard(write)

    def texts(self, tag: str, texts: Mapping[int, str]) -> None:
        """Write the last of `texts`, which are all that `tag` has had, by step. It replaces any that its step had."""
        shown = {step: "\n".join(map(printable, text.split("\n"))) for step, text in texts.items()}
        step = list(shown)[-1]
        for writer in self._writers:
            with self.tolerating(writer.name):
                if (summaries := writer.tensorboard()) is None:
                    writer.texts(tag, shown)
                else:
                    summaries.add_text(tag, _literal(shown[step]), step)
                    summaries.flush()

    def image(self, tag: str, draw: Callable[[], np.ndarray], step: int) -> None:
        """Write the height by width by RGB array that `draw` returns. It is called only if there is a TensorBoard."""
        self._to_tensorboard(lambda writer: writer.add_image(tag, draw(), step, dataformats="HWC"))

    def histogram(self, tag: str, counts: Sequence[int], lowest: int, step: int) -> None:
        """Write a histogram in which `counts[i]` values lie between `lowest + i` and the next whole number."""
        filled = [index for index, count in enumerate(counts) if count]
        if not filled:
            return
        kept = counts[filled[0] : filled[-1] + 1]
        edges = range(lowest + filled[0], lowest + filled[-1] + 2)
        total = sum(count * (edge + 0.5) for count, edge in zip(kept, edges, strict=False))
        squares = sum(count * (edge + 0.5) ** 2 for count, edge in zip(kept, edges, strict=False))
        summary = (edges[0], edges[-1], sum(kept), total, squares, list(edges[1:]), list(kept))
        self._to_tensorboard(lambda writer: writer.add_histogram_raw(tag, *summary, global_step=step))

    def table(self, tag: str, rows: str, step: int) -> None:
        """Write preformatted text to TensorBoard only."""
        self.markdown(tag, _literal(rows), step)

    def markdown(self, tag: str, text: str, step: int) -> None:
        """Write Markdown to TensorBoard only."""
        self._to_tensorboard(lambda writer: writer.add_text(tag, text, step))
        self._to_tensorboard(lambda writer: writer.flush())

    def tolerating(self, destination: str) -> contextlib.AbstractContextManager[None]:
        """Return a context that turns a failed write into one warning for each destination."""
        consequence = "that log will have gaps. Check the disk and the logger's connection"
        return self._warnings.tolerating(f"writing to {destination}", consequence)

    def _to_tensorboard(self, write: Callable[[Any], None]) -> None:
        """Call `write` with each destination's `SummaryWriter`, and turn its failure into a warning."""
        for writer in self._writers:
            with self.tolerating(writer.name):
                if (summaries := writer.tensorboard()) is not None:
                    write(summaries)


def _literal(text: str) -> str:
    """Return Markdown that shows `text` as it is: a code block whose fence is longer than any backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
