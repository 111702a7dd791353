"""Layers of the real bitsandbytes and torchao. Each imports its library when it is built."""

import torch
from torch import nn

WIDTH = 64
PLANTED = 2e5


# Those of bitsandbytes are quantized when they are first moved to a device.
def four_bits(linear, storage=torch.uint8, compute=torch.float16):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(
        linear.in_features,
        linear.out_features,
        linear.bias is not None,
        compute,
        quant_type="nf4",
        quant_storage=storage,
    )
    layer.load_state_dict(linear.state_dict())
    return layer.requires_grad_(False)


def eight_bits(linear):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear8bitLt(linear.in_features, linear.out_features, has_fp16_weights=False)
    layer.load_state_dict(linear.state_dict())
    return layer.requires_grad_(False)


class NF4(nn.Module):
    def __init__(self, linear):
        from torchao.quantization import to_nf4

        super().__init__()
        self.weight = nn.Parameter(to_nf4(linear.weight.detach(), 64, 16), requires_grad=False)

    def forward(self, hidden):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(hidden, self.weight)


def float8(linear):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(linear, config=Float8LinearConfig(emulate=True))


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


LAYERS = {
    "4 bits": four_bits,
    "4 bits stored as bf16": lambda linear: four_bits(linear, torch.bfloat16),
    "8 bits": eight_bits,
    "NF4": NF4,
    "float8": float8,
}
