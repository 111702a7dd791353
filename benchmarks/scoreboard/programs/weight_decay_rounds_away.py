"""An optimizer for bf16 weights rounds its update stochastically, but applies the decay before that, in bf16. A factor
of 0.9985 rounds back to the same weight, so nothing decays and the model overfits. Only validation shows it.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 600
DTYPE = torch.bfloat16
KIND = "silent"
CULPRIT = ("net",)
FIX = ()
TRAINER = {"check_val_every_n_epoch": STEPS}


class RoundingSGD(torch.optim.Optimizer):
    def __init__(self, params, lr, decay):
        super().__init__(params, {"lr": lr, "decay": decay})

    def step(self, closure=None):
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    weight.mul_(1 - group["lr"] * group["decay"])
                    exact = weight.float() - group["lr"] * weight.grad.float()
                    if weight.dtype == torch.bfloat16:
                        spacing = exact.abs().clamp(min=1e-30).log2().floor().exp2() / 128
                        exact = (exact / spacing + torch.rand_like(exact)).floor() * spacing
                    weight.copy_(exact)
        return loss


class Model(L.LightningModule):
    def __init__(self, held_out):
        super().__init__()
        self.net, self.held_out = nn.Linear(64, 8, bias=False), held_out
        nn.init.normal_(self.net.weight, std=0.3)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def val_dataloader(self):
        return DataLoader([self.held_out], batch_size=None)

    def configure_optimizers(self):
        return RoundingSGD(self.parameters(), lr=0.15, decay=0.01)


def build() -> tuple[L.LightningModule, DataLoader]:
    torch.manual_seed(0)
    x = torch.randn(2, 32, 64)
    y = 0.3 * x[..., :8]
    return Model((x[1], y[1])).bfloat16(), DataLoader([(x[0], y[0])], batch_size=None)
