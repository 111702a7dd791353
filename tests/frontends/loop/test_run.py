"""`AmpGuard.run`."""

import pytest
import torch

from lightning_amp_guard import AmpGuard
from tests.frontends.loop.support import Net
from tests.models import Apply, batches


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_batch_is_repaired_for_run_only(mode):
    model = Net().eval()
    model.norm.running_var.fill_(1e6)
    inputs = [x for x, _ in batches(3, hot=[1])]
    with AmpGuard(model) as guard, mode():
        outputs = [guard.run(model, x) for x in inputs]
    (incident,) = guard.incidents
    assert (incident.stage, incident.module, incident.action) == ("run", "stem", "promoted")
    assert "stem" in guard.plan and not guard.training_plan
    assert model.seen == 3 * 16
    with torch.no_grad():
        torch.testing.assert_close(outputs, [model(x) for x in inputs], rtol=0.01, atol=0.05, check_dtype=False)


def test_training_goes_on_after_a_run_under_inference_mode():
    model = Net()
    with AmpGuard(model, init_scale=16) as guard:
        with torch.inference_mode():
            guard.run(model.eval(), next(iter(batches(1, hot=[0])))[0])
        result = guard.backward(
            lambda: model.train()(torch.randn(4, 8)).square().mean(), optimizer=torch.optim.SGD(model.parameters())
        )
    assert result.ok


def test_it_passes_keywords_and_repairs_a_dtype_error():
    model = Apply(lambda x: (x @ x.T).masked_fill(x[:, :1] > 9, -1e9))
    with AmpGuard({"scores": model}) as guard:
        output = guard.run(lambda x, *, function: function(model(x)), torch.ones(2, 4), function=torch.sum)
    assert output == 16
    assert [(incident.cause, incident.module) for incident in guard.incidents] == [("dtype", "scores")]


def test_bad_data_is_reported_and_the_users_exception_goes_up():
    model = Net().eval()
    with AmpGuard(model) as guard:
        assert guard.run(model, torch.full((2, 8), torch.nan)).isnan().all()
        with pytest.raises(ZeroDivisionError):
            guard.run(lambda: 1 // 0)
    assert [(incident.cause, incident.action) for incident in guard.incidents] == [("data", "reported")]


@pytest.mark.parametrize("convert", [lambda y: y.mean().item(), lambda y: y.numpy(), lambda y: y.flatten().tolist()])
def test_results_that_are_not_tensors_are_checked(convert):
    model = Net().eval()
    with AmpGuard(model, audit=False) as guard, torch.no_grad():
        for x, _ in batches(3, hot=[2]):
            assert torch.tensor(guard.run(lambda x: convert(model(x)), x)).isfinite().all()
    assert "stem" in guard.plan
