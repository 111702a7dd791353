"""The scoreboard's command, its tables, and the rule of each column."""

import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks.scoreboard import columns, command, programs
from benchmarks.scoreboard.runs import Run, train
from benchmarks.scoreboard.tools import DebugUnderflowOverflow, DetectAnomaly, StockBf16, StockFp16

FAULT = SimpleNamespace(KIND="overflow", CULPRIT=("body.block",), FIX=("stem",))


def ending_at(loss, **fields):
    return Run([11.0] + [loss] * 10, **fields)


@pytest.mark.parametrize(
    ("run", "signal"),
    [
        (Run([1.0, 1e9], val_loss=1e9, scale=1.0), False),
        (Run([math.inf, 1.0]), True),
        (Run([1.0], val_loss=math.nan), True),
        (Run([1.0], scale=0.0), True),
        (Run(error="ValueError"), True),
        (Run([1.0], reports=[None]), True),
    ],
)
def test_what_is_a_signal(run, signal):
    assert columns.gives_signal(run) is signal


@pytest.mark.parametrize(
    ("module", "counts"),
    [(module, True) for module in ("body.block", "body.block.0", "body", "stem")]
    + [(module, False) for module in ("body.block2", "body.other", "head", "", None)],
)
def test_what_names_a_culprit(module, counts):
    assert columns.names_culprit(Run(reports=[module]), FAULT) is counts
    assert columns.names_culprit(Run(traced={module}), FAULT) is counts


@pytest.mark.parametrize(
    ("run", "alike"),
    [
        (ending_at(1.44, val_loss=2.69), True),
        (ending_at(1.46, val_loss=2.0), False),
        (ending_at(0.54, val_loss=2.0), False),
        (ending_at(1.0, val_loss=2.71), False),
        (ending_at(1.0), False),
        (ending_at(math.nan, val_loss=2.0), False),
        (ending_at(1.0, val_loss=2.0, error="ValueError"), False),
    ],
)
def test_what_trains_like_fp32(run, alike):
    assert columns.trains_like(run, ending_at(1.0, val_loss=2.0)) is alike


def test_a_silent_fault_counts_as_missed_and_one_that_does_not_occur_does_not():
    fp32 = ending_at(1.0)
    missed = {columns.NOTICED: False, columns.NAMED: False, columns.LIKE_FP32: False}
    assert columns.judge(FAULT, ending_at(5.0), fp32) == missed
    assert columns.judge(FAULT, fp32, fp32) == {columns.LIKE_FP32: True}


@pytest.mark.parametrize(
    ("name", "tool", "reports", "traced"),
    [
        ("masked_fill_constant", StockFp16, [], {"pool"}),
        ("recompute_in_backward_dtype", StockFp16, [], {"block"}),  # By a helper of its class.
        ("half_weights_lstm", StockFp16, [], set()),
        ("sqrt_eps_underflow_in_backward", DetectAnomaly, [], {"pool"}),  # By the forward traceback.
        ("minmax_eps_underflow", DetectAnomaly, [], {""}),  # It meets the NaN in the loss first.
        ("late_onset_overflow", DebugUnderflowOverflow, ["trunk.4"], {"trunk"}),
        ("bert_span_loss", DebugUnderflowOverflow, ["span_head"], {""}),  # That module takes a boolean mask.
    ],
)
def test_what_a_peers_output_points_at(name, tool, reports, traced):
    run, _ = train(programs.load(name), tool())
    assert run.error and (run.reports, run.traced) == (reports, traced)


def test_casts_by_hand_follow_the_dtype_that_is_tried():
    _, trainer = train(programs.load("hook_samples_outside_autocast"), StockBf16())
    assert trainer.model.text_encoder[1].weight.dtype == torch.bfloat16
    assert trainer.model.generator[0].weight.dtype == torch.float32
    assert train(programs.load("timestep_rounds_past_schedule"), StockFp16())[0].error is None


@pytest.mark.long
def test_the_command_prints_a_row_for_each_tool_and_for_each_program(capsys):
    command.main(["minmax_eps_underflow", "healthy_scaler_calibration", "--by-program", "--processes", "1"])
    by_tool, by_program = (table.splitlines() for table in capsys.readouterr().out.split("\n\n"))
    assert by_tool == [
        "| Tool | Faults noticed | Culprits named | Train like fp32 | False alarms | Other faults noticed |",
        "| --- | --- | --- | --- | --- | --- |",
        "| stock fp16 | 1 of 1 | 0 of 1 | 0 of 1 | 0 of 1 | 0 of 0 |",
        "| stock bf16 | 0 of 0 | 0 of 0 | 1 of 1 | 0 of 1 | 0 of 0 |",
        "| `detect_anomaly` | 1 of 1 | 0 of 1 | 0 of 1 | 1 of 1 | 0 of 0 |",
        "| `DebugUnderflowOverflow` | 1 of 1 | 1 of 1 | 0 of 1 | 0 of 1 | 0 of 0 |",
        "| the guard | 1 of 1 | 1 of 1 | 1 of 1 | 0 of 1 | 0 of 0 |",
    ]
    _, _, faulty, healthy = by_program
    assert faulty.startswith("| `minmax_eps_underflow` | underflow | 0.00")
    assert faulty.endswith(", noticed, named, like fp32 |")
    assert "| RuntimeError, false alarm |" in healthy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vqvae_ema"], "no program is called 'vqvae_ema'. Did you mean vqvae_ema_codebook?"),
        (["?"], "There are: additive_mask_fully_masked_row, "),
        (["--processes", "0"], "at least 1"),
    ],
)
def test_a_wrong_argument_gets_a_clear_error(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err
