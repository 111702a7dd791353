"""The manual's samples run, its links lead somewhere, and its reference is complete."""

import dataclasses
import inspect
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import lightning_amp_guard as guard
from tests.models import Regressor, batches

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    if page.name != "recipes.md"  # Those need other libraries, and run in tests/recipes.
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


def short_trainer(**options):
    if options.get("precision") == "16-mixed":  # On a CPU, Lightning would warn and take bf16.
        options |= {"precision": None, "plugins": MixedPrecision("16-mixed", "cpu")}
    return L.Trainer(accelerator="cpu", max_epochs=1, enable_progress_bar=False, enable_model_summary=False, **options)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method", "ignore:The .grad attribute of a Tensor")
@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(code):
    names = {"Trainer": short_trainer, "model": Regressor(), "loader": batches(), "inputs": torch.randn(4, 8)}
    names |= {"torch": torch, "optimizer": torch.optim.Adam(names["model"].parameters())}
    names["loss_of"] = lambda batch: (names["model"](batch[0]) - batch[1]).square().mean()
    exec(code, names)
    torch.compiler.reset()


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("example_projects/**/README.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_option_and_field_is_documented():
    text = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("reference.md", "monitors.md", "loops.md")
    )
    classes = (
        guard.AmpGuard,
        guard.GuardedPrecision,
        guard.LossScaleMonitor,
        guard.ActivationRangeMonitor,
        guard.NonFiniteDetector,
    )
    names = [name for cls in classes for name in inspect.signature(cls).parameters]
    names += [field.name for field in dataclasses.fields(guard.Incident)]
    assert [name for name in names if f"`{name}`" not in text] == []
    assert [name for name in guard.__all__ if name not in text] == []
