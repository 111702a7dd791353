"""Trains under the strategies that start their own workers: `python -m tests.distributed.spawning FOLDER`."""

import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from torch.multiprocessing import ProcessRaisedException

from lightning_amp_guard import ActivationRangeMonitor, LossScaleMonitor, NonFiniteDetector
from tests.distributed.launch import be_strict_and_quiet
from tests.distributed.support import SCALE, Evaluated, Net, batches, guarded, has_a_bug


class LoadsItsOwnData(Evaluated):
    def __init__(self):
        super().__init__()
        self.hidden.half()

    def train_dataloader(self):
        return batches(left=[(1, 3)])

    def val_dataloader(self):
        return batches(2, right=[(1, 1)])

    def on_train_end(self):
        if self.global_rank == 0:
            torch.save(self.state_dict(), "last.pt")


class FailsAtOnce(Net):
    """In the first step, a rank cannot know which collectives the other waits for."""

    def train_dataloader(self):
        return batches(signal=[(1, 0)])


class LongMemory(LossScaleMonitor):
    """Has more state than fits into a pipe."""

    def state_dict(self):
        return super().state_dict() | {"padding": "x" * 200_000}


def check(strategy):
    model, scales, ranges = LoadsItsOwnData(), LongMemory(), ActivationRangeMonitor()
    callbacks = [scales, ranges, NonFiniteDetector(save_batch=True)]
    trainer = guarded({"growth_interval": 5}, strategy=strategy, callbacks=callbacks, num_sanity_val_steps=0)
    trainer.fit(model)

    plugin = pickle.loads(pickle.dumps(trainer.precision_plugin))
    assert (set(plugin.training_plan), set(plugin.plan)) == ({"left"}, {"left", "right"})
    assert [(incident.action, incident.module) for incident in plugin.incidents] == [
        ("widened", "hidden"),
        ("promoted", "left"),
        ("promoted", "right"),
    ]
    assert plugin.scaler.get_scale() == 2 * SCALE
    assert scales.history[-1][1] == 2 * SCALE and scales.applied_updates == {0: 6}
    assert ranges.state_dict()["due"] > 4
    torch.testing.assert_close(model.state_dict(), torch.load("last.pt"), rtol=0, atol=0)
    assert not torch.equal(model.hidden.weight, model.hidden.weight.half().float())
    assert not list(Path(tempfile.gettempdir()).glob("amp_guard*.pickle"))
    return trainer


if __name__ == "__main__":
    import torch._dynamo  # Optimizers import it, and here that is done once for the forked workers.

    be_strict_and_quiet()
    trainer = check("ddp_notebook")
    (result,) = trainer.validate(trainer.lightning_module, verbose=False)
    assert result["val_loss"] < 10 and len(trainer.precision_plugin.incidents) == 3
    with pytest.raises(ProcessRaisedException, match="the user's own"):
        guarded(strategy="ddp_notebook").fit(FailsAtOnce(has_a_bug))
    check("ddp_spawn")
