"""Which jumps of the loss bring more audits."""

import pytest

from lightning_amp_guard._guard.schedule import Rarities


@pytest.mark.parametrize(
    ("jumps", "audited"),
    [([20], range(21, 53)), ([300], []), ([200, 300, 400], []), ([300, 308, 316], range(309, 317))],
    ids=["early", "lone", "far apart", "recurring"],
)
def test_a_hunt_follows_early_and_recurring_jumps(jumps, audited):
    rarities, hunted = Rarities(), []
    for step in range(500):
        hunted += [step] * rarities.hunting
        rarities.after_step(odd=False, audited=rarities.hunting, jumped=step in jumps)
    assert hunted == list(audited)
