"""A sample is small, covers the tensor, and does not depend on its layout."""

import pytest
import torch

from lightning_amp_guard._utils.tensors import in_memory_order, sample


@pytest.mark.parametrize("shape", [(), (0,), (64,)])
def test_a_small_tensor_is_taken_whole(shape):
    tensor = torch.randn(shape)
    assert torch.equal(sample(tensor, 64), tensor.flatten())


@pytest.mark.parametrize("channels", [3, 8, 12])
def test_every_channel_is_visited(channels):
    values = sample(torch.arange(channels).repeat(64 * 6, 1), 64)
    assert len(values) <= 64
    assert set(values.tolist()) == set(range(channels))


@pytest.mark.parametrize("view", [torch.t, lambda x: x[:, 3], lambda x: x[5:], lambda x: x[:1].expand(100, -1)])
def test_the_layout_does_not_change_the_sample(view):
    tensor = view(torch.randn(100, 30))
    assert torch.equal(sample(tensor, 16), sample(tensor.clone(memory_format=torch.contiguous_format), 16))


def test_memory_order_spares_the_copy():
    images = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
    assert sample(in_memory_order(images), 16).data_ptr() == images.data_ptr()
