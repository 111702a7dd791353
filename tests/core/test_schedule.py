"""Which jumps of the loss bring more audits."""

import pytest

from lightning_amp_guard._run.schedule import ExtraAudits


@pytest.mark.parametrize(
    ("jumps", "audited"),
    [([20], range(21, 53)), ([300], []), ([200, 300, 400], []), ([300, 308, 316], range(309, 317))],
    ids=["early", "lone", "far apart", "recurring"],
)
def test_extra_audits_follow_early_and_recurring_jumps(jumps, audited):
    extra, seen = ExtraAudits(), []
    for step in range(500):
        seen += [step] * bool(extra.remaining)
        extra.after_step(anomalous=False, audited=bool(extra.remaining), jumped=step in jumps)
    assert seen == list(audited)
