"""Readings of real steps, stored as plain data, with the verdict that each should get. The verdicts are model-labelled.

`python -m tests.suspects.record` runs the tests that are named here, and stores their readings again.
"""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._tracing.results import Result
from lightning_amp_guard._tracing.samples import Comparison

FILE = Path(__file__).parents[1] / "fixtures" / "readings.json"
FLAGS = [field.name for field in dataclasses.fields(Result) if field.type == "bool"]


class Step(NamedTuple):
    """The arguments of `Reading`, and that of its `suspects`."""

    results: list[Result]
    comparisons: list[Comparison]
    regrets: list[float]
    negligible: float


HELPS, NO_HELP = "backing off helps", "backing off does not help"

# The first reading of each test, and its verdict.
HEALTHY = {
    "test_fused_optimizer": [],
    "test_audits_leave_no_trace[saturated gate]": [],
    "test_audits_leave_no_trace[attention dropout]": [],
    "test_audits_leave_no_trace[rnn dropout]": [],
    "test_audits_leave_no_trace[spectral norm]": [],
    "test_audits_leave_no_trace[harmless overflow]": [],
    "test_kinks_in_a_gradient_penalty_raise_no_suspicion": [],
    "test_sound_steps_that_look_odd_raise_no_alarm[zero_by_construction-1e-08]": [],
    "test_sound_steps_that_look_odd_raise_no_alarm[hardest_triplets-1e-08]": [],
    "test_sound_steps_that_look_odd_raise_no_alarm[mean-1e-15]": [],
    "test_pixels_that_are_off_by_a_level_raise_no_alarm[fp16]": [],
    "test_pixels_that_are_off_by_a_level_raise_no_alarm[bf16]": [],
    "test_the_scale_search_calls_the_step_once": [HELPS],
    "test_a_program_gets_its_verdict[healthy_deep_batchnorm]": [HELPS],
}
_INDICES = "test_wrong_indices_are_blamed_on_the_module_that_chose_them"
_KINDS = "test_each_kind_of_fault_is_named_and_repaired"
FAULTY = {
    f"{_INDICES}[overflow behind argmin]": ["overflow at middle:mul"],
    f"{_INDICES}[tie behind argmin]": ["tie at middle:argmin"],
    f"{_INDICES}[tie behind topk]": ["tie at middle:topk"],
    f"{_INDICES}[tie behind argsort]": ["tie at middle:sort"],
    f"{_INDICES}[tie behind a draw]": ["drift at middle:_softmax"],
    f"{_INDICES}[rounding behind a cast]": ["tie at middle:_to_copy"],
    f"{_INDICES}[rounding behind a cast of few]": ["tie at middle:_to_copy"],
    f"{_INDICES}[rounding behind a cast to bytes]": ["drift at middle:sub, lost at add"],
    f"{_KINDS}[square overflows]": ["overflow at middle:mul", NO_HELP],
    f"{_KINDS}[epsilon underflows]": ["underflow at middle:add", NO_HELP],
    f"{_KINDS}[sqrt of zero]": [NO_HELP],
    f"{_KINDS}[masked row]": ["singular at middle:_softmax", NO_HELP],
    f"{_KINDS}[clamp hides overflow]": ["overflow at middle:mul", NO_HELP],
    f"{_KINDS}[lost digits]": ["drift at middle:sub, lost at add"],
    "test_each_kind_of_fault[hidden overflow]": ["overflow at middle:mul", NO_HELP],
    "test_rounding_that_shows_only_in_a_later_op[a threshold]": ["tie at middle:gt"],
    "test_rounding_that_shows_only_in_a_later_op[ties for the maximum]": ["tie at middle:eq"],
    "test_rounding_that_shows_only_in_a_later_op[a list of results]": ["drift at middle:sub, lost at add"],
    "test_an_overflow_that_the_step_tests_for_and_replaces": ["overflow at middle:mul"],
    "test_an_overflow_in_one_row_that_a_norm_turns_into_zeros": ["overflow at middle:mul"],
    "test_a_fault_that_only_reaches_a_python_number": ["drift at middle:sub, lost at add"],
    "test_a_fault_in_one_column_that_is_broadcast_into_a_buffer": ["drift at :_to_copy, lost at sub"],
    "test_shadows_last_through_the_composite_ops_of_inference_mode": ["drift at pick.1:_softmax"],
    "test_a_silent_fault_that_also_overflows_the_gradients_is_no_routine_overflow": [
        "drift at middle:index_add_",
        NO_HELP,
    ],
    "test_rounding_that_spoils_only_a_small_term_of_the_loss[16384]": [
        "drift at shift:sub, lost at add, only in gradients"
    ],
    "test_rounding_is_blamed_on_its_module_when_the_step_magnifies_it": ["drift at :sub, lost at add"],
    "test_collisions_and_ratios_are_repaired_at_once[Positions]": ["tie at middle:_to_copy"],
    "test_collisions_and_ratios_are_repaired_at_once[<lambda>]": ["drift at middle:exp, lost at _to_copy"],
    "test_the_rounding_of_a_weight_is_found_at_any_depth[0]": ["drift at middle.0:sub, lost at addmm"],
    "test_an_index_that_rounds_out_of_range_is_blamed_on_the_cast": ["tie at middle:_to_copy, lost at _to_copy"],
    "test_gradients_that_underflow_get_a_higher_loss_scale_and_no_fp32": ["underflow at net.2:_to_copy"],
    "test_lost_digits_are_blamed_on_the_layer_that_lost_them": ["drift at norm:native_batch_norm"],
    "test_a_bad_batch_is_skipped_its_damage_undone_and_its_recurrence_counted": [NO_HELP],
}
# Gradients vanish at an optimum, so their relative error passes any threshold on the way there. Replays decide these.
AT_AN_OPTIMUM = {
    "test_rounding_at_an_optimum_is_not_repaired": ["drift at :mse_loss_backward, only in gradients"],
    "test_a_student_that_equals_its_teacher_is_no_fault[1]": [
        "drift at :_log_softmax_backward_data, only in gradients"
    ],
    "test_a_step_that_rounding_swamps_is_not_called_sound": ["drift at :sub, only in gradients"],
}
VERDICTS = HEALTHY | FAULTY | AT_AN_OPTIMUM


