"""Teach rotary attention to repeat the previous token. In stock bf16 it stays finite, and is wrong past token 256."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common

WORDS, LENGTH, EXACT = 16, 1024, 256


class Rotary(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.register_buffer("frequencies", torch.linspace(0.1, 3, dim // 2))

    def forward(self, x):
        # Autocast runs this matmul in 16 bits, and bf16 holds the whole numbers only up to 256.
        angles = torch.arange(x.shape[1], device=x.device).float()[:, None] @ self.frequencies[None]
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Echo(L.LightningModule):
    def __init__(self, dim=32):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, dim)
        self.query, self.key, self.value = (nn.Linear(dim, dim) for _ in range(3))
        self.rotary = Rotary(dim)
        self.head = nn.Linear(dim, WORDS)

    def forward(self, tokens):
        x = self.embedding(tokens)
        heads = (part[:, None] for part in (self.rotary(self.query(x)), self.rotary(self.key(x)), self.value(x)))
        return self.head(F.scaled_dot_product_attention(*heads, is_causal=True)[:, 0])

    def training_step(self, tokens, batch_idx):
        logits, previous = self(tokens)[:, 1:], tokens[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1), previous.flatten())
        right = (logits.argmax(-1) == previous).float()
        self.log_dict(
            {"loss": loss, "early_accuracy": right[:, :EXACT].mean(), "late_accuracy": right[:, EXACT:].mean()}
        )
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def main(argv=None):
    options = common.command_line(__doc__, name="rotary", steps=150, precisions=common.IN_BF16).parse_args(argv)
    common.start()
    trainer = common.fit(Echo(), DataLoader(torch.randint(WORDS, (max(options.steps, 1), LENGTH))), **vars(options))
    early, late = (trainer.callback_metrics[f"{part}_accuracy"] for part in ("early", "late"))
    print(f"accuracy {early:.1%} on the first {EXACT} tokens, and {late:.1%} on the rest")
    return trainer


if __name__ == "__main__":
    main()
