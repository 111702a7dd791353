"""Getting into the Trainer's loops, and reading where they are."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._utils.patches import patched


def after_fit(trainer: Trainer, hook: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `hook` when a fit has run to its end, after the hooks for that."""
    original = trainer.fit_loop.on_run_end

    def on_run_end() -> None:
        original()
        hook()

    return patched(trainer.fit_loop, on_run_end=on_run_end)


@contextlib.contextmanager
def before_evaluation_ends(trainer: Trainer, hook: Callable[[str], None]) -> Iterator[None]:
    """Call `hook(stage)` after the last batch of every evaluation or prediction loop, ahead of the epoch's hooks."""

    def on_run_end(original: Callable[[], Any]) -> Any:
        assert trainer.state.stage is not None
        hook(trainer.state.stage.value)
        return original()

    with contextlib.ExitStack() as stack:
        for loop in _evaluation_loops(trainer):
            stack.enter_context(patched(loop, on_run_end=functools.partial(on_run_end, loop.on_run_end)))
        yield


@contextlib.contextmanager
def after_loops_end(trainer: Trainer, hook: Callable[[], None]) -> Iterator[None]:
    """Call `hook` when a fit, an evaluation or a prediction has run to its end, after the hooks for that."""

    def on_run_end(original: Callable[[], Any]) -> Any:
        result = original()
        hook()
        return result

    with contextlib.ExitStack() as stack:
        for loop in (trainer.fit_loop, *_evaluation_loops(trainer)):
            stack.enter_context(patched(loop, on_run_end=functools.partial(on_run_end, loop.on_run_end)))
        yield


def _evaluation_loops(trainer: Trainer) -> tuple[Any, ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop


def reducing_once(strategy: Any, repeating: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Under manual optimization the strategy arms DDP's reducer, which must sit out a pass that it is `repeating`."""

    def unless_repeating(method: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: None if repeating() else method(*args)

    methods = {name: unless_repeating(getattr(strategy, name)) for name in ("pre_backward", "post_backward")}
    return patched(strategy, **methods)


@contextlib.contextmanager
def bare_steps(trainer: Trainer) -> Iterator[None]:
    """A context in which the strategy calls the module itself, unprofiled, and a closure zeroes no gradient."""
    with (
        patched(trainer, profiler=PassThroughProfiler()),
        patched(trainer.strategy, _model=trainer.lightning_module),
        patched(trainer.fit_loop.epoch_loop.automatic_optimization, _make_zero_grad_fn=lambda *_: None),
    ):
        yield


def make_closure(trainer: Trainer, arguments: tuple[Any, ...]) -> Any:
    """Return Lightning's closure for a replay of one batch under automatic optimization."""
    kwargs = OrderedDict((str(position), value) for position, value in enumerate(arguments))
    return trainer.fit_loop.epoch_loop.automatic_optimization._make_closure(kwargs, trainer.optimizers[0], 0)


def has_one_loader(trainer: Trainer) -> bool:
    """Whether the evaluation loop that is running has a single data loader."""
    loop = trainer.predict_loop if trainer.predicting else trainer._evaluation_loop
    return loop.num_dataloaders == 1


def give_nan_result(trainer: Trainer, closure: Any) -> Tensor:
    """Let a closure that raised hand Lightning a NaN loss."""
    loss = torch.full((), torch.nan, device=trainer.strategy.root_device)
    closure._result = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls(loss)
    return loss


def restart_static_graph(trainer: Trainer) -> None:
    """Under manual optimization, Lightning itself ends the first step of a static graph. Have it do so again."""
    if hasattr(trainer.strategy, "_pl_static_graph_delay_done"):
        trainer.strategy._pl_static_graph_delay_done = False


@contextlib.contextmanager
def intercept_closures(trainer: Trainer, wrap: Callable[..., Any]) -> Iterator[None]:
    """Under automatic optimization, run `wrap(make, arguments, index)` in place of each batch's closure.

    `make(arguments)` builds Lightning's own closure for that batch, which runs the step, the hooks and backward.
    """
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    original = loop._make_closure

    def _make_closure(kwargs: OrderedDict[str, Any], optimizer: Optimizer, batch_idx: int) -> Any:
        names = list(kwargs)

        def make(arguments: tuple[Any, ...]) -> Any:
            return original(OrderedDict(zip(names, arguments, strict=True)), optimizer, batch_idx)

        return wrap(make, tuple(kwargs.values()), batch_idx)

    with patched(loop, _make_closure=_make_closure):
        yield


def hold_schedulers(trainer: Trainer, held: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Keep the schedulers that follow optimizer steps from stepping whenever `held()`."""
    loop = trainer.fit_loop.epoch_loop
    original = loop.update_lr_schedulers

    def update_lr_schedulers(interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not held():
            original(interval, update_plateau_schedulers)

    return patched(loop, update_lr_schedulers=update_lr_schedulers)


def skip_idle_hooks(callback: Callback, idle: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """Lightning passes over a hook that is not callable, and enters its profiler for every other, even an empty one."""
    return patched(callback, **dict.fromkeys(idle))


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.accumulate_grad_batches > 1 and trainer.fit_loop._should_accumulate()


def is_tuning(trainer: Trainer) -> bool:
    """Whether `lr_find` is at work, which drives a run to divergence on purpose."""
    return any(type(callback).__name__ == "_LRCallback" for callback in trainer.callbacks)  # type: ignore[attr-defined]


def loop_state(trainer: Trainer) -> list[dict[Any, Any]]:
    """What a step may change outside the model: the step count and the learning rates."""
    strategy, progress = trainer.strategy, trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    holders = [vars(progress.total), vars(progress.current)]
    for optimizer in strategy.optimizers:
        holders += optimizer.param_groups
    for config in strategy.lr_scheduler_configs:
        holders += map(vars, [config.scheduler, *getattr(config.scheduler, "_schedulers", ())])
    return holders


def before_update(plugin: Any, model: LightningModule, optimizer: Optimizer) -> None:
    """Run the `on_before_optimizer_step` hooks and clip the gradients."""
    plugin._after_closure(model, optimizer)


def note_skipped(optimizer: Optimizer) -> None:
    """Spare the user torch's warning that the scheduler stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
