"""Classify handwritten digits with a vision transformer. In stock fp16 its first validation raises a dtype error."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common


class FeedForward(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.expand = nn.Linear(dim, 4 * dim)
        self.contract = nn.Linear(4 * dim, dim)

    def forward(self, x):
        hidden = F.gelu(self.expand(x))
        if torch.is_grad_enabled():
            return self.contract(hidden)
        # The inference fast path: with no backward pass to come, the result can overwrite the input.
        torch.addmm(self.contract.bias, hidden.flatten(0, 1), self.contract.weight.T, out=x.flatten(0, 1))
        return x


class EncoderLayer(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.attention_norm = nn.LayerNorm(dim)
        self.attention = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.feed_forward = FeedForward(dim)

    def forward(self, x):
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.feed_forward(self.feed_forward_norm(x))


class ViT(L.LightningModule):
    def __init__(self, dim=48, heads=4, depth=2):
        super().__init__()
        self.to_patches = nn.Conv2d(1, dim, 2, stride=2)
        self.class_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.position = nn.Parameter(torch.randn(1 + 16, dim))
        self.layers = nn.Sequential(*(EncoderLayer(dim, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(dim)
        self.classifier = nn.Linear(dim, 10)

    def forward(self, images):
        patches = self.to_patches(images[:, None]).flatten(2).mT
        x = torch.cat([self.class_token.expand(len(images), 1, -1), patches], 1) + self.position
        return self.classifier(self.norm(self.layers(x)[:, 0]))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main(argv=None):
    options = common.command_line(__doc__, name="vit", steps=500).parse_args(argv)
    common.start()
    training, validation = random_split(TensorDataset(*common.digits()), [1500, 297])
    loaders = DataLoader(training, batch_size=30, shuffle=True), DataLoader(validation, batch_size=99)
    # Validate halfway and at the end. The sanity check would meet the fault before training starts.
    schedule = {"val_check_interval": max(1, options.steps // 2), "check_val_every_n_epoch": None}
    trainer = common.fit(ViT(), *loaders, num_sanity_val_steps=0, **schedule, **vars(options))
    print(f"validation accuracy {trainer.callback_metrics['val_accuracy']:.1%}")
    return trainer


if __name__ == "__main__":
    main()
