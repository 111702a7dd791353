"""Functions that torch computes otherwise under a dispatch mode give the same bits in an audited step."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

from tests.front_ends import in_turn
from tests.hooks import SOUND, Plain
from tests.models import BF16, assert_identical, batches, guarded


@torch.library.custom_op("tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


def results(x):
    square = x[:8, :8]
    return {
        "svdvals": linalg.svdvals(x),
        "affine_grid": torch.nn.functional.affine_grid(x[None, :2, :3], [1, 1, 5, 5], align_corners=True),
        "eigvalsh": linalg.eigvalsh(square + square.T),
        "nuclear": linalg.matrix_norm(x, "nuc"),
        "lstsq": linalg.lstsq(x, x.sin(), driver="gelsd").solution,
        "pinv": linalg.pinv(x),
        "pinverse": x.pinverse(),
        "ldexp": torch.ldexp(x.half(), x.cos().half()),
        "mvlgamma": (x.abs() + 3).half().mvlgamma(3),
        "embedding": F.embedding(torch.arange(4), x.half(), max_norm=0.7),
        "bilinear": F.bilinear(x, x, torch.stack([square, square.T])),
        "einsum": torch.einsum("ij,kj->ik", x, x),
        "cdist": torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
        "cross_entropy": F.cross_entropy(x.half(), torch.arange(12) % 8),
        "attention": F.scaled_dot_product_attention(x, x, x.sin()),
        "hfft2": torch.fft.hfft2(x),
        "custom": gram(x),
    }


class Computes(Plain):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(results(torch.randn(12, 8, generator=torch.Generator().manual_seed(0))))
        return self.loss(batch)

    validation_step = training_step


@in_turn("options", [SOUND, BF16])
def test_in_training(front_end, options):
    run = front_end.train(Computes(), batches(4), options)
    assert_identical(run.model.seen[0], run.model.seen[3])  # Only the first of them is audited.


@pytest.mark.parametrize("options", [SOUND, BF16])
def test_in_inference_mode(options):
    guarded(options).validate(model := Computes(), batches(3), verbose=False)
    assert_identical(model.seen[0], model.seen[2])
