"""The manual's samples run, its links lead somewhere, and its reference is complete."""

import dataclasses
import inspect
import re
import runpy
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import lightning_amp_guard as guard
from tests.models import Regressor, batches

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs" / "guide.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


SAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    if page != GUIDE and page.name != "recipes.md"  # The recipes need other libraries, and run in tests/recipes.
    for index, code in enumerate(blocks(page, "python"))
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
    names.clear()  # A scaler closes when it is let go of.
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:Precision 16-mixed is not supported by the model summary")
def test_the_guide_runs_as_one_script_and_prints_what_it_shows(caplog):
    def without_error(text):  # Its digits depend on the CPU's kernels.
        text = text.replace(f"{Path.cwd()}/", "")
        return re.sub(r"within [\d.]+%", "within", text.strip())

    script = Path("train.py").absolute()
    script.write_text("\n".join(blocks(GUIDE, "python")), encoding="utf-8")
    progress = runpy.run_path(str(script))["progress"]
    shown, printed = blocks(GUIDE, "text"), list(map(without_error, caplog.messages))
    assert shown and [text for text in shown if without_error(text) not in printed] == []
    assert "".join(str(progress.get()) for _ in range(progress.qsize())) == "012334567" + "01234567"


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
