"""Evaluation on several ranks, which need not have the same number of batches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.trainer.evaluation import TrainerEvaluation
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._report.wording import on_ranks

_INEXACT = "this batch's results are not exact: the step's collectives were over, so the redo answered them locally"
_Held = list[tuple[int, Incident]]


class SharedEvaluation(TrainerEvaluation):
    """Each rank repairs its own batches and holds its incidents back. They are shared when the loop ends.

    A sharded model runs every batch on all ranks at once, so there they diagnose and redo it together.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._number = 0
        self._causes: list[str] = []
        self._held: _Held = []
        self._batches: dict[str, Any] = {}
        self._error: Exception | None = None
        self._is_quiet = False
        """Whether this loop's last step went through without a collective."""

    def __call__(self, *arguments: Any) -> Any:
        self._number, self._causes = self._number + 1, []
        self.ranks.wrapper.before_step(training=False)
        try:
            self.run(arguments)
            if self.runs.made and self._causes == ["unknown"] and self.guard.options.on_fault == "repair":
                self._redo_without_others()
        except Exception as error:
            if self.ranks.sharded and not self.runs.finished:
                raise
            if isinstance(error, AmpGuardError) and self.runs.finished:
                self._error = self._error or error  # The others may yet need this rank's collectives.
            elif is_final(error) and not isinstance(error, AmpGuardError):
                raise
            elif self._is_quiet and not self.runs.made and private.has_one_loader(self.model.trainer):
                self._error = error
                raise StopIteration from None  # Lightning then ends the loop, where the others are told.
            else:
                self._announce([(self.ranks.group.rank, self._held)])
                raise
        self._is_quiet = not self.runs.made
        return self.take_output()

    def _redo_without_others(self) -> None:
        """The step is sound in a replay, so the bad values came in through a collective."""
        if self.window is not None and not self.unreplayable:
            self.redo(None)
            number, incident = self._held.pop()
            self._held.append((number, replace(incident, details=(*incident.details[:-1], _INEXACT))))

    def holds(self, incident: Incident, batch: Any) -> bool:
        if self.runs.made and incident.repaired:
            incident = replace(incident, details=(*incident.details, _INEXACT))
        self._causes.append(incident.cause)
        if self.failed_here:
            self._held.append((self._number, incident))
            self._batches.setdefault(incident.headline, batch)
        return True

    def share(self) -> None:
        """Leave all ranks with one plan and the same incidents, or stop them all. A collective, at the loop's end."""
        guard, ledger = self.guard, self.guard.ledger
        error, self._error, self._is_quiet, self._number = self._error, None, False, 0
        text = None if error is None or isinstance(error, AmpGuardError) else repr(error)[:300]
        promotions, held, texts = zip(*self.ranks.group.gather((ledger.promotions, self._held, text)), strict=True)
        if any(own != promotions[0] for own in promotions):
            ledger.promotions = []
            ledger.promote(*(promotion for own in promotions for promotion in own))
            guard.prepare(self)  # DDP can broadcast only buffers that have the same dtype everywhere.
        incidents = self._announce(enumerate(held))
        if error is not None and text:
            raise error
        if errors := {rank: text for rank, text in enumerate(texts) if text}:
            raise self.stopped_by(errors)
        for incident in incidents:
            if incident.action == "raised":
                raise AmpGuardError(incident)

    def _announce(self, held: Iterable[tuple[int, _Held]]) -> list[Incident]:
        """Announce the incidents that each rank has held back, one for each fault however many ranks met it."""
        entries = [(number, rank, incident) for rank, own in held for number, incident in own]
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
            announced.append(self.guard.announce(located, self._batches.get(incident.headline)))
        self._held, self._batches = [], {}
        return announced
