"""One way to train a model through each front end, guarded or stock. The `front_end` fixture gives each in turn.

A model is a LightningModule whose `training_step(batch, batch_idx)` returns the loss, and that has one optimizer. The
step may call `self.log` and `self.optimizers()`, and use nothing else of Lightning's.

To add a front end, write a subclass of `FrontEnd` and list it in `FRONT_ENDS`. One that has a loop of the user's can
derive from `Loop`, as `FabricLoop` does.
"""

import contextlib
import functools
import os

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_amp_guard import AmpGuard, GuardedPrecision, GuardedScaler, cuda_numerics
from tests.models import QUIET, batches
from tests.runs import Job, Run


class FrontEnd:
    """Subclasses write `fit` and `run_stage`, and tests call the rest."""

    name: str
    constructor: str
    """How a message begins the call that would pass an option."""
    has_trainer = False
    """Whether logged values are kept, stages have names, and an incident calls the step `training_step`."""
    latest: Run
    """The last run, also if it raised."""

    def train(self, model, loader=None, options=None, **how) -> Run:
        """Train under the guard, which gets `options`. `how` are the other fields of `Job`."""
        return self._train(Job(model, batches() if loader is None else loader, options or {}, **how))

    def train_stock(self, model, loader=None, options=None, **how) -> Run:
        """Train with no guard. Of `options`, the dtype and those of `GradScaler` count."""
        return self.train(model, loader, options, guarded=False, **how)

    def train_fp32(self, model, loader=None, **how) -> Run:
        return self.train_stock(model, loader, {"dtype": torch.float32}, **how)

    def evaluate(self, model, loader, options=None, stage="predict") -> Run:
        """Run the model's step of this stage under the guard, in eval mode and with no gradients."""
        self.latest = run = Run(model)
        self.run_stage(Job(model, loader, options or {}), run, stage)
        return run

    def name_of_stage(self, stage):
        """What an incident calls this stage."""
        return stage if self.has_trainer else "run"

    def fit(self, job: Job, run: Run) -> None:
        """Train `job.model`. Set `run.guard` before the first step, and the other fields of `run` by the end."""
        raise NotImplementedError

    def run_stage(self, job: Job, run: Run, stage: str) -> None:
        """Evaluate `job.model`, and set `run.guard` and `run.outputs`."""
        raise NotImplementedError

    def _train(self, job):
        self.latest = run = Run(job.model)
        numerics = contextlib.nullcontext() if job.guarded or job.dtype == torch.float32 else cuda_numerics()
        with numerics, overriding(job.model, training_step=run.counting(type(job.model).training_step)):
            self.fit(job, run)
        run.finish()
        return run


@contextlib.contextmanager
def overriding(model, **attributes):
    """Give the model a subclass of the same name for a while."""
    original = type(model)
    model.__class__ = type(original.__name__, (original,), {"__module__": original.__module__, **attributes})
    try:
        yield
    finally:
        model.__class__ = original


class Automatic(FrontEnd):
    """A Trainer with automatic optimization."""

    name, constructor, has_trainer = "automatic", "GuardedPrecision(", True

    def fit(self, job, run):
        clipping = {"gradient_clip_val": job.clip, "gradient_clip_algorithm": job.clip_by}
        self.fit_with(job, run, accumulate_grad_batches=job.accumulate, **clipping)

    def fit_with(self, job, run, **settings):
        callbacks = [BeforeBatch(job.before_batch)] if job.before_batch else []
        trainer = self.trainer(job, run, max_epochs=job.epochs, callbacks=callbacks, limit_val_batches=0, **settings)
        trainer.fit(job.model, job.loader, ckpt_path=job.resume)
        run.optimizer, run.save = trainer.optimizers[0], trainer.save_checkpoint
        run.logged, run.steps = dict(trainer.callback_metrics), trainer.global_step

    def run_stage(self, job, run, stage):
        trainer = self.trainer(job, run)
        if stage == "predict":
            run.outputs = trainer.predict(job.model, job.loader)
        else:
            (run.logged,) = getattr(trainer, stage)(job.model, job.loader, verbose=False)

    def trainer(self, job, run, **settings):
        if job.guarded:
            run.guard = GuardedPrecision(**job.options)
            settings["plugins"] = [run.guard]
        elif job.dtype == torch.float16:
            settings["plugins"] = [MixedPrecision("16-mixed", "cpu", job.stock_scaler())]
        else:
            settings["precision"] = "bf16-mixed" if job.dtype == torch.bfloat16 else "32-true"
        return L.Trainer(accelerator="cpu", **QUIET, **settings)


