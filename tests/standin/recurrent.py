"""Recurrent layers. Off the CPU torch calls fused cells, and cuDNN draws the dropout between layers by itself."""

import functools

import torch

from tests.standin.card import Key, card

aten = torch.ops.aten
LAYERS = [op for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu) for op in (layer.input, layer.data)]


def _gates(product, bias):
    return product.float() if bias is None else product.float() + bias


def _lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _gates(of_input, input_bias) + _gates(of_hidden, hidden_bias)
    i, f, g, o = gates.chunk(4, dim=1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    hidden = o.sigmoid() * cell.tanh()
    return hidden.to(of_input.dtype), cell.to(of_input.dtype), gates.to(of_input.dtype)


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _gates(of_input, input_bias).chunk(3, dim=1)
    hidden_r, hidden_z, hidden_n = _gates(of_hidden, hidden_bias).chunk(3, dim=1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return ((1 - z) * n + z * hidden).to(of_input.dtype), of_input


def _layer(op, *args):
    """cuDNN seeds a generator from the device's, and goes on with it until the device's is seeded or set again."""
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=True))
    devices = card.generator
    if named["train"] and named["dropout"] > 0:
        if card.rnn_generator is None:
            card.rnn_generator = torch.Generator().manual_seed(int(torch.randint(2**31, (), generator=devices)))
        card.generator = card.rnn_generator
    try:
        return op._op_dk(Key.CompositeImplicitAutograd, *args)
    finally:
        card.generator = devices


COMPOSITES = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    **{op: functools.partial(_layer, op) for op in LAYERS},
}
