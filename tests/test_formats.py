"""A sample of each current format. A later version must go on reading these."""

import json
from pathlib import Path

import torch

from lightning_amp_guard import GuardedPrecision, Plan
from lightning_amp_guard._incident import from_record
from tests.models import Regressor, batches, count_updates, fit

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_checkpoint_of_version_2_loads_whole_and_resumes():
    saved = torch.load(FIXTURES / "checkpoint_v2.ckpt", weights_only=True)["GuardedPrecision"]
    plugin = GuardedPrecision()
    plugin.load_state_dict(saved)
    assert plugin.state_dict() | {"limits": saved["limits"]} == saved  # Those come from the options of a run.
    trainer = fit(Regressor(), batches(hot=[3]), ckpt_path=FIXTURES / "checkpoint_v2.ckpt", max_epochs=2)
    assert list(trainer.precision_plugin.plan) == ["head", "stem"]
    assert count_updates(trainer) == [(15, 1)]


def test_a_plan_file_of_version_2(tmp_path):
    plan = Plan.load(FIXTURES / "plan_v2.json")
    assert plan == Plan({"stem": "float32", "head": "float32-strict"}) != Plan({"stem": "float32", "head": "float32"})
    plan.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == (FIXTURES / "plan_v2.json").read_text()


def test_an_incident_log_of_version_2():
    records = list(map(json.loads, (FIXTURES / "incidents_v2.jsonl").read_text().splitlines()))
    assert [str(from_record(record)) for record in records] == [record["message"] for record in records]
    assert [(record["cause"], record["dtype"]) for record in records] == [("overflow", "fp16"), ("data", "fp16")]
