"""A WGAN with a gradient penalty, for images of 8 x 8."""

import torch
from torch import nn

NOISE = 16


class WGAN(nn.Module):
    def __init__(self, channels=16):
        super().__init__()
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(NOISE, 4 * channels, 2),
            nn.BatchNorm2d(4 * channels),
            nn.ReLU(),
            nn.ConvTranspose2d(4 * channels, 2 * channels, 4, stride=2, padding=1),
            nn.BatchNorm2d(2 * channels),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * channels, 1, 4, stride=2, padding=1),
            nn.Tanh(),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(1, channels, 3, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(channels, 2 * channels, 4, stride=2, padding=1),
            nn.InstanceNorm2d(2 * channels, affine=True),
            nn.LeakyReLU(0.2),
            nn.Conv2d(2 * channels, 1, 4),
        )
        for module in self.modules():  # DCGAN's initialization.
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, count):
        return self.generator(torch.randn(count, NOISE, 1, 1, device=self.generator[0].weight.device))

    def gradient_penalty(self, real, fake):
        weight = torch.rand(len(real), 1, 1, 1, device=real.device)
        between = (fake + weight * (real - fake)).requires_grad_()
        (gradient,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return (torch.linalg.vector_norm(gradient, dim=(1, 2, 3)) - 1).pow(2).mean()

    def make_optimizers(self):
        """The critic's, and the generator's."""
        return [
            torch.optim.Adam(part.parameters(), lr=1e-3, betas=(0.0, 0.9)) for part in (self.critic, self.generator)
        ]
