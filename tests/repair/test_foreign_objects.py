"""Batches, tensors and buffers as libraries make them."""

import io
from collections import UserDict

import torch
import torch.nn.functional as F

from lightning_amp_guard import AmpGuard
from tests.models import Regressor, assert_identical, batches, fit, only_incident

OPTIONS = {"init_scale": 1024}


def last_gradients(model, loss, items, *, enabled=True, after=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with AmpGuard(model, **OPTIONS, enabled=enabled) as guard:
        for item in items:
            guard.backward(loss, item, optimizer=optimizer)
            optimizer.step()
            after()
    return guard, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def test_a_buffer_that_a_write_gives_a_graph_is_rid_of_it_for_the_redo():
    def train(enabled):
        model = Regressor()
        model.register_buffer("memory", torch.zeros_like(model.head.bias))

        def loss(batch):
            model.memory += model.head.bias.tanh()
            return F.mse_loss(model(batch[0]) + model.memory, batch[1]) / 8

        return last_gradients(model, loss, batches(6, hot=[5]), enabled=enabled, after=model.memory.detach_)

    (guard, gradients), (_, wanted) = train(True), train(False)
    assert list(guard.plan) == ["stem"] and (gradients - wanted).norm() < 0.01 * wanted.norm()


def test_a_buffered_writer_with_no_file_behind_it_is_no_hindrance():
    model = Regressor()
    model.sink = io.BufferedWriter(io.BytesIO())
    assert only_incident(fit(model, batches(2, hot=[1]), OPTIONS)).repaired


def test_a_mapping_with_no_truth_value_serves_as_a_batch():
    class Tensors(UserDict):
        def __bool__(self):
            raise RuntimeError("ambiguous")

    def train(kind):
        model, items = Regressor(), [kind(x=x, y=y) for x, y in batches(4, hot=[3])]
        return last_gradients(model, lambda batch: F.mse_loss(model(batch["x"]), batch["y"]) / 8, items)[1]

    assert_identical(train(Tensors), train(dict))


def test_the_line_by_which_a_subclass_passes_a_call_on_is_not_blamed():
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    model, items = Regressor(), [(x.as_subclass(Tagged), y) for x, y in batches(1, hot=[0])]
    guard, _ = last_gradients(model, lambda batch: F.mse_loss(model(batch[0]), batch[1]) / 8, items)
    assert "models.py" in guard.incidents[0].source


def test_an_edit_to_a_batch_that_the_data_set_holds_is_not_called_lost():
    class Graph:
        def __init__(self, x, y):
            self.x, self.y = x, y

    class Model(Regressor):
        def training_step(self, graph, batch_idx):
            graph.x = graph.x / 2
            return F.mse_loss(self(graph.x), graph.y) / 8

    graphs = [Graph(2 * x, y) for x, y in batches(4, hot=[3])]
    loader = torch.utils.data.DataLoader(graphs, batch_size=None, collate_fn=lambda graph: graph)
    incident = only_incident(fit(Model(), loader, OPTIONS))
    assert incident.repaired and "not exact" not in str(incident)
