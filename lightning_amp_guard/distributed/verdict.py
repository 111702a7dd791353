"""Bringing all ranks to one verdict on a failed training step."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.diagnosis.failure import undiagnosed
from lightning_amp_guard.diagnosis.finding import Finding
from lightning_amp_guard.distributed.findings import combine, on_ranks
from lightning_amp_guard.guard.guard import Session
from lightning_amp_guard.incident import AmpGuardError
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.replay.replayer import Step
from lightning_amp_guard.rollback.health import Symptom
from lightning_amp_guard.rollback.window import Window

_WORST_FIRST: tuple[Symptom, ...] = ("exception", "loss", "buffer", "gradient")


def shared_verdict(
    session: Session, window: Window | None, step: Step, symptoms: Sequence[Symptom], *, repair: bool
) -> Finding:
    """The finding that every rank acts on. If a step raised and there is no repair, every rank raises."""
    ranks = session.ranks
    if not ranks.several:
        return session.diagnose(window, step, symptoms[0], repair=repair)
    raised, ranks.raised = ranks.raised, None
    worst = min(symptoms, key=_WORST_FIRST.index)
    if worst == "exception":
        ranks.wrapper.start_over()
    unrecorded = [rank for rank, missing in enumerate(ranks.gather(window is None)) if missing]
    if unrecorded:  # That rank could not redo the step with the others.
        finding = undiagnosed(worst, ReplayError(f"it could not be recorded {on_ranks(unrecorded)}"))
    else:
        finding = _diagnose(session, raised.window if raised else window, step, symptoms, repair)
    if worst != "exception" or session.will_repair(finding):
        return finding

    errors = {rank: text for rank, text in enumerate(ranks.gather(raised and repr(raised.error)[:300])) if text}
    batch = window.arguments(-1)[0] if window else None
    reason = f"The step raised {next(iter(errors.values()))} {on_ranks(errors)}."
    if finding.explains_exception:
        incident = session.give_up(finding, "reported", "the exception goes up", batch)
    elif raised and len(errors) == len(symptoms):
        raise raised.error
    else:
        incident = session.report(finding, "raised", ("the exception goes up, and every rank stops",), batch)
    raise raised.error if raised else AmpGuardError(incident, reason)


def _diagnose(
    session: Session, window: Window | None, step: Step, symptoms: Sequence[Symptom], repair: bool
) -> Finding:
    ranks = session.ranks
    worst = min(symptoms, key=_WORST_FIRST.index)
    if not ranks.together:
        answered = ranks.answered
        own = session.diagnose(window, step, symptoms[session.trainer.global_rank], repair=repair)
        results = ranks.gather((own, ranks.answered > answered))
        finding = combine({rank: finding for rank, (finding, _) in enumerate(results)})
        # Made-up answers to the step's collectives can hide a fault, or cause one. A repair has proved itself.
        in_doubt = any(guessed for _, guessed in results) and finding.cause not in (None, "data") and not finding.repair
        if not in_doubt or worst == "exception":
            return finding
    elif worst == "exception" and set(symptoms) != {"exception"}:
        return undiagnosed(
            worst, ReplayError("the model is sharded, and a replay that raises on some ranks would hang")
        )
    with patched(ranks, together=True):
        finding = session.diagnose(window, step, worst, repair=repair)
    failed = [rank for rank, symptom in enumerate(symptoms) if symptom != "gradient"]
    return ranks.locate(finding, failed)
