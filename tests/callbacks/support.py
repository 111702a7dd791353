"""Small real training runs, and reading back what they logged."""

from contextlib import nullcontext

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_amp_guard import NonFiniteDetector
from lightning_amp_guard._emulation import cuda_numerics


class Model(L.LightningModule):
    """Trains `net` to put out zeros. The gradients of the batches in `bad` are NaN."""

    def __init__(self, net=None, bad=(), optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = mlp() if net is None else net
        self.bad = bad
        self.optimizer = optimizer

    def loss(self, batch, batch_idx):
        loss = self.net(batch).float().square().mean()
        return loss * float("nan") if batch_idx in self.bad else loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch, batch_idx)

    def configure_optimizers(self):
        return self.optimizer(self.parameters()) if self.optimizer else torch.optim.SGD(self.parameters(), lr=1e-3)


class Gain(nn.Module):
    """Its largest output is `peak`, on either side of zero, whatever goes in."""

    def __init__(self, peak):
        super().__init__()
        self.peak = peak
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        unit = x * self.weight.to(x.dtype)
        return unit / unit.detach().abs().max() * self.peak


class Shrink(nn.Module):
    def forward(self, x):
        return x.float().clamp(-1e6, 1e6) * 1e-5


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))


def loud(peak):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Gain(peak), Shrink())


def batches(count, *shape):
    data = torch.randn(count, *(shape or (4, 8)), generator=torch.Generator().manual_seed(1))
    return DataLoader(data, batch_size=None)


def fit(model, callbacks, steps, *, logs=None, precision="16-mixed", scaler=None, data=None, resume=None, **options):
    """`logs` is a folder for TensorBoard. "16-mixed" is stock Lightning's, computing as on CUDA."""
    stock_fp16 = precision == "16-mixed"
    if stock_fp16:
        options["plugins"] = [MixedPrecision(precision, "cpu", scaler)]
    elif "plugins" not in options:
        options["precision"] = precision
    defaults = {
        "logger": TensorBoardLogger(logs, name="", version="") if logs else False,
        "default_root_dir": ".",
        "max_epochs": 1,
        "devices": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with cuda_numerics() if stock_fp16 else nullcontext():
        trainer = L.Trainer(accelerator="cpu", callbacks=callbacks, **defaults | options)
        trainer.fit(model, batches(steps) if data is None else data, ckpt_path=resume)
    return trainer


def events(folder):
    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE, purge_orphaned_data=False).Reload()


def curve(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


class Ops(TorchDispatchMode):
    """Lists the ops dispatched inside it."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "profiler":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


class OpsPerStep(L.Callback):
    """The ops from the start of each batch to the start of the next. List it first."""

    def __init__(self):
        self.steps = []
        self.mode = None

    def on_train_batch_start(self, *args):
        self.on_train_epoch_end()
        self.mode = Ops().__enter__()
        self.steps.append(self.mode.names)

    def on_train_epoch_end(self, *args):
        if self.mode is not None:
            self.mode.__exit__(None, None, None)
            self.mode = None


class Reporter(NonFiniteDetector):
    """Keeps the record of the incidents that it is told of, and looks for none."""

    def on_train_start(self, trainer, pl_module):
        pass

    def _check_metrics(self, *_):
        pass
