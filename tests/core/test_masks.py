"""What counts as a mask, with the near misses that are faults."""

import math

import pytest
import torch

from lightning_amp_guard._utils.formats import CERTAIN, LIKELY, is_mask, unmasked_max, unmasked_peak


@pytest.mark.parametrize(
    ("value", "likely", "certain"),
    [
        (-math.inf, True, True),
        (torch.finfo(torch.float32).min, True, True),
        (-1e9, True, True),
        (torch.finfo(torch.float16).min, True, False),
        (torch.finfo(torch.float16).min / 2, True, False),
        (-3e4, False, False),
        (1e9, False, False),
        (math.inf, False, False),
        (math.nan, False, False),
    ],
)
def test_single_values(value, likely, certain):
    assert [is_mask(torch.tensor(value), limit).item() for limit in (LIKELY, CERTAIN)] == [likely, certain]


@pytest.mark.parametrize(
    ("values", "sound"),
    [
        ([1.0, -math.inf], True),
        ([-math.inf, -math.inf], False),
        (-math.inf, False),
        ([1.0, math.inf], False),
        ([1.0, -math.inf, math.nan], False),
    ],
)
def test_only_some_minus_inf_among_finite_values_is_sound(values, sound):
    assert unmasked_max(torch.tensor(values)).isfinite().item() == sound


@pytest.mark.parametrize(("low", "high", "peak"), [(-6e4, 30.0, 30.0), (-6e4, 2e3, 6e4), (-30.0, 6e4, 6e4)])
def test_a_peak_leaves_out_only_what_is_far_lower_than_the_rest_is_high(low, high, peak):
    assert unmasked_peak(low, high) == peak
