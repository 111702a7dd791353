"""Repairs on a card that the run nearly fills, and what they may ask of the host."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import GuardedPrecision
from lightning_amp_guard._diagnosis import search
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils import memory
from tests.models import Apply, count_updates, only_incident


@pytest.fixture
def rows(gpu):
    """CUDA's allocator works in blocks of megabytes, so a limit bites only on a far larger batch."""
    return 2**17 if gpu.is_real else 2048


@pytest.fixture
def free_on_host(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "_free", lambda: size)


class Net(L.LightningModule):
    def __init__(self, *layers, optimizer=torch.optim.SGD):
        super().__init__()
        self.layers, self.optimizer = nn.Sequential(*layers), optimizer

    def training_step(self, inputs, batch_idx):
        return F.layer_norm(self.layers(inputs).float(), (4,))[:, 0].square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.gradient = next(weight for weight in self.parameters() if weight.requires_grad).grad.cpu()

    def configure_optimizers(self):
        return self.optimizer([weight for weight in self.parameters() if weight.requires_grad], lr=0.0)


def hot(layer, size=1e6):
    layer.weight.data *= size
    return layer


def deep():
    torch.manual_seed(0)
    blocks = (layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.Tanh()))
    return Net(nn.Linear(4, 32), *blocks, nn.Linear(32, 4), hot(nn.Linear(4, 4)))


def shallow():
    """One activation and its gradients are all of its memory, so that the host is of no help."""
    torch.manual_seed(0)
    return Net(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 4), hot(nn.Linear(4, 4)))


def fit_at(gpu, share, build, batches, options=None, **trainer_options):
    """A guarded run, on a card of which the stock run would fill `share`."""
    gpu.fill(share, lambda: gpu.fit(build(), batches, gpu.stock(), **trainer_options))
    return gpu.fit(build(), batches, GuardedPrecision(init_scale=16.0, **options or {}), **trainer_options)


@pytest.mark.parametrize(("build", "host_is_full"), [(deep, False), (deep, True), (shallow, False)])
def test_a_fault_is_repaired_on_a_full_card_as_on_an_empty_one(gpu, rows, free_on_host, build, host_is_full):
    batches = [torch.randn(rows, 4)]
    roomy = gpu.fit(build(), batches, GuardedPrecision(init_scale=16.0))
    free_on_host(0 if host_is_full else 2**40)
    tight = fit_at(gpu, 0.85, build, batches)
    incident, wanted = only_incident(tight), only_incident(roomy)
    assert (incident.action, incident.module, incident.plan) == ("promoted", wanted.module, wanted.plan)
    assert incident.error == pytest.approx(wanted.error, abs=1e-3)
    assert ("pieces" in str(incident)) == (host_is_full or build is shallow)
    assert count_updates(tight) == [(1, 0)]
    assert torch.equal(tight.model.gradient, roomy.model.gradient)


@pytest.mark.standin
def test_replays_take_at_most_half_of_the_hosts_free_memory_and_give_it_back(gpu, rows, free_on_host):
    batches = [torch.randn(rows, 4)]
    card = gpu.memory_needed(lambda: gpu.fit(deep(), batches, gpu.stock())) / 0.85
    free_on_host(card)
    gpu.limit(card)
    with gpu.measure() as usage:
        assert only_incident(gpu.fit(deep(), batches, GuardedPrecision(init_scale=16.0))).action == "promoted"
    assert card / 4 < usage.peak_host_bytes <= card / 2
    assert memory.host_budget() == pytest.approx(0.4 * card)


def test_an_index_into_the_whole_batch_does_not_bring_the_gpu_down(gpu, rows):
    class Paired(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0][batch[1]], batch_idx)

    batches = [(torch.randn(rows, 4), torch.randperm(rows))]
    incident = only_incident(fit_at(gpu, 0.85, lambda: Paired(*shallow().layers), batches))
    assert incident.action == "skipped"
    assert "fp32 fits in memory only with the batch in pieces" in str(incident)
    gpu.synchronize()


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).half().requires_grad_(False)
        self.down, self.up = nn.Linear(width, 1, bias=False), nn.Linear(1, width, bias=False)

    def forward(self, x):
        return x + (self.base(x) + self.up(self.down(x))) / 8


@pytest.mark.parametrize(("frozen", "leads"), [(True, True), (False, False)])
def test_a_fault_is_repaired_with_a_frozen_half_backbone_on_most_of_the_card(gpu, monkeypatch, frozen, leads):
    """With no leads, the search starts from a model that is all in fp32, which the card cannot hold."""
    width = 4096 if gpu.is_real else 256
    monkeypatch.setattr(search, "_MOST_FALSE_LEADS", int(leads))

    def build():
        torch.manual_seed(0)
        faulty = hot(nn.Linear(width, width if frozen else 4), 9e4 * width**0.5 / 2)
        layers = [faulty.half().requires_grad_(False), nn.LayerNorm(width), nn.Linear(width, 4)] if frozen else [faulty]
        return Net(*(Adapted(width) for _ in range(7)), *layers)

    trainer = fit_at(gpu, 0.6, build, [4 * torch.randn(4, width)] * 2)
    assert only_incident(trainer).plan == {"layers.7": torch.float32}
    assert count_updates(trainer) == [(2, 0)]


