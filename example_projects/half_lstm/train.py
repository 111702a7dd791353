"""Read digits row by row with an LSTM on a frozen autoencoder, cast with .half(). Stock fp16 cannot take a step."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common

CODE = 6


class RowAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, CODE))
        self.decoder = nn.Sequential(nn.Linear(CODE, 32), nn.GELU(), nn.Linear(32, 8))


def pretrained_autoencoder(rows):
    """Stands in for loading a checkpoint: a moment of fp32 training."""
    autoencoder = RowAutoencoder()
    optimizer = torch.optim.Adam(autoencoder.parameters(), lr=1e-2)
    for batch in rows[torch.randint(len(rows), (200, 128))]:
        F.mse_loss(autoencoder.decoder(autoencoder.encoder(batch)), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return autoencoder


class RowReader(L.LightningModule):
    def __init__(self, autoencoder, hidden=64):
        super().__init__()
        self.autoencoder = autoencoder.requires_grad_(False)
        self.lstm = nn.LSTM(CODE, hidden, batch_first=True)
        self.classifier = nn.Linear(hidden, 10)

    def forward(self, images):
        _, (last, _) = self.lstm(self.autoencoder.encoder(images))
        return self.classifier(last[0])

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam([*self.lstm.parameters(), *self.classifier.parameters()], lr=5e-3)


def main(argv=None):
    options = common.command_line(__doc__, name="half_lstm", steps=600).parse_args(argv)
    common.start()
    images, labels = common.digits()
    training, validation = random_split(TensorDataset(images, labels), [1500, 297])
    model = RowReader(pretrained_autoencoder(images[training.indices].flatten(0, 1)))
    if options.precision != "32-true":
        model.half()  # The mistake: it looks like what training in fp16 calls for.

    loaders = DataLoader(training, batch_size=30, shuffle=True), DataLoader(validation, batch_size=99)
    schedule = {"val_check_interval": max(1, options.steps // 2), "check_val_every_n_epoch": None}
    trainer = common.fit(model, *loaders, **schedule, **vars(options))
    print(f"validation accuracy {trainer.callback_metrics['val_accuracy']:.1%}")
    return trainer


if __name__ == "__main__":
    main()
