"""Private training keeps each layer's input in a forward hook, and multiplies it by the output's gradient in a backward
hook to get gradients per sample. Under autocast the input is fp32 and the gradient is bf16, and backward has no
autocast.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 80
DTYPE = torch.bfloat16
KIND = "dtype_error"
CULPRIT = ("net", "")
FIX = ()

BATCH = 32


class Model(L.LightningModule):
    widens = False

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(16, 32, bias=False), nn.LayerNorm(32, elementwise_affine=False), nn.Linear(32, 4, bias=False)
        )
        self.layers = [self.net[0], self.net[2]]
        for layer in self.layers:
            layer.register_forward_hook(self.keep_input)
            layer.register_full_backward_hook(self.per_sample)

    def keep_input(self, layer, args, out):
        layer.kept = args[0].detach()

    def per_sample(self, layer, _, grads):
        grad, kept = (grads[0].float(), layer.kept.float()) if self.widens else (grads[0], layer.kept)
        layer.samples = BATCH * torch.einsum("bto,bti->boi", grad, kept)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.net(x).mean(1), y)

    def on_before_optimizer_step(self, optimizer):
        factor = 1 / sum(layer.samples.float().square().sum((1, 2)) for layer in self.layers).sqrt().clamp(min=1)
        for layer in self.layers:
            layer.weight.grad = (factor[:, None, None] * layer.samples).mean(0) + 0.01 * torch.randn_like(layer.weight)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def mend(model):
    model.widens = True


def build() -> tuple[L.LightningModule, DataLoader]:
    torch.manual_seed(0)
    x = torch.randn(STEPS * BATCH, 3, 16)
    return Model(), DataLoader(TensorDataset(x, x.mean(1)[:, :4].argmax(1)), batch_size=BATCH)
