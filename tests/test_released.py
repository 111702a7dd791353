"""What release 1baa1c2 wrote still opens. Every file here was written by that release."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from lightning_amp_guard import GuardedPrecision, Incident, Plan
from lightning_amp_guard.incident import from_record
from tests.models import QUIET, Regressor, batches, count_updates, guarded

FIXTURES = Path(__file__).parent / "fixtures"
PLAN = {"head": torch.float32, "stem": torch.float32}


@pytest.fixture
def pickles():
    return torch.load(FIXTURES / "pickles_v1.pt", weights_only=False)


def test_a_model_with_a_plan_and_sampling_hooks(pickles):
    model = pickles["model"]
    with torch.autocast("cpu", torch.float16):
        assert [layer(torch.ones(4)).dtype for layer in model] == [torch.float32, torch.float16]


def test_a_plan_incidents_and_an_error(pickles):
    assert type(pickles["plan"]) is Plan and pickles["plan"] == PLAN
    overflow, data = pickles["incidents"]
    assert type(overflow) is Incident and overflow.plan == PLAN
    assert str(overflow).startswith("amp-guard, step 3: fp16 overflow in stem (Linear), forward\n  addmm at")
    assert (pickles["error"].incident, pickles["error"].reason) == (data, "Stopped.")


def test_a_plugin_and_monitors_go_on_where_they_were():
    """Some libraries keep the Trainer's arguments among their hyperparameters, and so in their checkpoints."""
    saved = torch.load(FIXTURES / "pickled_plugin_v1.pt", weights_only=False)
    plugin, (scales, ranges, detector) = pickle.loads(pickle.dumps((saved["plugin"], saved["monitors"])))
    assert type(plugin) is GuardedPrecision and plugin.plan == PLAN and plugin.scaler.get_scale() == 512
    assert (scales.collapse_below, scales.skipped_updates, ranges.top_k, detector.on_fault) == (0.5, {0: 1}, 3, "warn")
    assert ranges.ranges["stem"].activation.peak > 1
    trainer = guarded(plugins=[plugin], callbacks=[scales, ranges, detector], **QUIET)
    trainer.fit(Regressor(), batches(hot=[3]))
    assert [incident.cause for incident in plugin.incidents] == ["overflow", "data"]
    assert count_updates(trainer) == [(15, 1)]


def test_the_state_of_a_checkpoint_migrates_whole():
    old = torch.load(FIXTURES / "checkpoint_v1.ckpt", weights_only=True)["GuardedPrecision"]
    plugin = GuardedPrecision()
    plugin.load_state_dict(old)
    new = plugin.state_dict()
    assert new["version"] == 2
    del old["audit"]["second_looks"]  # Audits no longer take any.
    old["incidents"] = [incident | {"dtype": "fp16"} for incident in old["incidents"]]
    assert {key: new[key] for key in old} == old | {"version": 2}


def test_a_version_1_plan_keeps_every_entry():
    old = torch.load(FIXTURES / "checkpoint_v1.ckpt", weights_only=True)["GuardedPrecision"]
    training = {"": "float32", "a": "float16", "a.b": "bfloat16", "c": "float32"}
    plugin = GuardedPrecision()
    plugin.load_state_dict(old | {"training_plan": training, "plan": training | {"a.d": "float32"}})
    assert (plugin.training_plan, plugin.plan) == (Plan(training), Plan(training | {"a.d": "float32"}))


def test_the_incident_log_and_the_plan_file():
    for record in map(json.loads, (FIXTURES / "incidents_v1.jsonl").read_text().splitlines()):
        assert str(from_record(record)) == record["message"]
    assert Plan.load(FIXTURES / "plan_v1.json")
