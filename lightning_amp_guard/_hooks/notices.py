"""Announcing what was found around the step, on all ranks alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._incident import AmpGuardError, Cause, Incident
from lightning_amp_guard._report.hook_wording import Remark, incident_of
from lightning_amp_guard._report.wording import on_ranks


class Notices:
    """A hook may run on one rank alone, so it can make no collective. There its incidents wait for `share`.

    `stage` gives the stage that is running.
    """

    def __init__(self, guard: Guard, group: Group, stage: Callable[[], str]) -> None:
        self._guard = guard
        self._group = group
        self._stage = stage
        self._held: list[Incident] = []

    def has_repaired(self, hook: Hook, cause: Cause) -> bool:
        """Whether this fault has been repaired before, in this run or in one that it resumes."""
        incidents = (*self._guard.ledger.incidents, *self._held)
        return any(known.op == hook.name and known.cause == cause and known.repaired for known in incidents)

    def tell(self, hook: Hook, remark: Remark, step: int | None = None) -> None:
        guard = self._guard
        incident = incident_of(
            remark,
            hook.name,
            hook.source,
            guard.options.on_fault,
            step=guard.now if step is None else step,
            stage=self._stage(),
        )
        if self._group.size > 1:
            self._held.append(incident)
        else:
            announce(guard, incident)

    def share(self) -> None:
        """Announce what any rank has found since the last call. A collective."""
        if self._group.size == 1:
            return
        held, self._held = self._held, []
        found: dict[tuple[object, ...], tuple[Incident, set[int]]] = {}
        for rank, own in enumerate(self._group.gather(held)):
            for incident in own:
                key = incident.op, incident.cause, incident.repaired or incident.step
                found.setdefault(key, (incident, set()))[1].add(rank)
        for incident, ranks in found.values():
            announce(self._guard, replace(incident, details=(*incident.details, f"it arose {on_ranks(ranks)}")))


def announce(guard: Guard, incident: Incident) -> None:
    guard.announce(incident)
    if incident.action == "raised":
        raise AmpGuardError(incident)
