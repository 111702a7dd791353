"""Which jumps of the loss bring more audits."""

import pytest

from lightning_amp_guard._run.schedule import Schedule


@pytest.mark.parametrize(
    ("jumps", "audited"),
    [([20], range(21, 53)), ([300], []), ([200, 300, 400], []), ([300, 308, 316], range(309, 317))],
    ids=["early", "lone", "far apart", "recurring"],
)
def test_extra_audits_follow_early_and_recurring_jumps(jumps, audited):
    schedule, seen = Schedule(), []
    for step in range(500):
        seen += [step] * bool(schedule.extra)
        schedule.after_step(audited=bool(schedule.extra), jumped=step in jumps)
    assert seen == list(audited)
