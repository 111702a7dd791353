"""Incident text in W&B and MLflow, through their real clients."""

import json
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch

from lightning_amp_guard import AmpGuard
from lightning_amp_guard._monitors import board
from tests.models import Regressor, batches, fit

pytestmark = pytest.mark.trackers

NAME = "<img src=x onerror=alert(1)> **a** [b](c) &amp; 层"


class Named(Regressor):
    """The layer that overflows has a name that looks like markup."""

    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential()
        self.stem.add_module(NAME, Regressor().stem)


def under_a_trainer(logger, loader):
    return fit(Named(), loader, logger=logger).precision_plugin.incidents


def under_fabric(logger, loader):
    fabric, bare = L.Fabric(accelerator="cpu", loggers=logger), Named()
    model, optimizer = fabric.setup(bare, torch.optim.Adam(bare.parameters()))
    with AmpGuard(model, fabric=fabric, init_scale=256) as guard:
        for batch in loader:
            guard.backward(lambda batch: (model(batch[0]) - batch[1]).square().mean(), batch, optimizer=optimizer)
            optimizer.step()
    return guard.incidents


def two_incidents(run, logger):
    incidents = run(logger, batches(6, hot=[2], nan=[4]))
    assert [incident.step for incident in incidents] == [2, 4] and NAME in str(incidents[0])
    return incidents


FRONT_ENDS = pytest.mark.parametrize(
    ("run", "loggers"),
    [(under_a_trainer, L.pytorch.loggers), (under_fabric, pytorch_lightning.loggers)],
    ids=["trainer", "fabric"],
)


@FRONT_ENDS
def test_the_newest_table_in_wandb_has_every_incident(run, loggers, tmp_path):
    import wandb

    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off")
    logger = loggers.WandbLogger(save_dir=tmp_path, settings=settings)
    try:
        incidents = two_incidents(run, logger)
        summary = logger.experiment.summary
        table = json.loads(Path(logger.experiment.dir, summary[board.INCIDENTS]["path"]).read_text())
        assert board.LOSS_SCALE in summary.keys()  # noqa: SIM118
    finally:
        wandb.finish()
        wandb.teardown()
    # A cell that is a string, and no object of W&B's such as Html, is shown as text.
    assert table == {"columns": ["step", "text"], "data": [[incident.step, str(incident)] for incident in incidents]}


@FRONT_ENDS
def test_mlflow_gets_a_text_file_for_each_step(run, loggers, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = loggers.MLFlowLogger(save_dir=str(tmp_path / "mlruns"))
    incidents = two_incidents(run, logger)
    client = logger.experiment
    names = [file.path for file in client.list_artifacts(logger.run_id, board.INCIDENTS)]
    assert names == [f"{board.INCIDENTS}/step_0000000{step}.txt" for step in (2, 4)]
    files = [Path(client.download_artifacts(logger.run_id, name)) for name in names]
    assert [file.read_text(encoding="utf-8") for file in files] == list(map(str, incidents))
    assert client.get_metric_history(logger.run_id, board.LOSS_SCALE)
    client.search_experiments()
    assert "Malformed" not in caplog.text  # MLflow takes any folder in its store for an experiment.
