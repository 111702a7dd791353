"""The installed Lightning still has the private names that `_frontends/private.py` relies on."""

import ast
import functools
import re
from pathlib import Path

import lightning
import pytest
from torch import nn

from lightning_amp_guard._frontends import private

PRIVATE = Path(private.__file__)
LOOPS = {"fit_loop", "epoch_loop", "val_loop", "validate_loop", "test_loop", "predict_loop"}
"""They have no underscore, and still are no part of Lightning's API."""
TORCHS = {*vars(nn.Module()), "_replace"}
WRAPPED = (private.TAKE_ARGUMENTS, private.RUN, private.SEND_RESULTS)
WRAPPED += (private.ADD_CALLBACKS, private.DUMP_CHECKPOINT, private.RESTORE_TRAINING, private.LOAD_MODEL)


@functools.cache
def lightnings_private_names():
    """The attributes, functions and classes that its source defines."""
    source = "".join(file.read_text(encoding="utf-8") for file in Path(lightning.__file__).parent.rglob("*.py"))
    return (
        set(re.findall(r"(?:def |class |self\.)(_[A-Za-z]\w*)", source))
        | (LOOPS & set(re.findall(r"\w+_loop", source)))
    ) - TORCHS


def private_names_in(file):
    """The private attributes that a file reads, writes or patches on anything but `self` and its own classes."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "_migrations"):
            names.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:
            names.add(node.arg)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            names.add(getattr(node.args[1], "value", ""))
    return {name for name in names if name in LOOPS or (isinstance(name, str) and re.match("_[A-Za-z]", name))} - TORCHS


@pytest.mark.parametrize("location", [*private.NEEDED, *WRAPPED])
@pytest.mark.parametrize("namespace", private.NAMESPACES)
def test_lightning_has_the_method(namespace, location):
    pytest.importorskip(namespace)
    assert private.find(namespace, location), f"Lightning {lightning.__version__} has dropped {namespace}.{location}"


def test_fabric_has_its_connector():
    assert private.find("lightning.fabric", private.TAKE_FABRIC_ARGUMENTS)


def test_lightning_has_the_attributes():
    optional = {"_pl_static_graph_delay_done"}  # Older versions lack it.
    dropped = private_names_in(PRIVATE) - optional - lightnings_private_names()
    assert not dropped, f"Lightning {lightning.__version__} has dropped {sorted(dropped)}, which {PRIVATE.name} uses"