def doubling():
    """Its repair hands on fp32 to a long row of layers that follow their inputs."""
    torch.manual_seed(0)
    return Net(
        hot(nn.Linear(4, 64), 1e5), Apply(lambda x: (x / 1e5).sin()), *(nn.Tanh() for _ in range(16)), nn.Linear(64, 4)
    )


def test_a_plan_that_does_not_fit_is_named_and_not_adopted(gpu, rows):
    batches = [torch.randn(rows, 4) * size for size in (0.01, 1.0, 0.01)]
    trainer = fit_at(gpu, 0.85, doubling, batches, {"allow_bf16": False})
    incident = only_incident(trainer)
    assert (incident.cause, incident.action, trainer.precision_plugin.plan) == ("overflow", "skipped", {})
    assert "under plan={'layers.0': 'float32'}, but then runs out of memory" in str(incident)
    assert count_updates(trainer) == [(2, 1)]


def test_bf16_takes_the_place_of_a_plan_that_does_not_fit(gpu, rows):
    gpu.require_ampere()
    trainer = fit_at(gpu, 0.85, doubling, [torch.randn(rows, 4)] * 2, {"allow_bf16": True, "max_fp32_share": 1.0})
    assert only_incident(trainer).action == "bf16"


def test_a_module_that_is_merely_near_the_limit_is_left_out_if_there_is_no_room(gpu, rows):
    inputs = torch.randn(rows, 4)

    def build():
        layers = doubling().layers
        hot(layers[0], 5e4 / layers[0](inputs).abs().max().item())
        return Net(*layers, hot(nn.Linear(4, 4), 1e7))

    assert "layers.0" in gpu.fit(build(), [inputs], GuardedPrecision(init_scale=16.0)).precision_plugin.plan
    trainer = fit_at(gpu, 0.85, build, [inputs] * 4, {"allow_bf16": False})
    assert trainer.precision_plugin.plan == {"layers.19": torch.float32}
    assert count_updates(trainer) == [(4, 0)]


def test_a_precaution_is_withdrawn_when_a_larger_batch_does_not_fit_under_it(gpu, rows, caplog):
    inputs = torch.randn(rows, 4)

    def build():
        model = doubling()
        hot(model.layers[0], 5e4 / model.layers[0](inputs[:8]).abs().max().item())
        return model

    batches = [inputs[:8]] * 5 + [inputs[:8].repeat(rows // 8, 1)] * 2
    trainer = fit_at(gpu, 0.85, build, batches, {"allow_bf16": False})
    assert "no step has failed yet" in str(only_incident(trainer))
    assert "as a precaution goes back" in caplog.text
    assert trainer.precision_plugin.plan == {}
    assert count_updates(trainer) == [(7, 0)]


@pytest.mark.standin
@pytest.mark.parametrize("share", [0.7, 0.9])
def test_a_plan_leaves_room_for_the_state_that_the_optimizer_has_yet_to_make(gpu, share):
    def build():
        layers = doubling().layers
        return Net(*layers, nn.Linear(4, 128), nn.Linear(128, 512), nn.Linear(512, 4), optimizer=torch.optim.Adam)

    faulty, sound = torch.randn(512, 4), torch.randn(512, 4) / 100
    gpu.fill(share, lambda: gpu.fit(build(), [sound / 100] * 8, gpu.stock()))
    trainer = gpu.fit(build(), [faulty, sound, sound], GuardedPrecision(init_scale=16.0))
    assert only_incident(trainer).action == ("promoted" if share < 0.8 else "skipped")


@pytest.mark.parametrize("host_is_full", [False, True])
def test_accumulated_batches_take_no_room_on_the_card_nor_more_than_the_host_has(gpu, rows, free_on_host, host_is_full):
    def build():
        return Net(*deep().layers[:-1])

    free_on_host(4 * rows * 16 if host_is_full else 2**40)
    batches = [torch.randn(rows, 4)] * 8
    if host_is_full:
        with pytest.warns(UserWarning, match="too little free memory to keep the batches"):
            trainer = fit_at(gpu, 0.9, build, batches, accumulate_grad_batches=8)
    else:
        trainer = fit_at(gpu, 0.9, build, batches, accumulate_grad_batches=8)
    assert count_updates(trainer) == [(1, 0)]


def test_going_back_restores_the_generator_of_each_device_that_the_model_is_on(device):
    window = Window(ModelState(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).to(device))), torch.device("cpu"))
    draws = []
    for _ in range(2):
        window.add(())
        draws.append(torch.rand(4, device=device).tolist())
        torch.rand(4, device=device)
    assert [torch.rand(4, device=device).tolist() for _ in window.rewind()] == draws