def save(steps):
    """Write one line for each result. Numbers keep four digits, and a source only its file's name and its line."""
    blocks = []
    for name, step in steps.items():
        rows = ",\n".join(json.dumps(_row(result, step), separators=(",", ":")) for result in step.results)
        blocks.append(f'{json.dumps(name)}: {{"negligible": "{step.negligible}", "results": [\n{rows}\n]}}')
    FILE.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")


def _row(result, step):
    site = result.site._replace(source=result.site.source and Path(result.site.source).name)
    is_compared = result.kind in ("values", "integer", "number")
    numbers = step.comparisons[result.index] if is_compared else [step.regrets[result.index]]
    return [
        site,
        result.kind,
        str(result.dtype).removeprefix("torch."),
        result.size,
        [parent.order for parent in result.parents],
        " ".join(flag for flag in FLAGS if getattr(result, flag)),
        " ".join(f"{number:.4g}" for number in numbers),  # As text, since JSON has no NaN or inf.
    ]


def load():
    """Return the stored steps by the name of their test."""
    return {name: _step(**entry) for name, entry in json.loads(FILE.read_text(encoding="utf-8")).items()}


def _step(negligible, results):
    step = Step([], [], [], float(negligible))
    for site, kind, dtype, size, parents, flags, numbers in results:
        add_result(step, Site(*site), kind, getattr(torch, dtype), size, parents, flags, map(float, numbers.split()))
    return step


def add_result(step, site, kind, dtype, size, parents, flags, numbers):
    """Append a result. `parents` are places in the step, and `flags` names the fields that are true."""
    if kind in ("values", "integer", "number"):
        index = len(step.comparisons)
        step.comparisons.append(Comparison(*numbers))
    else:
        index = len(step.regrets)
        step.regrets.extend(numbers)
    inputs = [step.results[parent] for parent in parents]
    facts = dict.fromkeys(FLAGS, False) | dict.fromkeys(flags.split(), True)
    step.results.append(Result(site, len(step.results), kind, index, dtype, size, inputs, feeders=(), **facts))
