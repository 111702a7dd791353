"""The rules for suspects, on stored and made-up readings. No model runs here."""

import pytest

from lightning_amp_guard._tracing import rules, thresholds
from lightning_amp_guard._tracing.suspects import Reading, Screen
from tests.suspects import built, stored

STORED = stored.load()
CASES = built.STEPS | {name: (STORED[name], wanted) for name, wanted in stored.VERDICTS.items()}
TABLES = {name: table for name, table in vars(rules).items() if isinstance(table, rules.Table)}
THRESHOLDS = [name for name, value in vars(thresholds).items() if name.isupper() and isinstance(value, int | float)]
MARGIN = 1.5
# The ratio of two rounded log-probabilities is a fault, and in bf16 its error is below 0.3.
NARROWER = {("WRONG", "higher"): 1.25}


def read(step):
    return Reading(step.results, step.comparisons, step.regrets)


def verdict(step):
    """The suspects of a step in words, and then whether a lower loss scale would help, if that is known."""
    reading, lines = read(step), []
    for event, _, only_gradients in reading.suspects(step.negligible):
        parts = [f"{event.kind} at {event.site.module}:{event.site.op}"]
        if event.lost_at:
            parts.append(f"lost at {event.lost_at.op}")
        if only_gradients:
            parts.append("only in gradients")
        lines.append(", ".join(parts))
    if (helps := reading.backing_off_helps()) is not None:
        lines.append(stored.HELPS if helps else stored.NO_HELP)
    return lines


def misjudged(names):
    return (name for name in names if verdict(CASES[name][0]) != CASES[name][1])


@pytest.mark.parametrize("name", CASES)
def test_a_reading_gets_its_verdict(name):
    step, wanted = CASES[name]
    assert verdict(step) == wanted


@pytest.mark.parametrize(("table", "name"), [(table, rule.name) for table in TABLES for rule in TABLES[table].rules])
def test_a_rule_is_needed(table, name, monkeypatch):
    monkeypatch.setattr(TABLES[table], "rules", [rule for rule in TABLES[table].rules if rule.name != name])
    assert any(misjudged(CASES))


@pytest.mark.parametrize("way", ["lower", "higher"])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_threshold_has_a_margin_on_real_steps(name, way, monkeypatch):
    value, margin = getattr(thresholds, name), NARROWER.get((name, way), MARGIN)
    monkeypatch.setattr(thresholds, name, value * margin if way == "higher" else value / margin)
    assert list(misjudged(stored.HEALTHY | stored.FAULTY)) == []
    # These have no margin. They may come and go, but must keep the excuse that replays allow them.
    for step in map(STORED.get, stored.AT_AN_OPTIMUM):
        assert all(suspect.only_gradients for suspect in read(step).suspects(step.negligible))


@pytest.mark.parametrize("name", [name for name in THRESHOLDS if name != "GROWTH"])
def test_a_threshold_is_needed(name, monkeypatch):
    def matters(value):
        monkeypatch.setattr(thresholds, name, value)
        return any(misjudged(CASES))

    assert matters(1e-30) or matters(1e30)


@pytest.mark.parametrize(("growth", "counts"), [(1, False), (2, False), (4.5, True)])
def test_a_dismissed_suspect_counts_again_once_it_has_grown(growth, counts):
    reading = read(built.STEPS["rounding feeds a matmul"][0])
    (suspect,) = reading.suspects()
    screen = Screen(dismissed={suspect.event.site: suspect.size / growth})
    assert bool(screen.suspects(reading, 1.0)) == counts


@pytest.mark.parametrize(("scale", "counts"), [(1.0, True), (1024.0, False)])
def test_what_is_negligible_follows_the_loss_scale(scale, counts):
    step, _ = built.STEPS["a small gradient that Adam follows is flushed"]
    assert bool(Screen(step.negligible).suspects(read(step), scale)) == counts
