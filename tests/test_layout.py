"""Imports point down the layers, and the package exports its contract and no more."""

import ast
import graphlib
import re
from pathlib import Path

import lightning_amp_guard
from tests.test_lightning_names import PRIVATE, lightnings_private_names, private_names_in
from tests.test_torch_private import private_names_in as torch_names_in
from tests.test_torch_private import torchs_private_words

ROOT = Path(lightning_amp_guard.__file__).parent
LAYERS = [
    "__init__",
    "_frontends",
    "_guard",
    "_hooks",
    "_run",
    "_report",
    "_distributed",
    "_diagnosis",
    "_replay",
    "_tracing",
]
LAYERS += ["_monitors", "_rollback", "_incident", "_plan", "_ops", "_emulation", "_utils", "_migrations"]

IN_COMMON_USE = {"_base", "_values", "_version", "_asdict", "_fields", "_getframe"}
"""Names with an underscore that torch could not drop, or that are Python's own."""


def imports():
    """The modules that each one imports, wherever in the file it does."""
    graph = {}
    for file in ROOT.rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        graph[".".join(file.relative_to(ROOT).with_suffix("").parts)] = names
    return graph


def own_imports():
    graph = imports()
    prefix = "lightning_amp_guard."
    stripped = {
        module: {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        for module, names in graph.items()
    }
    return {module: {name for name in names if name in graph or name in LAYERS} for module, names in stripped.items()}


def layer(module):
    return LAYERS.index(module.partition(".")[0])


def test_imports_point_down():
    upwards = [
        (module, name) for module, names in own_imports().items() for name in names if layer(name) < layer(module)
    ]
    assert upwards == []


def test_there_are_no_cycles():
    assert list(graphlib.TopologicalSorter(own_imports()).static_order())


def test_only_the_top_layers_know_lightning():
    knowing = {
        module
        for module, names in imports().items()
        if {"lightning", "pytorch_lightning"} & {n.partition(".")[0] for n in names}
    }
    assert {module.partition(".")[0] for module in knowing} == {"_frontends"}
    assert not any(module.startswith("_frontends.loop") for module in knowing)


def test_optional_libraries_are_imported_only_inside_functions():
    statements = (node for file in ROOT.rglob("*.py") for node in ast.parse(file.read_text(encoding="utf-8")).body)
    sources = {ast.unparse(node).split()[1] for node in statements if isinstance(node, (ast.Import, ast.ImportFrom))}
    assert not {source.partition(".")[0] for source in sources} & {"transformers", "accelerate"}


def test_one_module_uses_lightnings_private_names():
    theirs = lightnings_private_names()
    uses = {file: private_names_in(file) & theirs for file in (ROOT / "_frontends").rglob("*.py") if file != PRIVATE}
    assert {file: names for file, names in uses.items() if names} == {}


def test_one_module_imports_what_lightning_does_not_export():
    exported = ("lightning.pytorch", "lightning.pytorch.plugins")
    importing = {
        module
        for module, names in imports().items()
        for name in names
        if name.startswith(("lightning.", "pytorch_lightning.")) and name not in exported
        if name.rpartition(".")[0] not in exported
    }
    assert importing == {"_frontends.private"}


def sources_outside_the_emulation():
    files = (file for file in ROOT.rglob("*.py") if "_emulation" not in file.relative_to(ROOT).parts)
    return {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in files}


def test_there_is_one_dispatch_mode():
    sources = sources_outside_the_emulation()
    assert [name for name, source in sources.items() for _ in range(source.count("__torch_dispatch__"))] == [
        "_ops/mode.py"
    ]


def test_one_module_uses_the_private_names_of_torch():
    sources = sources_outside_the_emulation()
    ours = set(re.findall(r"(?:def |self\.)(_\w+)", "".join(sources.values())))
    torchs = torchs_private_words() - ours - IN_COMMON_USE - lightnings_private_names()
    used = {
        name: {*torch_names_in(source), *private_names_in(ROOT / name) & torchs}
        for name, source in sources.items()
        if not name.startswith(("_utils/torch_private/", "_migrations"))
    }
    assert {name: found for name, found in used.items() if found} == {}


def test_the_exports_are_the_contract():
    assert sorted(lightning_amp_guard.__all__) == [
        "ActivationRangeMonitor",
        "AmpGuard",
        "AmpGuardError",
        "GuardedPrecision",
        "GuardedScaler",
        "Incident",
        "LossScaleMonitor",
        "NonFiniteDetector",
        "Plan",
        "cuda_numerics",
        "diagnose",
        "guard_trainer",
        "is_replaying",
    ]
