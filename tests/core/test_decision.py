"""The decision on a step, and the plan that follows from promotions, with no model."""

import pytest
import torch

from lightning_amp_guard import Plan
from lightning_amp_guard._diagnosis.finding import (
    Harmless,
    OtherFault,
    PrecisionFault,
    Repair,
    ScaleTooHigh,
    Undiagnosed,
)
from lightning_amp_guard._plan.promotions import Promotion, build_plan
from lightning_amp_guard._run.decision import Apply, Raise, Redo, Skip, StepReport, decide
from lightning_amp_guard._run.progress import UpdateCount

REPAIR = Repair(plan=Plan({"stem": "fp32"}), scale=1.0, error=0.0, half_flop_share=0.9)
MENDABLE, BEYOND_REPAIR = PrecisionFault(cause="overflow", repair=REPAIR), PrecisionFault(cause="overflow")
ALL, ONE, NONE = frozenset({0, 1, 2}), frozenset({1}), frozenset()
NAN = StepReport("loss", parts=ALL, gradients_finite=False)
ONLY_LOSS = StepReport("loss", parts=ALL)
RAISED = StepReport("exception", error=RuntimeError())
OUTPUT = StepReport("output", "results")
MANUAL = StepReport("loss", "steps", parts=ALL, spoiled=True)


def data(bad_parts, **fields):
    return OtherFault(**{"cause": "data", "fp32_symptom": "loss", "bad_parts": bad_parts} | fields)


BUG = data(NONE, cause="model", fp32_symptom="exception")
CASES = {
    "a routine overflow backs off": (NAN._replace(symptom="gradient"), ScaleTooHigh(), Skip(back_off=True)),
    "a manual step has backed off itself": (MANUAL._replace(symptom="gradient"), ScaleTooHigh(), Skip()),
    "a repair is redone": (NAN, MENDABLE, Redo(REPAIR)),
    "so is an exception's": (RAISED, MENDABLE, Redo(REPAIR)),
    "and an evaluation batch's": (OUTPUT, MENDABLE, Redo(REPAIR)),
    "a buffer that is meant to be NaN": (NAN._replace(symptom="buffer"), Harmless(), Redo()),
    "no plan helps": (NAN, BEYOND_REPAIR, Skip("skipped")),
    "no plan helps, and the gradients are finite": (ONLY_LOSS, BEYOND_REPAIR, Apply("kept")),
    "no diagnosis": (NAN, Undiagnosed(), Skip("skipped")),
    "every part is bad": (NAN, data(ALL), Skip("skipped")),
    "one part is bad": (NAN, data(ONE), Redo(without=ONE)),
    "the others are then applied": (StepReport(parts=ALL, left_out=ONE), data(ONE), Apply("left out")),
    "unless they overflow": (NAN._replace(left_out=ONE), data(ONE), Skip("overflowed too", True, True)),
    "only the loss is bad": (ONLY_LOSS, data(NONE), Apply("kept")),
    "and there is no gradient": (ONLY_LOSS, data(NONE, any_gradient=False), Apply("kept", stalled=True)),
    "and the ranks spoiled the gradients": (NAN._replace(spoiled=True), data(NONE), Redo(without=NONE)),
    "divergence": (ONLY_LOSS, OtherFault(cause="divergence"), Skip("skipped")),
    "one optimizer's fault starves no other": (MANUAL, data(ONE), Redo(without=ONE)),
    "unless there is no redo": (MANUAL._replace(gradients_finite=False), Undiagnosed(), Skip("some steps")),
    "a manual step with no gradient stalls too": (
        MANUAL._replace(left_out=NONE),
        data(NONE, any_gradient=False),
        Apply("kept", stalled=True),
    ),
    "a step with no update": (StepReport("buffer", "state"), data(NONE), Skip("no update", only_damage=True)),
    "a step that only accumulates": (StepReport("loss", "gradients"), data(ALL), Apply()),
    "bad results stand": (OUTPUT, data(NONE, fp32_symptom="output"), Apply("results stand")),
    "masked targets": (OUTPUT._replace(may_be_meant=True), data(NONE, fp32_symptom="output"), Apply()),
    "a suspicion is dismissed": (StepReport(suspicious=True), Harmless(), Apply()),
    "or confirmed": (StepReport(suspicious=True), MENDABLE, Redo(REPAIR)),
    "or confirmed, with no repair": (StepReport(suspicious=True), BEYOND_REPAIR, Apply("unchanged")),
    "a bug goes up as it is": (RAISED, BUG, Raise()),
    "so does an exception that cannot be replayed": (RAISED, Undiagnosed(), Raise()),
    "bad data that raises is named": (RAISED, data(NONE, fp32_symptom="exception"), Raise("exception")),
}


