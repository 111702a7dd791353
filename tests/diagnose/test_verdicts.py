"""What `diagnose` finds, and how it says so."""

import inspect
import math
import pickle
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

from lightning_amp_guard import diagnose
from tests.diagnose.support import Net, batch
from tests.models import Apply


def only_incident(report):
    (incident,) = report.incidents
    return incident


def test_an_overflow():
    model = Net()
    report = diagnose(model, model.loss, batch(1e5))
    incident = only_incident(report)
    assert (incident.cause, incident.module, incident.op, incident.action) == ("overflow", "stem", "addmm", "reported")
    assert incident.source.endswith(f"support.py:{inspect.getsourcelines(Net.forward)[1] + 1}")
    assert report.plan == incident.plan == {"stem": torch.float32}
    assert 0 < report.half_flop_share < 1
    text = str(report)
    assert text.startswith("amp-guard: this step has 1 precision fault in fp16, and there is a fix\n")
    assert all(part in text for part in ("fp16 overflow in stem (Linear)", incident.source, "of FLOPs stay in fp16"))
    assert str(pickle.loads(pickle.dumps(report))) == text


FAULTS = {
    "hidden overflow": (lambda x: (x * 3e5).nan_to_num() / 3e5, "overflow", torch.float16),
    "lost digits": (lambda x: (x + 8192) - 8192, "rounding", torch.float16),
    "lost digits in bf16": (lambda x: (x + 512) - 512, "rounding", torch.bfloat16),
    "underflow in backward": (lambda x: x + (x * 0 + 1e-10).sqrt(), "underflow", torch.float16),
    "exception": (lambda x: x.masked_fill(x > 9, -1e9), "dtype", torch.float16),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_fault(name):
    function, cause, dtype = FAULTS[name]
    model = Net(Apply(function))
    report = diagnose(model, model.loss, batch(), dtype)
    assert (only_incident(report).cause, only_incident(report).module, report.sound) == (cause, "middle", True)


def test_a_finite_fault_behind_an_overflow():
    model = Net(Apply(FAULTS["lost digits"][0]))
    model.stem = nn.Sequential(model.stem, nn.LayerNorm(16), nn.Linear(16, 16))
    report = diagnose(model, model.loss, batch(1e5))
    assert report.plan.keys() == {"stem.0", "middle"}
    assert report.error < 0.01


def test_a_fault_that_only_the_loss_shows():
    model = Net()
    report = diagnose(model, lambda data: (model(data[0]).mean() + 4096) - 4096, batch())
    assert (only_incident(report).module, report.plan[""]) == ("", torch.float32)
    assert "its loss lay" in str(report)


@pytest.mark.parametrize(("gain", "faults"), [(1.0, 0), (1e5, 1)])
def test_a_step_that_rounding_swamps_is_called_neither_sound_nor_fixed(gain, faults):
    model = Net()
    target = model(batch(gain)[0]).detach() + 1e-5
    report = diagnose(model, lambda x: (model(x) - target).square().mean(), batch(gain)[0])
    assert len(report.incidents) == faults
    assert "too sensitive to rounding to be sure" in str(report).partition("\n")[0]


def test_inference_needs_no_loss():
    model = Net(Apply(lambda x: (x + 8192).argmin(1, keepdim=True) * torch.ones(16))).eval()
    with torch.inference_mode():
        report = diagnose(model, model, batch()[0])
    assert (only_incident(report).module, report.loss_scale) == ("middle", None)
    assert "forward only" in str(report)


def test_integer_outputs_are_compared():
    model = Net()
    assert "its integer outputs equal fp32's" in str(diagnose(model, lambda x: model(x).argmax(1), batch()[0]))
    assert "of its 32 integer outputs differ" in str(
        diagnose(model, lambda x: (model(x) * 300).float().long(), batch()[0])
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_looked_at_as_a_whole():
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    report = diagnose(model, model, batch(1e5)[0])
    assert (report.plan[""], report.sound) == (torch.float32, True)
    assert "wrap(your_step, torch.float32)" in report.fix
    exec(report.fix, names := {"model": model})
    assert names["model"] is model


def test_half_weights_are_no_fault_in_inference():
    model = Net().half()
    assert not diagnose(model, model, batch()[0]).incidents


def test_a_sound_step_lists_headroom_and_error():
    model = Net(nn.Sequential(Apply(lambda x: x * 4096), Apply(lambda x: (x / 4096 + 16) - 16)))
    report = diagnose(model, model.loss, batch())
    assert (report.incidents, report.plan, report.fix, report.sound) == ([], {}, "", True)
    peak = 4096 * model.norm(model.stem(batch()[0])).abs().max().item()
    assert next(iter(report.headroom.items())) == ("middle.0", pytest.approx(math.log2(65504 / peak), abs=0.01))
    assert report.errors["middle.1"] > 5 * report.errors["stem"] > 0
    assert f"Least headroom\n  {report.headroom['middle.0']:4.1f} bits  middle.0\n" in str(report)
    assert "Most error" in str(report)


def test_the_report_of_bf16_lists_no_headroom():
    model = Net()
    report = str(diagnose(model, model.loss, batch(), torch.bfloat16))
    assert "Most error" in report and "headroom" not in report


def test_a_mask_uses_up_no_headroom():
    model = Net(Apply(lambda x: x.masked_fill(x > 1, torch.finfo(x.dtype).min).softmax(-1)))
    assert min(diagnose(model, model.loss, batch()).headroom.values()) > 10


def test_a_loss_scale_that_has_to_come_down_is_no_fault():
    model = Net()
    report = diagnose(model, lambda data: 1000 * model.loss(data), batch())
    assert not report.incidents
    assert 1 < report.loss_scale < 2**10


@pytest.mark.parametrize("cause", ["data", "model"])
def test_precision_is_not_the_cause(cause):
    model = Net(Apply(torch.log) if cause == "model" else None)
    report = diagnose(model, model.loss, batch(math.nan if cause == "data" else 1))
    assert (only_incident(report).cause, report.plan, report.fix, report.sound) == (cause, {}, "", False)
    assert "precision is not the cause" in str(report).splitlines()[0]


def test_a_bug_goes_up_with_its_traceback():
    model = Net()
    with pytest.raises(RuntimeError, match="precision is not the cause: RuntimeError: mat1") as caught:
        diagnose(model, model, torch.ones(3, 5))
    assert "support.py" in str(pytest.ExceptionInfo.from_exception(caught.value.__cause__).traceback)


def test_a_fault_with_no_cure_gets_no_fix():
    model = Net()
    report = diagnose(model, model.loss, batch(1e5), never_promote=["stem"])
    assert (report.sound, report.fix) == (False, "")
    assert "never_promote" in str(report)


def test_the_wrong_model_is_pointed_out():
    assert "check that it is the model" in str(diagnose(Net(), Net().loss, batch()))


@pytest.mark.parametrize("gain", [1, 1e5])
def test_names_stay_text(gain):
    name = "<script>alert(1)</script> & '\"\x1b[2J\n"
    model = nn.ModuleDict({name: Net()})
    report = diagnose(model, model[name].loss, batch(gain))
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags <= {"div", "p", "strong", "pre", "code", "table", "tr", "td"}
    assert "<script>alert(1)</script> & " in "".join(texts)
    assert "\x1b" not in str(report)
    exec(report.fix, {"model": model})
    assert not diagnose(model, model[name].loss, batch(gain)).incidents


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("model", torch.sum, batch()), {}, "diagnose takes an nn.Module, or a dict of them"),
        ((Net(), batch()), {}, r"diagnose\(model, model, inputs\)"),
        ((Net(), torch.sum, batch(), torch.float32), {}, "dtype must be"),
        ((Net(), torch.sum, batch()), {"patience": 3}, "unexpected keyword argument 'patience'"),
        ((Net(), torch.sum, batch()), {"plan": ["stm"]}, "Did you mean 'stem'"),
        ((Net(), print, 1), {}, "returned None"),
        ((nn.LazyLinear(2), torch.sum, batch()), {}, "Run one batch through it first"),
        ((Net().to("meta"), torch.sum, batch()), {}, "this model is on meta"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        diagnose(*arguments, **options)


def test_every_piece_counts_if_fp32_fits_only_in_pieces():
    def step(data):
        inputs, weights = data
        outputs = model(inputs)
        if outputs.dtype == torch.float32 and len(inputs) > 4:
            raise torch.OutOfMemoryError("out of memory")
        return (outputs.float() * weights).square().mean()

    torch.manual_seed(0)
    model, only_the_first_half = nn.Linear(8, 1), (torch.arange(8) < 4).float()[:, None]
    report = diagnose(model, step, (torch.randn(8, 8), only_the_first_half), init_scale=256)
    assert report.sound
    assert 0 < report.error < 0.01
