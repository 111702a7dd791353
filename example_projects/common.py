"""What the examples share: the command line, a Trainer for each precision, and the data."""

import argparse
import contextlib
import logging
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import disable_possible_user_warnings
from sklearn.datasets import load_digits, load_sample_images

import lightning_amp_guard  # The import teaches Trainer precision="guarded16".

OUTPUTS = Path(__file__).resolve().parents[1] / "outputs"
PRECISIONS = ("guarded16", "16-mixed", "32-true")
IN_BF16 = ("guarded-bf16", "bf16-mixed", "32-true")


def command_line(description, *, name, steps, precisions=PRECISIONS):
    parser = argparse.ArgumentParser(description=description)
    if precisions:
        guarded, stock, reference = precisions
        parser.add_argument(
            "--precision",
            choices=precisions,
            default=guarded,
            help=f"{stock} fails, {guarded} (the default) recovers, {reference} is the reference",
        )
    parser.add_argument("--steps", type=int, default=steps, help="optimizer steps to train for (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=OUTPUTS / name, help="where logs go (default: %(default)s)")
    return parser


def start():
    """Seed the run, and leave the terminal to the example and the guard."""
    L.seed_everything(0, verbose=False)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")


def hardware(precision, devices=1):
    """Trainer arguments: GPUs if there are enough of them, else the CPU."""
    if torch.cuda.device_count() >= devices:
        return {"accelerator": "cuda", "devices": devices, "precision": precision}
    if precision == "16-mixed":  # On a CPU, Lightning would turn this into bf16. The plugin keeps it fp16.
        return {
            "accelerator": "cpu",
            "devices": devices,
            "precision": None,
            "plugins": MixedPrecision(precision, "cpu"),
        }
    return {"accelerator": "cpu", "devices": devices, "precision": precision}


def numerics(precision):
    """A context in which a stock run computes on a CPU as it does on CUDA. The guard sees to that itself."""
    return lightning_amp_guard.cuda_numerics() if precision.endswith("mixed") else contextlib.nullcontext()


def fit(model, *loaders, precision, steps, output, devices=1, **settings):
    """Train, log to `output/<precision>`, and return the Trainer."""
    trainer = L.Trainer(
        **hardware(precision, devices),
        max_steps=steps,
        logger=TensorBoardLogger(output, name=precision, default_hp_metric=False),
        log_every_n_steps=5,
        # The monitor only observes. It gives the stock run a record of its loss scale and skipped updates.
        callbacks=[lightning_amp_guard.LossScaleMonitor(), Progress()],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **settings,
    )
    with numerics(precision):
        trainer.fit(model, *loaders)
    return trainer


def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def endless(loader):
    """Batches on the device, epoch after epoch."""
    while True:
        yield from (batch.to(device()) for batch in loader)


def skipped_updates(trainer):
    (monitor,) = (c for c in trainer.callbacks if isinstance(c, lightning_amp_guard.LossScaleMonitor))
    return sum(monitor.skipped_updates.values())


class Progress(L.Callback):
    """Prints the logged values a few times a run. Unlike a progress bar, the lines stay to be compared."""

    def __init__(self, lines: int = 5):
        self.lines = lines
        self.printed = 0

    def on_train_batch_end(self, trainer, module, *_):
        due = self.lines * trainer.global_step // trainer.max_steps
        if due > self.printed:
            self.printed = due
            values = [f"{name} {value:.4g}" for name, value in trainer.callback_metrics.items()]
            if scaler := getattr(trainer.precision_plugin, "scaler", None):
                values += [f"loss scale {scaler.get_scale():g}", f"skipped updates {skipped_updates(trainer)}"]
            module.print(f"step {trainer.global_step:>4}:", ", ".join(values), flush=True)


def photos():
    """scikit-learn's two sample photos, by danielbuechele and vultilion (CC BY 2.0), as 3 x 208 x 320 in [-1, 1]."""
    pixels = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    return F.avg_pool2d(pixels[:, :416].permute(0, 3, 1, 2) / 127.5 - 1, 2).contiguous()


def patches(size, stride):
    """Square patches of the sample photos."""
    return photos().unfold(2, size, stride).unfold(3, size, stride).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)


def digits():
    """E. Alpaydin and C. Kaynak's handwritten digits, which scikit-learn ships: 8 x 8 images in [-1, 1], and labels."""
    data = load_digits()
    return torch.tensor(data.images, dtype=torch.float32) / 8 - 1, torch.tensor(data.target, dtype=torch.long)
