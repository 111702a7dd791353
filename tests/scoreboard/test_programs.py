"""The guard gets the right verdict on each program of the scoreboard."""

import pytest
import torch

from benchmarks.scoreboard import columns, programs
from benchmarks.scoreboard.runs import train
from benchmarks.scoreboard.tools import Fp32, Guard, Tool
from tests.models import assert_identical, is_finite

pytestmark = pytest.mark.long
NOT_PRECISION = {"data", "model", "divergence"}


def check_repaired(program, run, trainer):
    assert run.error is None
    assert columns.names_culprit(run, program)
    assert not {incident.cause for incident in trainer.precision_plugin.incidents} & NOT_PRECISION
    assert is_finite(trainer.model)
    assert columns.trains_like(run, train(program, Fp32())[0])


def check_not_precision(program, run, trainer):
    guard, stops = trainer.precision_plugin, getattr(program, "STOPS", False)
    assert guard.incidents and {incident.cause for incident in guard.incidents} <= NOT_PRECISION
    assert not guard.plan
    assert not program.CULPRIT or columns.names_culprit(run, program)
    assert is_finite(trainer.model)
    assert run.error == ("AmpGuardError" if stops else None)
    assert stops or run.final_loss < run.losses[0] / 2


def check_healthy(program, run, trainer):
    def left_by(run, trainer):
        optimizers = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
        return run.losses, trainer.model.state_dict(), optimizers, torch.get_rng_state()

    assert not columns.gives_signal(run)
    assert not trainer.precision_plugin.plan
    assert_identical(left_by(run, trainer), left_by(*train(program, Tool())))


@pytest.mark.parametrize("name", programs.NAMES)
def test_a_program_gets_its_verdict(name):
    program = programs.load(name)
    check = {"healthy": check_healthy, "not_precision": check_not_precision}.get(program.KIND, check_repaired)
    check(program, *train(program, Guard()))
