"""Taking back promotions that no failure has called for, when a step runs out of memory under them."""

from __future__ import annotations

from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._plan import encode
from lightning_amp_guard._report.listener import log


def withdraw_precautions(guard: Guard, step: Step) -> bool:
    """Returns whether there were any, and the step can be redone without them. Several ranks could not agree on it."""
    if step.ranks.several or step.window is None or step.unreplayable or not guard.ledger.withdraw_precautions():
        return False
    guard.attachment.attach(guard.plan_for(step))
    log.warning(
        "amp-guard, step %d: out of memory, so what was moved to fp32 as a precaution goes back; the plan is now %s",
        guard.now,
        encode(guard.ledger.plan),
    )
    return True
