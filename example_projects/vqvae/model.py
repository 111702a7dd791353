"""A VQ-VAE with two codebooks, learned as moving averages. The second encodes what the first leaves over."""

import torch
import torch.nn.functional as F
from torch import nn


class Quantizer(nn.Module):
    """Replaces each vector with the nearest code, and moves each code towards the mean of the vectors that chose it."""

    def __init__(self, codes, dim, decay=0.99, eps=1e-5):
        super().__init__()
        self.decay, self.eps = decay, eps
        self.register_buffer("codebook", torch.randn(codes, dim))
        self.register_buffer("cluster_sum", self.codebook.clone())
        self.register_buffer("cluster_size", torch.zeros(codes))

    def forward(self, z, restart=False):
        z = z.permute(0, 2, 3, 1)
        flat = z.reshape(-1, z.shape[-1])
        distances = flat.pow(2).sum(1, keepdim=True) - 2 * flat @ self.codebook.T + self.codebook.pow(2).sum(1)
        indices = distances.argmin(1)
        quantized = F.embedding(indices, self.codebook).view_as(z)
        if self.training:
            self.update(flat, indices, restart)
        return quantized.permute(0, 3, 1, 2), indices

    def update(self, flat, indices, restart):
        chosen = F.one_hot(indices, len(self.codebook)).float()
        self.cluster_size.mul_(self.decay).add_(chosen.sum(0), alpha=1 - self.decay)
        self.cluster_sum.mul_(self.decay).add_(chosen.T @ flat, alpha=1 - self.decay)
        if restart:  # Move the codes that this batch did not use onto some of its vectors.
            idle = chosen.sum(0) == 0
            samples = flat[torch.randint(len(flat), idle.shape, device=flat.device)]
            self.cluster_sum.copy_(torch.where(idle[:, None], samples, self.cluster_sum))
            self.cluster_size.masked_fill_(idle, 1)
        total = self.cluster_size.sum()
        smoothed = (self.cluster_size + self.eps) / (total + len(self.codebook) * self.eps) * total
        self.codebook.copy_(self.cluster_sum / smoothed[:, None])


class VQVAE(nn.Module):
    def __init__(self, channels=32, codes=128, dim=16, restart_every=20):
        super().__init__()
        self.codes, self.restart_every = codes, restart_every
        self.encoder = nn.Sequential(
            nn.Conv2d(3, channels, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, dim, 1),
        )
        self.quantizer = Quantizer(codes, dim)
        self.residual_quantizer = Quantizer(codes, dim)
        self.decoder = nn.Sequential(
            nn.Conv2d(dim, channels, 3, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(channels, channels, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(channels, 3, 4, stride=2, padding=1),
        )

    def forward(self, images, restart=False):
        """The reconstructions, the commitment loss, and the codes chosen from each codebook."""
        z = self.encoder(images)
        first, first_indices = self.quantizer(z.detach(), restart)
        second, second_indices = self.residual_quantizer(z.detach() - first, restart)
        quantized = first + second
        straight_through = z + (quantized - z).detach()
        return self.decoder(straight_through), F.mse_loss(z, quantized), (first_indices, second_indices)

    def loss(self, images, step):
        reconstructions, commitment, _ = self(images, restart=(step + 1) % self.restart_every == 0)
        return F.mse_loss(reconstructions, images) + 0.25 * commitment
