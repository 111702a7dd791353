"""NonFiniteDetector on its own."""

import json
from pathlib import Path

import pytest
import torch

from lightning_amp_guard import AmpGuardError, NonFiniteDetector
from tests.frontends.trainer.test_manual import Gan
from tests.layers import MIDDLES
from tests.models import Apply, Regressor, assert_identical, batches, fit, fit_plain, is_finite, outcome


@pytest.mark.parametrize(
    ("build", "loader", "precision", "found"),
    [
        (Regressor, {"hot": [3, 5]}, "16-mixed", (3, "overflow", "stem", "forward", "addmm")),
        (
            lambda: Regressor(Apply(lambda x: x + (x * 0 + 1e-10).sqrt())),
            {"steps": 3},
            "16-mixed",
            (0, "underflow", "middle", "backward", "div"),
        ),
        (Regressor, {"nan": [7]}, "bf16-mixed", (7, "data", "stem", "forward", "addmm")),
        (Regressor, {"nan": [7]}, "32-true", (7, "data", "stem", "forward", "addmm")),
        (
            lambda: Gan(Apply(lambda x: x * 1e6 * 0 + x)),
            {"steps": 3},
            "16-mixed",
            (0, "overflow", "critic.1", "forward", "mul"),
        ),
    ],
)
def test_it_names_the_fault_once_and_changes_nothing(build, loader, precision, found):
    detector = NonFiniteDetector()
    with pytest.warns(UserWarning) as caught:
        watched = outcome(fit_plain(build(), batches(**loader), precision, callbacks=[detector]))
        torch.testing.assert_close(
            watched, outcome(fit_plain(build(), batches(**loader), precision)), rtol=0, atol=0, equal_nan=True
        )
    (incident,) = detector.incidents
    assert (incident.step, incident.cause, incident.module, incident.phase, incident.op) == found
    assert [str(warning.message) for warning in caught].count(str(incident)) == 1
    assert json.loads(Path("amp_guard/incidents.jsonl").read_text())["source"] == incident.source


def test_it_raises_before_fp32_weights_are_poisoned_and_saves_the_batch():
    model = Regressor()
    with pytest.raises(AmpGuardError, match="bad values in the batch"):
        fit_plain(model, batches(nan=[2]), "32-true", callbacks=[NonFiniteDetector(on_fault="raise", save_batch=True)])
    assert is_finite(model.stem)
    assert torch.load("amp_guard/batch-step2-rank0.pt")[0].isnan().sum() == 1


def test_it_finds_the_batch_inside_an_accumulation_window():
    with pytest.raises(AmpGuardError, match="fp16 overflow in stem"):
        fit_plain(
            Regressor(), batches(hot=[4]), accumulate_grad_batches=4, callbacks=[NonFiniteDetector(on_fault="raise")]
        )


@pytest.mark.parametrize("name", sorted(MIDDLES.keys() - {"noise"}))
def test_it_is_quiet_about_masks_and_a_loss_scale_that_is_too_high(name):
    def run(*callbacks):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        trainer = fit_plain(Regressor(MIDDLES[name]()), batches(12), scaler=scaler, callbacks=list(callbacks))
        assert scaler.get_scale() < 2.0**23
        return outcome(trainer)

    assert_identical(run(NonFiniteDetector(on_fault="raise")), run())


def test_under_the_guard_it_raises_only_for_what_was_not_repaired():
    with pytest.raises(AmpGuardError, match="step 5: bad values"):
        fit(Regressor(), batches(hot=[3], nan=[5]), callbacks=[NonFiniteDetector(on_fault="raise")])


def test_its_option_is_checked():
    with pytest.raises(ValueError, match="'warn' or 'raise'"):
        NonFiniteDetector(on_fault="repair")
