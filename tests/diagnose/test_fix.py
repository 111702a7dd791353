"""The lines that a report ends with cure the fault under plain autocast."""

import copy
import functools
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import cuda_numerics, diagnose
from tests.diagnose.support import Net, batch, gradients, is_close
from tests.models import Apply

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def paste(report, **names):
    """Run what follows the last heading of the printed report."""
    code = str(report).rpartition("keep your autocast:\n\n")[2]
    assert code == report.fix
    assert "lightning_amp_guard" not in code
    exec(code, names)
    return names


def cured(model, data, dtype=FP16, **options):
    """The report on a faulty model, having shown that its fix cures it."""
    wanted = gradients(wide := copy.deepcopy(model).float(), wide.loss, data)
    assert not is_close(gradients(model, model.loss, data, dtype, 256), wanted)
    report = diagnose(model, model.loss, data, dtype, **options)
    paste(report, model=model)
    assert is_close(gradients(model, model.loss, data, dtype, 256), wanted)
    return report


def output_dtypes(model, data, dtype=FP16):
    """The dtype in which each linear layer computes."""
    seen = {}

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            if function is F.linear:
                seen[next(name for name, weight in model.named_parameters() if weight is args[1])] = output.dtype
            return output

    with cuda_numerics(), torch.autocast("cpu", dtype), Spy():
        model.loss(data)
    return {name.removesuffix(".weight"): dtype for name, dtype in seen.items()}


