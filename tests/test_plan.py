"""Plans as values, as files, and applied in plain PyTorch."""

import copy
import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_amp_guard import AmpGuardError, Incident, Plan, cuda_numerics
from lightning_amp_guard._incident import from_record, to_record
from lightning_amp_guard._plan import merge
from tests.models import Apply, Evaluated, batches, guarded

FIXTURES = Path(__file__).parent / "fixtures"
PLAN = Plan({"": torch.float32, "stem": torch.float16, "head": torch.bfloat16})
TEXT = (FIXTURES / "plan_v1.json").read_text()


def test_a_plan_is_an_immutable_value():
    assert PLAN == dict(PLAN) == pickle.loads(pickle.dumps(PLAN))
    assert hash(PLAN) == hash(Plan(dict(reversed(list(PLAN.items())))))
    with pytest.raises(TypeError):
        PLAN["stem"] = torch.float32


def test_merging_gives_each_module_the_safer_dtype():
    assert merge(PLAN, {"stem.a": torch.float32}, {"": torch.bfloat16}) == Plan(
        {"": "fp32", "stem": "bf16", "stem.a": "fp32", "head": "bf16"}
    )


def test_the_file_is_that_of_version_1(tmp_path):
    PLAN.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == TEXT
    assert Plan.load(FIXTURES / "plan_v1.json") == PLAN


def test_a_model_s_folder_gives_the_plan_in_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"amp_guard_plan\.json"):
        Plan.load(tmp_path)
    PLAN.save(tmp_path / "amp_guard_plan.json")
    assert Plan.load(tmp_path) == PLAN


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace('"float32"', '" FP32"').replace('"float16"', '"torch.half"').encode(),
        TEXT.replace('"version": 1,', '"version": 1, "note": "from Zoë",').encode(),
    ],
    ids=["windows", "utf-16", "other spellings", "an extra key"],
)
def test_edited_files_load(content, tmp_path):
    (tmp_path / "plan.json").write_bytes(content)
    assert Plan.load(tmp_path / "plan.json") == PLAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[:40], "neither valid JSON"),
        ("", "neither valid JSON"),
        ('{"stem": "float32"}', "expected JSON such as"),
        (TEXT.replace('"version": 1', '"version": 3'), "version 3.*Upgrade"),
        (TEXT.replace('"version": 1,', ""), "no valid"),
        (TEXT.replace("bfloat16", "int8"), "'head' is given the dtype 'int8'"),
        (TEXT.replace('"head"', '"stem"'), "'stem' is given twice"),
        ("PK\x03\x04 cut", "cut short"),
    ],
)
def test_damaged_files_name_the_cause(content, message, tmp_path):
    (tmp_path / "plan.json").write_text(content)
    with pytest.raises(ValueError, match=f"plan.json: .*{message}"):
        Plan.load(tmp_path / "plan.json")


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_runs_no_code():
    torch.save({"GuardedPrecision": RunsCode()}, "trap.ckpt")
    with pytest.raises(ValueError, match="without running code"):
        Plan.load("trap.ckpt")
    assert not Path("ran").exists()


def test_a_checkpoint_of_another_precision_holds_no_plan():
    torch.save({"state_dict": {}}, "other.ckpt")
    with pytest.raises(ValueError, match="holds no plan"):
        Plan.load("other.ckpt")


def test_the_incident_log_of_version_1_reads_back():
    records = [json.loads(line) for line in (FIXTURES / "incidents_v1.jsonl").read_text().splitlines()]
    assert [str(from_record(record)) for record in records] == [record["message"] for record in records]
    assert [record["cause"] for record in records] == ["overflow", "data"]


def test_incidents_and_errors_survive_a_round_trip():
    incident = Incident(step=1, cause="overflow", action="promoted", plan=PLAN, details=("why",))
    assert from_record(json.loads(json.dumps(to_record(incident)))) == incident
    assert pickle.loads(pickle.dumps(AmpGuardError(incident, "reason"))).incident == incident


@pytest.fixture
def autocast():
    with cuda_numerics(), torch.autocast("cpu", torch.float16):
        yield


def test_an_unknown_module_is_named_and_nothing_is_attached():
    model = Evaluated()
    with pytest.raises(ValueError, match=r"'stme', which Evaluated does not have\. Did you mean 'stem'"):
        Plan({"head": "fp32", "stme": "fp32"}).apply(model)
    assert "forward" not in vars(model.head)


