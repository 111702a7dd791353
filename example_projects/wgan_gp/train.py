"""Generate handwritten digits with a WGAN-GP. In stock fp16 its loss scale collapses and it stops learning."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common
from example_projects.wgan_gp.model import WGAN


class LitWGAN(WGAN, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def update(self, optimizer, loss):
        # Lightning runs all of training_step under autocast, which torch recommends for the forward pass only.
        with torch.autocast(self.device.type, enabled=False):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    def training_step(self, real, batch_idx):
        critic_optimizer, generator_optimizer = self.optimizers()
        fake = self(len(real))

        wasserstein = self.critic(real).mean() - self.critic(fake.detach()).mean()
        penalty = self.gradient_penalty(real, fake.detach())
        self.update(critic_optimizer, 10 * penalty - wasserstein)
        self.update(generator_optimizer, -self.critic(fake).mean())
        self.log_dict({"wasserstein": wasserstein, "penalty": penalty})

    def configure_optimizers(self):
        return self.make_optimizers()


@torch.no_grad()
def evaluate(model, digits, path):
    """Save a sheet of 8 x 16 samples, and return their mean distance from the nearest real digit."""
    samples = model(128)
    sheet = F.pad(samples, (1, 1, 1, 1), value=-1).view(8, 16, 10, 10).transpose(1, 2).reshape(80, 160)
    Image.fromarray(((1 - sheet.nan_to_num()) * 127.5).byte().numpy()).resize((640, 320), Image.NEAREST).save(path)
    return torch.cdist(samples.flatten(1), digits.flatten(1)).amin(1).mean()


def main(argv=None):
    options = common.command_line(__doc__, name="wgan_gp", steps=1500).parse_args(argv)
    common.start()
    model, digits = LitWGAN(), common.digits()[0][:, None]
    trainer = common.fit(model, DataLoader(digits, batch_size=32, shuffle=True, drop_last=True), **vars(options))
    path = options.output / f"{options.precision}.png"
    print(f"distance to the nearest real digit {evaluate(model, digits, path):.2f}; samples are in {path}")
    return trainer


if __name__ == "__main__":
    main()
