"""The samples of docs/recipes.md, and the traps that it warns of."""

import re
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch

from lightning_amp_guard import GuardedPrecision
from lightning_amp_guard._run.guard_state import GuardState

# These libraries warn of much that is no concern of ours.
pytestmark = [pytest.mark.recipes, pytest.mark.filterwarnings("ignore", "error:amp-guard")]

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
SAMPLES = dict(re.findall(r"^#+ (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
DATA = SAMPLES.pop("Guard other libraries")


def run(code):
    names = {}
    torch.manual_seed(0)
    exec(DATA + code, names)
    return names


@pytest.fixture
def recorded(monkeypatch):
    """The incidents of every guard in the process, also of those in Trainers that a library drops."""
    incidents, record = [], GuardState.record
    monkeypatch.setattr(
        GuardState, "record", lambda guard_state, new: incidents.append(new) or record(guard_state, new)
    )
    return incidents


@pytest.mark.parametrize("library", SAMPLES)
def test_a_recipe_meets_a_fault_and_predicts_with_the_repair(library, recorded, caplog):
    names = run(SAMPLES[library])
    incidents = names["incidents"]
    assert all(incident.repaired for incident in incidents)
    assert [incident.step for incident in incidents if incident.stage == "train"] == [0]
    # Prediction has a Trainer of its own, which would find the fault anew if the repair had not followed the model.
    assert recorded == incidents and all(incident.stage != "predict" for incident in recorded)
    assert "without the repairs" not in caplog.text
    result = names["forecast"] if "forecast" in names else names["generated"].detach()
    assert np.isfinite(np.asarray(result)).all()


def test_neuralforecast_leaves_the_users_own_plugin_empty():
    names = run(SAMPLES["neuralforecast"])
    assert names["incidents"] and not names["model"].trainer_kwargs["plugins"][0].incidents


def test_darts_takes_a_plugin_beside_the_precision():
    from darts import TimeSeries
    from darts.models import TiDEModel

    plugin = GuardedPrecision(init_scale=1.0)
    model = TiDEModel(12, 4, hidden_size=16, pl_trainer_kwargs={"precision": "guarded16", "plugins": [plugin]})
    model.fit(TimeSeries.from_values(run("")["sales"]["sold"].to_numpy()), epochs=1)
    assert model.trainer.precision_plugin.plan and model.trainer.precision_plugin.scaler.get_scale() <= 1
    assert np.isfinite(model.predict(4).values()).all()


def test_darts_predicts_unguarded_after_a_trainer_of_the_users_and_the_guard_says_so(caplog):
    from darts import TimeSeries
    from darts.models import TiDEModel

    model, trainer = TiDEModel(12, 4, hidden_size=16), pytorch_lightning.Trainer(precision="guarded16", max_epochs=1)
    model.fit(TimeSeries.from_values(run("")["sales"]["sold"].to_numpy()), trainer=trainer)
    assert "without the repairs" not in caplog.text
    model.predict(4)
    assert not hasattr(model.trainer.precision_plugin, "plan") and "without the repairs" in caplog.text


def test_pytorch_tabular_refuses_a_plugin():
    code = SAMPLES["pytorch-tabular"].replace('precision="guarded16"', 'trainer_kwargs={"plugins": [plugin]}')
    with pytest.raises(Exception, match="GuardedPrecision"):
        run("plugin = lightning_amp_guard.GuardedPrecision()\n" + code)