@pytest.mark.parametrize("entries", [["h*d", "st?m"], [nn.Linear], {nn.Linear: "fp16", "[hs]*": "fp32"}])
@pytest.mark.usefixtures("autocast")
def test_a_plan_takes_globs_and_classes(entries, tmp_path):
    Plan(entries).save(tmp_path / "plan.json")
    Plan.load(tmp_path / "plan.json").apply(model := Evaluated())
    assert model.stem(torch.ones(8)).dtype == model.head(torch.ones(16)).dtype == torch.float32
    assert Plan(entries).below("head", model) == Plan([""])


@pytest.mark.parametrize(
    "entries", ["stem", nn.Linear, ("st*", "head"), {"head": "fp16", "h*": "fp32", nn.Linear: "bf16"}]
)
def test_a_plan_selects_the_same_in_a_guarded_run(entries):
    (trainer := guarded({"plan": Plan(entries)})).predict(model := Evaluated(), batches(1))
    assert trainer.precision_plugin.plan == Plan(entries).below("", model) != Plan()


@pytest.mark.parametrize(("name", "hint"), [("Linear", "itself, nn.Linear,"), ("Apply", "itself, Apply,")])
def test_the_name_of_a_class_is_recognised(name, hint):
    with pytest.raises(ValueError, match=hint):
        guarded({"plan": [name]}).predict(Evaluated(Apply(abs)), batches(1))


@pytest.mark.parametrize(("path", "meant"), [("modle", "model"), ("encoder", "model.encoder")])
def test_below_refuses_a_near_miss(path, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        Plan(["model.encoder.3"]).below(path)


@pytest.mark.parametrize("path", ["model.decoder", "model.encoder.4", "model2", "critic"])
def test_below_takes_a_part_that_needs_no_repair(path, caplog):
    assert Plan().below(path) == Plan() and not caplog.text
    assert Plan(["model.encoder.3"]).below(path) == Plan()
    assert f"nothing below {path!r}. Its first entry is 'model.encoder.3'" in caplog.text


def test_below_checks_against_the_model():
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        Plan().below("haed", Evaluated())
    with pytest.raises(ValueError, match="Pass it to below"):
        Plan(["*.wo"]).below("net")


def test_apply_gives_the_numerics_of_the_guarded_run_and_can_be_undone():
    model, trainer, loader = Evaluated().eval(), guarded(), batches(1, hot=[0])
    (wanted,) = trainer.predict(model, loader)
    x = loader.dataset.tensors[0]
    with cuda_numerics(), torch.autocast("cpu", torch.float16):
        with trainer.precision_plugin.plan.apply(model):
            assert torch.equal(model(x), wanted)
        assert not model(x).isfinite().all()


@pytest.mark.usefixtures("autocast")
def test_the_innermost_entry_wins():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2))
    seen = []
    for layer in (model[0], *model[1], model[2]):
        layer.forward = lambda x, forward=layer.forward: seen.append((y := forward(x)).dtype) or y
    Plan({"": "fp32", "1": "fp16", "1.1": "bf16"}).apply(model)
    assert model(torch.ones(1, 2)).dtype == torch.float32
    assert seen == [torch.float32, torch.float16, torch.bfloat16, torch.float32]


def test_a_plan_does_not_switch_autocast_on():
    model, x = Evaluated().eval(), torch.randn(4, 8)
    wanted = model(x)
    PLAN.apply(model)
    assert torch.equal(model(x), wanted)


@pytest.mark.usefixtures("autocast")
def test_arguments_are_widened_inside_dataclasses_and_keep_their_identity():
    @dataclass(frozen=True)
    class Pair:
        query: torch.Tensor
        key: torch.Tensor

    model, x = Apply(lambda pair: (pair.query.dtype, pair.query is pair.key)), torch.ones(1).half()
    Plan({"": "fp32"}).apply(model)
    assert model(Pair(x, x)) == (torch.float32, True)


def test_half_weights_go_back_to_half():
    model = nn.Linear(2, 2).half()
    wanted = copy.deepcopy(model.state_dict())
    with Plan({"": "fp32"}).apply(model):
        assert model.weight.dtype == torch.float32
    torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)
