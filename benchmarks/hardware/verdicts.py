"""What the guard makes of each kind of fault, and of each example that needs no download."""

from __future__ import annotations

import functools
import importlib
import tempfile
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

import lightning as L

from example_projects import common
from lightning_amp_guard import GuardedPrecision
from tests.models import QUIET, Apply, Regressor, batches
from tests.repair.test_repair import FAULTS
from tests.repair.test_silent_faults import CHOICES, Lookup

EXAMPLES = {
    "half_lstm": "--steps 2",
    "vqvae": "--steps 3",
    "vit": "--steps 2",
    "wgan_gp": "--steps 40",
    "bert_qa": "--steps 10 --devices 1",
}
MODELS = {
    "a healthy model": lambda: (Regressor(), batches(4)),
    "fault: large inputs": lambda: (Regressor(), batches(4, hot=[2])),
    "fault: NaN in the data": lambda: (Regressor(), batches(4, nan=[2])),
    "fault: fp32 has it too": lambda: (Regressor(Apply(lambda x: x.log())), batches(2)),
    **{f"fault: {name}": lambda f=f: (Regressor(Apply(f)), batches(2)) for name, (f, *_) in FAULTS.items()},
    **{f"fault: {name}": lambda f=f: (Regressor(Lookup(f)), batches(2)) for name, f in CHOICES.items()},
}


def train_model(build: Callable[[], Any], options: dict[str, Any]) -> None:
    L.Trainer(**options, **QUIET, max_epochs=1).fit(*build())


def train_example(name: str, options: dict[str, Any]) -> None:
    with mock.patch.object(common, "hardware", return_value=options):
        script = importlib.import_module(f"example_projects.{name}.train")
        script.main([*EXAMPLES[name].split(), "--output", f"{options['default_root_dir']}/{name}"])


def judge_all(placement: Callable[[], dict[str, Any]], quick: bool, emit: Callable[..., None]) -> None:
    """`placement` gives the arguments that put a Trainer on a device."""
    models, examples = (list(cases)[: count if quick else None] for cases, count in ((MODELS, 2), (EXAMPLES, 1)))
    cases = {name: (functools.partial(train_model, MODELS[name]), {"init_scale": 1024}) for name in models}
    cases |= {f"example: {name}": (functools.partial(train_example, name), {}) for name in examples}
    for name, (train, options) in cases.items():
        # A switch to bf16 depends on the card, and would hide whether the diagnosis is the same.
        plugin = GuardedPrecision(allow_bf16=False, **options)
        try:
            with tempfile.TemporaryDirectory() as folder:
                train(placement() | {"plugins": [plugin], "default_root_dir": folder})
        except Exception as error:
            traceback.print_exc()
            emit(name=name, verdict=f"raised {error!r}", ended=False)
        else:
            emit(name=name, verdict=describe(plugin), ended=True)


def describe(plugin: GuardedPrecision) -> str:
    """The first incident, without its step and figures, which depend on the device's random numbers."""
    if not plugin.incidents:
        return "no incident"
    first = plugin.incidents[0]
    place = " ".join(filter(None, [first.module and f"in {first.module}", first.phase and f"({first.phase})"]))
    return f"{first.cause} {place}".strip() + f", {first.action}"