class BeforeBatch(L.Callback):
    def __init__(self, function):
        self.function = function

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.function(batch_idx, trainer.precision_plugin)


class Manual(Automatic):
    """A Trainer with manual optimization. Its step accumulates, clips and updates around the model's own."""

    name = "manual"

    def fit(self, job, run):
        compute_loss, accumulate, clipping = type(job.model).training_step, job.accumulate, (job.clip, job.clip_by)
        clips_in_the_step = job.clip and job.guarded

        def training_step(self, batch, batch_idx):
            optimizer, loss = self.optimizers(), compute_loss(self, batch, batch_idx)
            if loss is not None:
                self.manual_backward(loss / accumulate)
            if loss is not None and ((batch_idx + 1) % accumulate == 0 or self.trainer.is_last_batch):
                if clips_in_the_step:
                    self.clip_gradients(optimizer, *clipping)
                optimizer.step()
                optimizer.zero_grad()

        methods = {"training_step": training_step, "automatic_optimization": False}
        if job.clip and not job.guarded:  # In a stock manual step, `clip_gradients` would clip scaled gradients.
            methods["on_before_optimizer_step"] = lambda self, optimizer: self.clip_gradients(optimizer, *clipping)
        with overriding(job.model, **methods):
            self.fit_with(job, run)


class Loop(FrontEnd):
    """`AmpGuard` in a plain loop. Stock is `autocast` and `GradScaler`."""

    name, constructor = "loop", "AmpGuard(..., "

    def set_up(self, model, *optimizers):
        """Returns the model and the optimizers as the loop uses them, and keywords for `AmpGuard`."""
        return model, *optimizers, {}

    def guard(self, model, options):
        return AmpGuard(model, **options)

    def loss_of(self, model, item):
        return model.training_step(*item)

    def backward(self, loss):
        loss.backward()

    def fit(self, job, run):
        run.optimizer = bare_optimizer = job.model.configure_optimizers()
        with overriding(job.model, log=ignore, optimizers=lambda _: bare_optimizer), contextlib.ExitStack() as stack:
            model, optimizer, keywords = self.set_up(job.model, bare_optimizer)
            if job.guarded:
                run.guard = owner = stack.enter_context(self.guard(model, keywords | job.options))
            else:
                owner = job.stock_scaler()
            parts = {"guard": owner, "model": job.model, "optimizer": bare_optimizer}
            for _ in range(load(parts, job.resume) if job.resume else 0, job.epochs):
                for window in job.windows():
                    for _, batch_idx in window if job.before_batch else ():
                        job.before_batch(batch_idx, run.guard)
                    (self.update if job.guarded else self.update_stock)(job, model, window, optimizer, owner)
                    run.steps += 1
        run.save = functools.partial(save, parts, job.epochs)

    def update(self, job, model, window, optimizer, guard):
        step = model.training_step
        if guard.backward(lambda item: step(*item), *window, optimizer=optimizer).ok:
            clip(job)
        optimizer.step()

    def update_stock(self, job, model, window, optimizer, scaler):
        optimizer.zero_grad()
        for item in window:
            with torch.autocast("cpu", job.dtype) if job.dtype != torch.float32 else contextlib.nullcontext():
                loss = self.loss_of(model, item)
            self.backward(scaler.scale(loss / len(window)))
        scaler.unscale_(optimizer)
        clip(job)
        scaler.step(optimizer)
        scaler.update()

    def run_stage(self, job, run, stage):
        with overriding(job.model, log=ignore):
            model, keywords = self.set_up(job.model.eval())
            step = getattr(model, step_of(stage))
            with self.guard(model, keywords | job.options) as run.guard, torch.inference_mode():
                run.outputs = [run.guard.run(step, batch, index) for index, batch in enumerate(job.loader)]
        job.model.train()


class FabricLoop(Loop):
    """`AmpGuard` under Fabric."""

    name = "fabric"

    def set_up(self, model, *optimizers):
        self.fabric = L.Fabric(accelerator="cpu")
        wrapped = self.fabric.setup(model, *optimizers)
        return *(wrapped if optimizers else [wrapped]), {"fabric": self.fabric}

    def backward(self, loss):
        self.fabric.backward(loss)


