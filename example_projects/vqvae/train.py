"""Train a VQ-VAE on patches of two photos. In stock fp16 its codebook fills with NaN."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common
from example_projects.vqvae.model import VQVAE

STEPS = 800


class LitVQVAE(VQVAE, L.LightningModule):
    def training_step(self, images, batch_idx):
        loss = self.loss(images, self.global_step)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def loader():
    return DataLoader(common.patches(32, stride=8), batch_size=16, shuffle=True)


def train(**options):
    common.start()
    return common.fit(LitVQVAE(), loader(), **options)


@torch.no_grad()
def evaluate(model):
    """Reconstruct the whole photos in fp32, so that only the training differs between runs, and say how that went."""
    originals = common.photos()
    reconstructions, _, indices = model.eval()(originals)
    error = F.mse_loss(reconstructions, originals)
    usage = " and ".join(f"{len(chosen.unique())}/{model.codes}" for chosen in indices)
    return reconstructions, f"squared error {error:.4f}, codes in use {usage}"


def main(argv=None):
    trainer = train(**vars(common.command_line(__doc__, name="vqvae", steps=STEPS).parse_args(argv)))
    _, outcome = evaluate(trainer.lightning_module)
    print(outcome)
    return trainer


if __name__ == "__main__":
    main()
