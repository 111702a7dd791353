"""The one dispatch mode: the order of its handlers, what they are shown, and running an op in fp32."""

import pytest
import torch
import torch.nn.functional as F

from lightning_amp_guard._ops.mode import Observer, OpMode
from lightning_amp_guard._ops.upcast import Upcast, upcasting


class Log(Observer):
    def __init__(self, look=lambda op: op.info.name):
        self.look, self.seen = look, []

    def before(self, op):
        self.seen.append(self.look(op))


def test_an_observer_sees_what_the_rewrites_ahead_of_it_pass_on():
    first, last = (Log(lambda op: op.args[0].dtype) for _ in range(2))
    x = torch.ones(2).half()
    with OpMode(first, Upcast(), last):
        assert x.exp().dtype == torch.float32
        with upcasting(active=False), first.pause():
            x.exp()
    assert first.seen == [torch.float16]
    assert last.seen == [torch.float32, torch.float16]


def test_no_mode_sees_the_ops_of_an_observer():
    x, log = torch.ones(2), Log()
    with OpMode(log), OpMode(Log(lambda op: op.args[0].sin())):
        x.exp()
    assert log.seen == ["exp"]


@pytest.mark.parametrize(("needs_decomposition", "expected"), [(True, ["t", "mm"]), (False, ["linear"])])
def test_a_composite_is_decomposed_only_if_a_handler_needs_that(needs_decomposition, expected):
    x, log = torch.ones(2, 2), Log()
    log.needs_decomposition = needs_decomposition
    with torch.inference_mode(), OpMode(log):
        F.linear(x, x)
    assert log.seen == expected


def test_only_an_optional_observer_fails_without_ending_the_step():
    x, log = torch.ones(2), Log(lambda op: 1 / 0)
    with pytest.raises(ZeroDivisionError), OpMode(log):
        x.exp()
    log.optional = True
    with OpMode(log):
        x.exp()
    assert isinstance(log.error, ZeroDivisionError)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_op_on_copies_leaves_its_arguments_alone(dtype):
    x, log = torch.full((2,), 300.0, dtype=dtype), Log(lambda op: op.in_fp32(on_copies=True).run())
    with OpMode(log):
        x.mul_(x)
    assert log.seen[0].tolist() == [90000.0] * 2
    assert torch.equal(x, log.seen[0].to(dtype))