class ScalerLoop(Loop):
    """`GuardedScaler` in the loop of a stock run. The model's step is one call of it, as under `guard_trainer`."""

    name, constructor = "scaler", "GuardedScaler(..., "

    def guard(self, model, options):
        return OwnState(model, **options)

    def fit(self, job, run):
        with overriding(job.model, **as_forward(job.model, "training_step")):
            super().fit(job, run)

    def loss_of(self, model, item):
        output = model(item=item)
        return output["loss"] if isinstance(output, dict) else output

    update = Loop.update_stock

    def run_stage(self, job, run, stage):
        with (
            overriding(job.model, log=ignore, **as_forward(job.model, step_of(stage))),
            self.guard(job.model.eval(), job.options) as run.guard,
            torch.inference_mode(),
            torch.autocast("cpu", job.dtype),
        ):
            run.outputs = [job.model(item=(batch, index)) for index, batch in enumerate(job.loader)]
        job.model.train()


class OwnState(GuardedScaler):
    """Gives and takes the guard's part of its state, which is what the other front ends have."""

    def state_dict(self):
        return super().state_dict()["GuardedPrecision"]

    def load_state_dict(self, state):
        super().load_state_dict(state.get("scaler", {}) | {"GuardedPrecision": state})


class HuggingFace(FrontEnd):
    """`guard_trainer`. The model's step is its forward pass, so all of it is under autocast, as it is elsewhere."""

    name, constructor = "hugging_face", "guard_trainer(trainer, "

    def fit(self, job, run):
        from tests.frontends.hugging_face.adapter import fit  # It imports transformers, which takes seconds.

        run.optimizer = optimizer = job.model.configure_optimizers()
        with overriding(
            job.model, log=ignore, optimizers=lambda _: optimizer, **as_forward(job.model, "training_step")
        ):
            fit(job, run)

    def run_stage(self, job, run, stage):
        from tests.frontends.hugging_face.adapter import run_stage

        with overriding(job.model, log=ignore, **as_forward(job.model, step_of(stage))):
            run_stage(job, run, stage)
        job.model.train()

    def name_of_stage(self, stage):
        return "predict" if stage == "predict" else "validate"


def step_of(stage):
    return "validation_step" if stage == "validate" else f"{stage}_step"


def as_forward(model, step):
    """Methods by which `model(item=(batch, index))` runs that step, and any other call what it did before."""
    own = type(model).forward

    def call(self, *args, **kwargs):
        return nn.Module.__call__(self, **kwargs) if "item" in kwargs else own(self, *args, **kwargs)

    return {"__call__": call, "forward": lambda self, item: getattr(self, step)(*item)}


def ignore(*args, **kwargs):
    pass


def clip(job):
    if job.clip:
        function = nn.utils.clip_grad_norm_ if job.clip_by == "norm" else nn.utils.clip_grad_value_
        function(job.model.parameters(), job.clip)


def save(parts, epoch, path):
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"epoch": epoch}, path)


def load(parts, path):
    """Returns the epoch to go on with."""
    saved = torch.load(path, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    return saved["epoch"]


FRONT_ENDS = {kind.name: kind for kind in (Automatic, Loop, Manual, FabricLoop, HuggingFace, ScalerLoop)}
EVERY_FRONT_END = bool(os.environ.get("EVERY_FRONT_END"))
USUAL = [name for name in FRONT_ENDS if EVERY_FRONT_END or name not in (HuggingFace.name, ScalerLoop.name)]
"""Those that run a test with no table of cases. The others only take their turn in tables, to keep the suite short."""


def in_turn(names, cases):
    """As `pytest.mark.parametrize`, but each case runs through one front end, and they take turns.

    With fewer cases than front ends the cases start over, so that every front end runs the test. A dict gives the
    cases their ids. With `EVERY_FRONT_END=1` in the environment, each case runs through all.
    """
    names = (names,) if isinstance(names, str) else names
    labelled = list(cases.items() if isinstance(cases, dict) else ((None, case) for case in cases))
    order = list(FRONT_ENDS)
    if EVERY_FRONT_END:
        pairs = [(name, case) for case in labelled for name in order]
    else:
        turns = range(max(len(labelled), len(order)))
        # Each round starts one further on, so that cases that come in a cycle do not always meet the same front end.
        pairs = [(order[(turn + turn // len(order)) % len(order)], labelled[turn % len(labelled)]) for turn in turns]
    params = [
        pytest.param(name, *(case if len(names) > 1 else [case]), id=label and f"{name}-{label}")
        for name, (label, case) in pairs
    ]
    return pytest.mark.parametrize(("front_end", *names), params, indirect=["front_end"])


def usually_through(name):
    """For a slow test with one case: run it through this front end, and through all only with `EVERY_FRONT_END=1`."""
    return through(*FRONT_ENDS) if EVERY_FRONT_END else through(name)


def through(*names):
    """Run a test through these front ends only. Say in the test why the others differ by design."""
    return pytest.mark.parametrize("front_end", names, indirect=True)