def same(got, wanted):
    return (type(got), got) == (type(wanted), wanted)


@pytest.mark.parametrize("name", CASES)
def test_the_decision(name):
    report, finding, wanted = CASES[name]
    assert same(decide(report, finding, "repair", 4), wanted)


@pytest.mark.parametrize(
    ("report", "finding", "on_fault", "redos_left", "wanted"),
    [
        (NAN, MENDABLE, "warn", 4, Skip("skipped")),
        (NAN, MENDABLE, "raise", 4, Raise("stopped")),
        (NAN, MENDABLE, "repair", 0, Skip("skipped")),
        (RAISED, MENDABLE, "warn", 4, Raise("exception")),
        (RAISED, MENDABLE, "raise", 4, Raise("stopped")),
        (RAISED, BUG, "raise", 4, Raise()),
        (NAN, ScaleTooHigh(), "raise", 4, Skip(back_off=True)),
        (NAN, Harmless(), "repair", 0, Skip(back_off=True)),
    ],
)
def test_the_options_and_the_budget(report, finding, on_fault, redos_left, wanted):
    assert same(decide(report, finding, on_fault, redos_left), wanted)


def test_the_search_for_a_scale_neither_adds_to_a_stall_nor_ends_it():
    count = UpdateCount()
    for applied, stalled in [(True, False), (False, True), (False, None), (False, True)]:
        count.note(applied=applied, stalled=stalled)
    assert count == UpdateCount(applied=1, skipped=3, searching=1, stalled=2)
    count.note(applied=True, stalled=False)
    assert count.stalled == 0


@pytest.mark.parametrize(
    "plans",
    [
        [{"a": "fp32"}, {"a": "fp32", "b.c": "fp32"}],
        [{"": "fp32", "a": "fp16", "b": "fp16"}, {"": "fp32", "b": "fp16"}],
        [{"a.x": "fp32"}, {"a": "fp32", "a.x": "fp32", "a.y": "fp16"}],
        [{"a": "fp32", "a.x": "fp16"}, {"": "bf16", "a": "fp32", "a.x": "bf16"}, {"": "bf16", "a": "fp32"}],
    ],
    ids=str,
)
def test_promotions_add_up_to_the_plan_that_was_proved(plans):
    before, promotions = Plan(), []
    for after in map(Plan, plans):
        promotions.append(Promotion.from_record(Promotion.between(before, after, for_training=True).to_record()))
        assert build_plan(Plan(), promotions, training=True) == after
        before = after


def test_a_promotion_for_training_lowers_nothing_that_evaluation_or_a_pin_has_raised():
    evaluation = Promotion(Plan({"a": "fp32"}), for_training=False)
    training = Promotion(Plan({"": "fp32", "a": "fp16", "b": "fp16", "c": "fp16"}))
    pins = Plan({"c": "fp32"})
    assert build_plan(pins, [evaluation, training], training=True)["a"] == torch.float16
    assert build_plan(pins, [evaluation, training], training=False) == Plan({"": "fp32", "b": "fp16", "c": "fp32"})
