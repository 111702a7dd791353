"""This version of torch has the private names that `_utils/torch_private` relies on."""

import ast
import functools
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from lightning_amp_guard._utils import torch_private

SOURCE = "".join(file.read_text(encoding="utf-8") for file in sorted(Path(torch_private.__file__).parent.glob("*.py")))
WHERE_DEFINED = ["_C/*.pyi", "_dynamo/eval_frame.py", "_functorch/config.py", "_ops.py", "_tensor.py", "library.py"]
WHERE_DEFINED += ["amp/*.py", "autograd/*.py", "nn/modules/module.py", "nn/parallel/distributed.py", "optim/*.py"]
WHERE_DEFINED += ["distributed/*.py", "distributed/fsdp/_fully_shard/*.py", "distributed/tensor/_api.py"]
WHERE_DEFINED += ["distributed/algorithms/_checkpoint/*.py", "utils/_python_dispatch.py"]
# The private attributes that it uses of torch's objects.
ATTRIBUTES = [
    "torch.ops.aten.add.Tensor._schema",
    "torch.ops.aten.add.Tensor._op_dk",
    "torch.distributed.ProcessGroup._get_sequence_number_for_group",
    "torch.autograd._engine_run_backward",
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.Work.boxed",
    "torch.ScriptObject._has_method",
    f"torch.nn.Module.{torch_private.CONVERT_TENSORS}",
    "torch._dynamo.eval_frame._stance",
    "torch._functorch.config.backward_pass_autocast",
]


def private_names_in(source):
    """The dotted names below `torch` that have a private part, under whichever alias `source` reaches them."""
    nodes, aliases = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            aliases |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            aliases |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = set(aliases.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and "(" not in (dotted := ast.unparse(node)):
            root, _, rest = dotted.partition(".")
            names.add(f"{aliases.get(root, root)}.{rest}")
    return sorted(name for name in names if name.startswith("torch.") and any(map(is_private, name.split("."))))


def attributes_in(source):
    """The private names that `source` uses as attributes of anything but `self`, or spells out as a string."""
    nodes = list(ast.walk(ast.parse(source)))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return {name for name in names if name.isidentifier() and is_private(name)}


@functools.cache
def torchs_private_words():
    """Those in the files of torch that define the objects whose attributes the package uses."""
    files = (file for pattern in WHERE_DEFINED for file in Path(torch.__file__).parent.glob(pattern))
    return {word for file in files for word in re.findall(r"\b_[A-Za-z]\w*", file.read_text(encoding="utf-8"))}


def is_private(part):
    return part.startswith("_") and not part.startswith(("__", "_foreach_"))


def test_private_names_are_found_under_any_alias():
    source = "import torch.distributed as dist; from torch._ops import A; from torch import nn; dist._a; nn._b; x._c"
    assert private_names_in(source) == ["torch._ops.A", "torch.distributed._a", "torch.nn._b"]


@pytest.mark.parametrize("name", [*private_names_in(SOURCE), *ATTRIBUTES])
def test_torch_has(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        pytest.fail(f"torch {torch.__version__} has dropped {name}. Mend _utils/torch_private.", pytrace=False)


def test_torch_has_the_attributes():
    of_other_versions = {"_should_skip_dynamo", "_fsdp_param_group", "_fsdp_param_groups"}
    looked_up = {part for name in (*private_names_in(SOURCE), *ATTRIBUTES) for part in name.split(".")}
    looked_up.add("_sequence_nr")  # Only C++ has it in some versions, so the next test calls it.
    dropped = attributes_in(SOURCE) - of_other_versions - looked_up - torchs_private_words()
    assert not dropped, f"torch {torch.__version__} has dropped {sorted(dropped)}. Mend _utils/torch_private."


def test_autograd_numbers_its_nodes():
    number = torch_private.next_node_number()
    assert torch_private.number_of(torch.ones(1, requires_grad=True).exp().grad_fn) == number


def test_the_wrapper_of_a_compiled_function_is_recognised():
    def backend(graph, inputs):
        frame = sys._getframe()
        while frame is not None:
            found.append(torch_private.enters_compiled_code(frame))
            frame = frame.f_back
        return graph

    found = []
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert any(found), f"torch {torch.__version__} has renamed {torch_private.COMPILE_WRAPPER}"


def test_the_import_names_what_is_missing(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(ImportError, match=r"does not have: .*_current_autograd_node"):
        runpy.run_path(torch_private.__file__)
