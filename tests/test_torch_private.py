"""This version of torch has the private names that `_utils/torch_private.py` relies on."""

import ast
import inspect
import pkgutil
import runpy
import sys

import pytest
import torch

from lightning_amp_guard._utils import torch_private

# The private attributes that it uses of torch's objects.
ATTRIBUTES = [
    "torch.ops.aten.add.Tensor._schema",
    "torch.ops.aten.add.Tensor._op_dk",
    "torch.distributed.ProcessGroup._get_sequence_number_for_group",
    "torch.autograd._engine_run_backward",
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.Work.boxed",
    "torch.ScriptObject._has_method",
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


def is_private(part):
    return part.startswith("_") and not part.startswith(("__", "_foreach_"))


def test_private_names_are_found_under_any_alias():
    source = "import torch.distributed as dist; from torch._ops import A; from torch import nn; dist._a; nn._b; x._c"
    assert private_names_in(source) == ["torch._ops.A", "torch.distributed._a", "torch.nn._b"]


@pytest.mark.parametrize("name", [*private_names_in(inspect.getsource(torch_private)), *ATTRIBUTES])
def test_torch_has(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        pytest.fail(f"torch {torch.__version__} has dropped {name}. Mend _utils/torch_private.py.", pytrace=False)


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
