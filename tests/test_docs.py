"""The manual's samples run, it quotes real messages, and its reference is complete. `make docs` checks its links."""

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
    if "trainer.train();" in code:
        exec(blocks(ROOT / "docs" / "hugging-face.md", "python")[0].partition("guard = ")[0], names)
    exec(code, names)
    if "guard_trainer" in code:
        names["guard"].close()
    names.clear()  # A scaler closes when it is let go of.
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:Precision 16-mixed is not supported by the model summary")
def test_the_guide_runs_as_one_script_and_prints_what_it_shows(caplog):
    def without_error(text):  # Its digits depend on the CPU's kernels.
        text = text.replace(f"{Path.cwd()}/", "")
        return re.sub(r"within [\d.]+%", "within", text.strip())

    script = Path("train.py").absolute()
    script.write_text("\n".join(blocks(GUIDE, "python")), encoding="utf-8")
    runpy.run_path(str(script))
    shown, printed = blocks(GUIDE, "text"), list(map(without_error, caplog.messages))
    assert shown and [text for text in shown if without_error(text) not in printed] == []


def test_the_next_steps_are_filed_under_words_that_incidents_use():
    source = "".join(file.read_text(encoding="utf-8") for file in Path(guard.__file__).parent.rglob("*.py"))
    source = source.replace("{dtype}", "fp16")
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "incidents.md").read_text(encoding="utf-8"), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell) if not quote.endswith("()")]
    assert len(quotes) > 10 and [quote for quote in quotes if quote not in source] == []


@pytest.mark.parametrize("name", guard.__all__)
def test_the_reference_has_each_public_name_with_its_arguments(name):
    assert f":: {name}\n" in (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    public = getattr(guard, name)
    text = f"{public.__doc__} {public.__init__.__doc__}"
    if name != "AmpGuardError":  # Users do not build it.
        assert [argument for argument in inspect.signature(public).parameters if argument not in text] == []
