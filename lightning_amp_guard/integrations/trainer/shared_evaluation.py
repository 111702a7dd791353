"""Guarding evaluation on several ranks, which need not have the same number of batches."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.distributed.collectives import LocalCollectives, collectives_made
from lightning_amp_guard.distributed.findings import on_ranks
from lightning_amp_guard.distributed.rescue import in_fp32, is_final
from lightning_amp_guard.guard.guard import Session
from lightning_amp_guard.incident import AmpGuardError, Incident
from lightning_amp_guard.integrations import private
from lightning_amp_guard.integrations.trainer.evaluation import EvaluationGuard
from lightning_amp_guard.plan import merge
from lightning_amp_guard.plan.regions import Regions
from lightning_amp_guard.rollback.window import Window

_INEXACT = "this batch's results are not exact: the step's collectives were over, so the redo answered them locally"


@dataclass
class _Batch:
    """What this rank has done with the batch at hand."""

    number: int
    made: int = 0
    """The collectives that have really been made."""
    finished: bool = False
    output: Any = None
    window: Window | None = None
    failed_here: bool = True
    causes: list[str] = field(default_factory=list)


class _Escape(BaseException):
    """Takes an exception past the diagnosis."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class SharedEvaluationGuard(EvaluationGuard):
    """Each rank repairs its own batches and holds its incidents back. They are shared when the loop ends.

    A sharded model runs every batch on all ranks at once, so there they diagnose and redo it together.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._batch = _Batch(0)
        self._held: list[tuple[int, Incident]] = []
        self._batches: dict[str, Any] = {}
        self._error: Exception | None = None
        self._is_quiet = False
        """Whether this loop's last step went through without a collective."""

    def attach(self, stack: contextlib.ExitStack) -> None:
        super().attach(stack)
        stack.enter_context(private.before_evaluation_ends(self._session.trainer, self._share))

    def _guard(self, name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        session = self._session
        self._batch = batch = _Batch(self._batch.number + 1)
        run = functools.partial(self._run_together if session.ranks.together else self._run_alone, step)
        try:
            with patched(session, announce=self._hold, record=functools.partial(self._record, session.record)):
                super()._guard(name, run, *arguments)
            if batch.made and batch.causes == ["unknown"] and session.options.on_fault == "repair":
                self._redo_without_others(name, run)
        except _Escape as escape:
            raise escape.error from escape.error.__cause__
        except Exception as error:
            if isinstance(error, AmpGuardError) and batch.finished:
                self._error = self._error or error  # The others may yet need this rank's collectives.
            elif is_final(error) and not isinstance(error, AmpGuardError):
                raise
            elif self._is_quiet and not batch.made and private.has_one_loader(session.trainer):
                self._error = error
                raise StopIteration from None  # Lightning then ends the loop, where the others are told.
            else:
                self._announce([self._held], [session.trainer.global_rank])
                raise
        return batch.output

    def _record(self, record: Callable[..., Window | None], *args: Any, **kwargs: Any) -> Window | None:
        window = record(*args, **kwargs)
        self._batch.window = None if self._session.ranks.lacks(window) else window
        return self._batch.window

    def _redo_without_others(self, name: str, run: Callable[..., Any]) -> None:
        """The step is sound in a replay, so the bad values came in through a collective."""
        if self._batch.window is None or not self._session.replayable:
            return
        (arguments,) = self._batch.window.rewind()
        private.begin_batch(self._session.model, arguments[0], name)
        run(*arguments)
        number, incident = self._held.pop()
        self._held.append((number, replace(incident, details=(*incident.details[:-1], _INEXACT))))

    def _run_alone(self, step: Callable[..., Any], *arguments: Any) -> Any:
        batch, before = self._batch, collectives_made()
        try:
            with contextlib.ExitStack() as stack:
                if batch.made:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                    stack.enter_context(_answering_first(math.inf if batch.finished else batch.made))
                batch.output = step(*arguments)
        finally:
            batch.made += collectives_made() - before
        batch.finished, self._is_quiet = True, not batch.made
        return batch.output

    def _run_together(self, step: Callable[..., Any], *arguments: Any) -> Any:
        session, batch, error = self._session, self._batch, None
        ranks = session.ranks
        ranks.wrapper.start_over()
        before = collectives_made()
        try:
            batch.output = step(*arguments)
        except Exception as caught:
            error = caught
        if error is not None:
            if is_final(error):
                raise _Escape(error)
            ranks.wrapper.start_over()
            try:
                with in_fp32(session), _answering_first(collectives_made() - before):
                    step(*arguments)
            except Exception:
                raise _Escape(error) from None
        if not ranks.any(error is not None):
            batch.finished = True
            return batch.output
        errors = {rank: text for rank, text in enumerate(ranks.gather(error and repr(error)[:300])) if text}
        if error is not None and len(errors) == session.trainer.world_size:
            raise error
        raise _Escape(error or self._stopped_by(errors))

    def _is_sound(self, window: Window, output: Any) -> bool:
        ranks, batch = self._session.ranks, self._batch
        sound = super()._is_sound(window, output)
        if not ranks.together:
            return sound
        batch.failed_here = not sound
        return not ranks.any(not sound)

    def _hold(self, incident: Incident, batch: Any = None) -> Incident:
        if self._batch.made and incident.repaired:
            incident = replace(incident, details=(*incident.details, _INEXACT))
        self._batch.causes.append(incident.cause)
        if self._batch.failed_here:
            self._held.append((self._batch.number, incident))
            self._batches.setdefault(incident.headline, batch)
        return incident

    def _share(self) -> None:
        """Leave all ranks with one plan and the same incidents, or stop them all."""
        session, ledger = self._session, self._session.ledger
        error, self._error, self._is_quiet = self._error, None, False
        self._batch = _Batch(0)
        text = None if error is None or isinstance(error, AmpGuardError) else repr(error)[:300]
        plans, held, texts = zip(*session.ranks.gather((ledger.plan, self._held, text)), strict=True)
        if len(set(plans)) > 1:
            ledger.plan = merge(*plans)
            session.detach()
            # This widens half weights and buffers, and DDP can broadcast only what has the same dtype everywhere.
            Regions(session.model, ledger.plan).detach()
            session.attach()
        incidents = self._announce(held, range(len(held)))
        if error is not None and text:
            raise error
        if errors := {rank: text for rank, text in enumerate(texts) if text}:
            raise self._stopped_by(errors)
        for incident in incidents:
            if incident.action == "raised":
                raise AmpGuardError(incident)

    def _announce(self, held: Any, ranks: Any) -> list[Incident]:
        """Announce the incidents that each of `ranks` has held back, one for each fault however many ranks met it."""
        entries = [(number, rank, incident) for rank, own in zip(ranks, held, strict=True) for number, incident in own]
        explained = {number for number, _, incident in entries if incident.cause != "unknown"}
        # A rank that found nothing in a batch where another found a fault has only received that rank's values.
        faults: dict[Any, tuple[Incident, set[int]]] = {}
        for number, rank, incident in sorted(entries, key=lambda entry: entry[:2]):
            if incident.cause != "unknown" or number not in explained:
                key = incident.headline, incident.plan if incident.repaired else number
                faults.setdefault(key, (incident, set()))[1].add(rank)
        announced = []
        for incident, where in faults.values():
            located = replace(incident, details=(*incident.details, f"it arose {on_ranks(where)}"))
            announced.append(self._session.announce(located, self._batches.get(incident.headline)))
        self._held, self._batches = [], {}
        return announced

    def _stopped_by(self, errors: dict[int, str]) -> AmpGuardError:
        session = self._session
        line = f"the step raised {next(iter(errors.values()))} {on_ranks(errors)}"
        step, stage = session.trainer.global_step, session.stage
        return AmpGuardError(Incident(step=step, stage=stage, cause="unknown", action="raised", details=(line,)))


def _answering_first(count: float) -> contextlib.AbstractContextManager[None]:
    seen = itertools.count()
    return LocalCollectives(lambda: next(seen) < count).active()
