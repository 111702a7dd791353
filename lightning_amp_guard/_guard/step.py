"""What a front end hands to the guard."""

from __future__ import annotations

import abc
import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._diagnosis.finding import Finding
from lightning_amp_guard._distributed.group import Group, Solo
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._guard.decision import Attempt
from lightning_amp_guard._guard.ledger import SHARED
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.memory import is_out_of_memory


class Step(abc.ABC):
    """One kind of step of the user's loop. The guard calls these methods only once an attempt is not clean."""

    stage = "train"
    track = SHARED
    """The key of its loss scale and audit schedule in the ledger."""
    steps_inside = False
    """Whether the user's code steps the optimizers itself. Otherwise it is called once for each micro-batch."""
    unreplayable: str | None = None
    """Why it can never be run again, if so."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.number = 0
        """That of the window at hand, counted from 0."""
        self.window: Window | None = None
        """The record of the calls so far. None if they could not be recorded."""

    @property
    def training(self) -> bool:
        return self.stage == "train"

    @property
    def group(self) -> Group:
        """The ranks that come to a verdict together. In evaluation they need not have as many batches."""
        return self.ranks.group if self.training else Solo()

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return ()

    @property
    def applied(self) -> int:
        """How many optimizer steps inside the user's code have gone through in the batch at hand."""
        return 0

    @abc.abstractmethod
    def replay(self, calls: Calls, recorder: Recorder) -> None:
        """Run the user's code on each of `calls` and report to `recorder`, with no hooks, logs or updates."""

    @abc.abstractmethod
    def redo(self, without: frozenset[int] | None) -> Attempt:
        """Go back to the window's start and run it for real, on all ranks of `group`.

        If `without` is given there is no repair, and the parts that are not in it are to be saved.
        """

    def undo(self, *, only_damage: bool) -> None:  # noqa: B027
        """Put back what the window wrote, or only what turned non-finite."""

    def rescale(self, value: float, pending: Sequence[Tensor] = ()) -> None:  # noqa: B027
        """Scale later losses by `value`, and bring the scaled gradients of the `pending` weights along."""

    def release_window(self) -> None:
        window, self.window = self.window, None
        if window is not None:
            window.close()

    def replaying_at(self, scale: float) -> contextlib.AbstractContextManager[None]:
        """A context for one replay, in which the user's code finds the loss scale to be `scale`."""
        return contextlib.nullcontext()

    def batch(self, finding: Finding) -> Any:
        """The batch to show for a fault."""
        return next(iter(self.window.arguments(-1)), None) if self.window else None

    def holds(self, incident: Incident, batch: Any) -> bool:
        """Whether the step keeps an incident, to announce it later."""
        return False

    def attempt(self, run: Callable[..., Attempt], *arguments: Any) -> Attempt:
        """The result of `run`, or the exception that it raised if a diagnosis can follow."""
        try:
            return run(*arguments)
        except Exception as error:
            if not (is_out_of_memory(error) and self.make_room()):
                # With several ranks, an exception that gets this far could not be told to the others.
                if is_final(error) or self.group.size > 1:
                    raise
                return Attempt("exception", error=error, applied=self.applied)
            traceback.clear_frames(error.__traceback__)  # They hold activations.
        return self.attempt(self.redo, None)

    def after_overflow(self) -> None:  # noqa: B027 (only a training step has any)
        """Put back what hooks on tensors have made of a routine overflow. A collective."""

    def heal(self) -> bool:
        """Return whether the step fails only on what an earlier overflow has left, and a redo will be without that.

        A collective.
        """
        return False

    def make_room(self) -> bool:
        """The step has run out of memory. Returns whether some was freed, so that it is worth a redo."""
        return False
