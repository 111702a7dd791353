import math
import pickle
from functools import partial

import lightning as L
import pytest
import torch
from torch.amp import GradScaler

from lightning_amp_guard._frontends.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.scale_log import ScaleHistory, Update
from tests.callbacks.support import Model, OpsPerStep, curve, events, fit, same_weights

FUSED = partial(torch.optim.Adam, fused=True)


class Wrapper(torch.optim.Optimizer):
    """Like many third-party wrappers, it skips Optimizer.__init__ and so takes no hooks."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, lr=1e-3)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()


class Truth(L.Callback):
    def __init__(self):
        self.scales = {}

    def on_train_batch_end(self, trainer, *args):
        self.scales[trainer.global_step] = trainer.precision_plugin.scaler.get_scale()


def scaler(**options):
    return GradScaler("cpu", **{"init_scale": 1024.0, "growth_interval": 4} | options)


@pytest.mark.parametrize("optimizer", [None, FUSED, Wrapper])
def test_logs_every_change_between_logging_steps(tmp_path, optimizer):
    monitor, truth = LossScaleMonitor(), Truth()
    model = Model(bad={1, 2, 9}, optimizer=optimizer)
    trainer = fit(model, [monitor, truth], 12, logs=tmp_path, scaler=scaler())
    assert curve(tmp_path, board.LOSS_SCALE) == {0: 10, 2: 9, 3: 8, 7: 9, 10: 8, 12: 8}
    assert curve(tmp_path, board.SKIPPED) == {0: 0, 2: 1, 3: 2, 7: 2, 10: 3, 12: 3}
    assert all(truth.scales[step] == scale for step, scale in monitor.history[1:])
    assert (monitor.applied_updates, monitor.skipped_updates) == ({0: 9}, {0: 3})
    assert not trainer.callback_metrics and not trainer.logged_metrics


def test_follows_uneven_factors_exactly():
    monitor, truth = LossScaleMonitor(), Truth()
    fit(Model(bad={1, 2, 9}), [monitor, truth], 20, scaler=scaler(growth_factor=1.7, backoff_factor=0.3))
    assert all(truth.scales[step] == scale for step, scale in monitor.history[1:])


def test_follows_a_scaler_with_a_floor():
    class Floored(GradScaler):
        def update(self, new_scale=None):
            super().update(new_scale)
            super().update(max(self.get_scale(), 512.0))

    monitor = LossScaleMonitor()
    fit(Model(bad={0, 1, 2}), [monitor], 4, scaler=Floored("cpu", init_scale=1024.0))
    assert monitor.history == [(0, 1024), (1, 512)]


@pytest.mark.parametrize("optimizer", [None, FUSED])
def test_adds_no_op_to_a_step_and_changes_nothing(optimizer):
    plain, watched = OpsPerStep(), OpsPerStep()
    models = [Model(bad={2}, optimizer=optimizer) for _ in range(2)]
    fit(models[0], [plain], 6, scaler=scaler())
    trainer = fit(models[1], [watched, LossScaleMonitor()], 6, scaler=scaler())
    assert watched.steps == plain.steps
    assert same_weights(*models)
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks


class TwoOptimizers(Model):
    """The second optimizer steps twice a batch, and only it gets bad gradients."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        for optimizer, index in ((first, None), (second, batch_idx), (second, None)):
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch, index))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[0].parameters(), lr=1e-3), self.optimizer(self.net[2].parameters())]


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, FUSED])
def test_counts_for_each_optimizer(tmp_path, optimizer):
    monitor = LossScaleMonitor()
    trainer = fit(TwoOptimizers(bad={1, 3}, optimizer=optimizer), [monitor], 4, logs=tmp_path, scaler=scaler())
    assert (monitor.applied_updates, monitor.skipped_updates) == ({0: 4, 1: 6}, {0: 0, 1: 2})
    assert monitor.history[-1][1] == trainer.precision_plugin.scaler.get_scale()
    assert curve(tmp_path, f"{board.SKIPPED}/optimizer_1")[12] == 2


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_step_that_returns_none_is_no_update():
    class Abstains(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 3 else self.loss(batch, batch_idx)

    monitor = LossScaleMonitor()
    fit(Abstains(), [monitor], 6, scaler=scaler(), accumulate_grad_batches=2)
    assert (monitor.applied_updates, monitor.skipped_updates, monitor.history) == ({0: 2}, {0: 0}, [(0, 1024)])


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("bf16-mixed", None), ("32-true", partial(torch.optim.LBFGS, max_iter=3))]
)
def test_counts_updates_where_there_is_no_scale(tmp_path, precision, optimizer):
    monitor = LossScaleMonitor()
    fit(Model(optimizer=optimizer), [monitor], 3, logs=tmp_path, precision=precision)
    assert (monitor.applied_updates, monitor.history) == ({0: 3}, [])
    assert curve(tmp_path, board.SKIPPED) == {3: 0}
    assert board.LOSS_SCALE not in events(tmp_path).Tags()["scalars"]


def test_the_search_at_the_start_is_no_collapse():
    monitor = LossScaleMonitor()
    fit(Model(bad=range(14)), [monitor], 16)
    assert not monitor.collapsed


def test_warns_once_of_a_collapse_and_survives_a_scale_of_zero(tmp_path):
    monitor = LossScaleMonitor()
    with pytest.warns(UserWarning) as caught:
        fit(Model(bad=range(99)), [monitor], 8, logs=tmp_path, scaler=scaler(backoff_factor=2.0**-30))
    (warning,) = (str(entry.message) for entry in caught if "amp-guard" in str(entry.message))
    assert "step 0: the loss scale has collapsed, from 2^10 at step 0 to 2^-20" in warning
    assert monitor.collapsed
    assert curve(tmp_path, board.LOSS_SCALE)[8] == -150


def play(history, outcomes, scale):
    """The steps at which a collapse begins."""
    found = []
    for step, applied in enumerate(outcomes):
        before, scale = scale, scale if applied else scale / 2
        found += [step] * history.note_update(step, Update(0, applied, before, scale), floor=1.0)
    return found


@pytest.mark.parametrize(
    ("outcomes", "collapses"),
    [
        ([True] * 30 + [False] * 8 + [True] * 30, []),
        ([True] * 30 + [False] * 12, [39]),
        (([True] * 9 + [False]) * 40, [309]),
        (([True] * 30 + [False] * 10) * 2, [39, 79]),
    ],
)
def test_what_counts_as_a_collapse(outcomes, collapses):
    assert play(ScaleHistory(), outcomes, 2.0**30) == collapses


def test_history_is_bounded():
    history = ScaleHistory()
    for step in range(100_000):
        history.note_scale(step, math.ldexp(1, step % 2))
    assert history.changes[-1] == (99_999, 2)
    assert len(pickle.dumps(history)) < 25_000


def test_a_checkpoint_has_a_fused_optimizers_latest_verdicts(tmp_path):
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "last", every_n_train_steps=3)
    fit(Model(bad={2}, optimizer=FUSED), [LossScaleMonitor(), saver], 4, scaler=scaler(), enable_checkpointing=True)
    monitor = LossScaleMonitor()
    monitor.load_state_dict(torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]["LossScaleMonitor"])
    assert (monitor.applied_updates, monitor.skipped_updates) == ({0: 2}, {0: 1})
