"""Values that leave their tensors as Python numbers."""

import torch

from tests.front_ends import in_turn
from tests.harm.support import assert_quiet
from tests.hooks import Plain
from tests.models import BF16, batches

SIGNAL = torch.randn(8000, generator=torch.Generator().manual_seed(0))
WINDOWS = {
    "sliced": lambda ends: SIGNAL[(start := int(ends[1] * 1.0003)) : start + 2],
    "rounded": lambda ends: SIGNAL.narrow(0, round(ends[1].item()), 2),
    "multiplied": lambda ends: SIGNAL[3 * int(ends[1].item()) + torch.arange(2)],
}


class Windows(Plain):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def training_step(self, batch, batch_idx):
        ends = torch.tensor([[200.0, 3], [1200, 140]]) @ torch.ones(2)  # bf16 has 1336 and 1344, but not 1340.
        return (self.net(batch[0]).float() - self.window(ends)).square().mean()


@in_turn("how", list(WINDOWS))
def test_an_offset_that_is_rounded_is_repaired(front_end, how):
    run = front_end.train(Windows(WINDOWS[how]), batches(3), BF16)
    assert run.incident.action == "promoted"
    torch.testing.assert_close(
        run.weights, front_end.train_fp32(Windows(WINDOWS[how]), batches(3)).weights, rtol=0, atol=5e-3
    )


def test_a_large_number_that_is_only_noted_raises_no_alarm(front_end):
    def window(ends):
        notes.append((ends[1] * 1.2345).item())
        return SIGNAL[:2]

    notes = []
    assert_quiet(front_end.train(Windows(window), batches(3), BF16))
    assert len(notes) == 3