class Scoring(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        h = self.project(x) * 300
        return x + (h @ h.T / 1e6).softmax(-1) @ x


def test_an_overflow_in_a_layer():
    model = Net()
    assert cured(model, batch(1e5)).plan == {"stem": FP32}
    assert output_dtypes(model, batch(1e5)) == {"stem": FP32, "head": FP16}


def test_a_modules_own_code_with_its_children_left_in_16_bits():
    model = Net(Scoring())
    assert cured(model, batch()).plan == {"middle": FP32, "middle.project": FP16}
    assert set(output_dtypes(model, batch()).values()) == {FP16}


def test_frozen_half_weights():
    model = Net()
    model.stem.half().requires_grad_(False)
    cured(model, batch(1e5))
    assert model.stem.weight.dtype == FP32


def test_a_switch_to_bf16():
    model = Net()
    assert cured(model, batch(1e5), allow_bf16=True).plan == {"": BF16}
    assert set(output_dtypes(model, batch(1e5)).values()) == {BF16}


def test_rounding_in_bf16():
    assert cured(Net(Apply(lambda x: (x + 512) - 512)), batch(), BF16).plan == {"middle": FP32}


class Codec(nn.Module):
    """It is entered by another method than `forward`, with its tensors in containers that it edits."""

    def encode(self, state):
        (x,) = state["inputs"]
        state["code"] = (x * 300) * (x * 300) / 9e4


class Coded(Net):
    def forward(self, x):
        self.middle.encode(state := {"inputs": (self.stem(x),)})
        return self.head(state["code"])


def test_another_method_than_forward_with_containers():
    model = Coded(Codec())
    model.norm.requires_grad_(False)
    assert "module.encode = " in cured(model, batch()).fix


def test_the_functions_own_code():
    model = Net()

    def squared(data):
        return ((model(data[0]) * 1e3) * (model(data[0]) * 1e3)).mean().log()

    wanted = gradients(model, squared, batch())
    assert not is_close(gradients(model, squared, batch(), FP16, 256), wanted)
    fixed = paste(diagnose(model, squared, batch()), model=model, squared=squared)["squared"]
    assert is_close(gradients(model, fixed, batch(), FP16, 256), wanted)


@pytest.mark.parametrize("make", [lambda f: lambda data: f(data), functools.partial, lambda f: Apply(f).forward])
def test_a_step_of_any_kind(make):
    model = Net()

    def squared(data):
        return ((model(data[0]) * 1e3) * (model(data[0]) * 1e3)).mean().log()

    wanted, held = gradients(model, squared, batch()), make(squared)
    fixed = paste(diagnose(model, held, batch()), model=model, held=held)["held"]
    assert is_close(gradients(model, fixed, batch(), FP16, 256), wanted)
    model = Net()
    report = diagnose(model, make(squared), batch())
    assert "wrap(your_step, torch.float32)" in report.fix
    fixed = paste(report, model=model)["wrap"](make(squared), FP32)
    assert is_close(gradients(model, fixed, batch(), FP16, 256), wanted)


def test_the_family_of_a_promoted_module_is_named_with_its_cost():
    blocks = [nn.Sequential(OrderedDict(out=nn.Linear(16, 16), norm=nn.LayerNorm(16))) for _ in range(3)]
    blocks[1].out.weight.data *= 1e5
    model = Net(nn.Sequential(*blocks))
    report = diagnose(model, model.loss, batch())
    assert report.plan == {"middle.1.out": FP32}
    whole = diagnose(model, model.loss, batch(), plan=["*.out"])
    cost = report.half_flop_share - whole.half_flop_share
    assert f"1 of the 3 modules '*.out' moved; that glob in plan= takes them all, for {cost:.0%} more" in str(report)


def test_no_plan_is_offered_for_a_step_that_it_leaves_unsound(monkeypatch):
    monkeypatch.setattr("lightning_amp_guard._frontends.diagnose.search.MOST_REDOS", 0)  # No round is left to check it.
    model = Net()
    report = diagnose(model, model.loss, batch(1e5))
    assert not (report.sound or report.plan or report.fix or report.incidents[0].plan)
    assert "no plan is offered" in str(report)


def test_gradients_that_need_a_higher_loss_scale():
    model = Net()

    def faint(data):
        return model.loss(data) * 1e-7

    wanted = gradients(model, faint, batch())
    assert not is_close(gradients(model, faint, batch(), FP16), wanted)
    scaler = paste(diagnose(model, faint, batch(), init_scale=1), model=model)["scaler"]
    assert is_close(gradients(model, faint, batch(), FP16, scaler.get_scale()), wanted)


def test_trainable_half_weights():
    def update():
        scaler, optimizer = torch.amp.GradScaler("cpu", 256), torch.optim.SGD(model.parameters())
        with cuda_numerics(), torch.autocast("cpu", FP16):
            scaler.scale(model.loss(batch())).backward()
        scaler.step(optimizer)

    model = Net().half()
    with pytest.raises(ValueError, match="unscale FP16"):
        update()
    paste(diagnose(model, model.loss, batch()), model=model)
    update()


@pytest.mark.parametrize(
    ("variables", "given"),
    [
        (lambda net: {"net": net, "model": "t5-small"}, "net"),
        (lambda net: {"module": net}, "module"),
        (lambda net: {"model": nn.Sequential(net)}, "model[0]"),
        (lambda net: {"parts": {"net": net}}, "parts"),
        (lambda net: {"net": net}, "{'generator': net}"),
    ],
    ids=["another name", "a common name", "a part", "a dict", "an inline dict"],
)
def test_the_fix_names_the_model_as_the_user_does(variables, given):
    net = Net()
    wanted, names = gradients(net, net.loss, batch(1e5)), variables(net)
    scope = names | {"__name__": "script", "diagnose": diagnose, "step": net.loss, "data": batch(1e5)}
    pasted = paste(eval(f"diagnose({given}, step, data)", scope), **names)
    assert all(pasted[name] is value for name, value in names.items())
    assert is_close(gradients(net, net.loss, batch(1e5), FP16, 256), wanted)


def test_the_fix_says_what_it_calls_a_model_that_is_in_no_variable():
    held = [Net()]
    report = diagnose(held[0], held[0].loss, batch(1e5))
    assert report.fix.startswith("# Here `model` stands for")
    paste(report, model=held[0])
    assert gradients(held[0], held[0].loss, batch(1e5), FP16, 256).isfinite().all()


def test_a_cast_of_the_users_own_is_named_for_them_to_remove():
    model = Net(Apply(lambda x: (x.float() * 1e5).half() / 1e5))
    report = diagnose(model, model.loss, batch())
    assert "your code asks for 16 bits at" in str(report)
    assert '# Edit "middle" too' in report.fix


def test_a_copy_of_the_fixed_model_has_its_own_weights():
    model = Net()
    cured(model, batch(1e5))
    twin = copy.deepcopy(model)
    for weight in twin.stem.parameters():
        weight.data.zero_()
    assert not twin.stem(batch()[0]).any()
    assert model.state_dict().keys() == Net().state_dict().keys()


def test_outside_autocast_the_fixed_model_stays_in_fp32():
    model = Net(Scoring())
    wanted = model(batch()[0])
    cured(model, batch())
    assert torch.equal(model(batch()[0]), wanted)
