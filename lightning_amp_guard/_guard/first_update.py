"""Making an optimizer's first update so that it can be undone, and finding out why it spoils the weights.

Weights, gradients and state are copied to the host, except for torch's own optimizers on fp32 weights. If the update
leaves NaN or inf and one in fp32 does not, it is undone, and the optimizer computes in fp32 from then on, apart from
its matmuls if that is enough. Its hooks before `step` run for each attempt, and those after it once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch
from torch.optim import Optimizer

from lightning_amp_guard._ops.mode import Observer, Proceed
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._ops.sites import Locator
from lightning_amp_guard._ops.upcast import Upcast
from lightning_amp_guard._rollback.discover import discover
from lightning_amp_guard._rollback.kinds import FILE, TENSOR
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Targets
from lightning_amp_guard._utils.formats import FORMATS, HALF
from lightning_amp_guard._utils.memory import bytes_of, host_budget, to_host
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, local, non_finite, weights_of
from lightning_amp_guard._utils.torch_private import step_post_hooks


class SavedOptimizer:
    """An optimizer's state, weights and gradients. The tensors are copied to the host, if they fit there."""

    def __init__(self, optimizer: Optimizer) -> None:
        targets, weights = Targets(), weights_of(optimizer)
        self._gradients = [(weight, weight.grad) for weight in weights]
        tensors = [gradient for _, gradient in self._gradients if gradient is not None]
        hooks = [id(value) for name, value in vars(optimizer).items() if name.endswith("_hooks")]
        self.files: list[IO[Any]] = []
        """Those that it holds open."""
        for node in discover({"optimizer": vars(optimizer)}, skip=hooks):
            if node.kind is TENSOR:
                tensors.append(node.value)
            elif node.kind is FILE:
                self.files.append(node.value)
            else:
                targets.add(node.value, node.kind)
        self._snapshot = Snapshot(targets)
        tensors = [tensor for tensor in tensors if is_dense(local(tensor))]
        fits = bytes_of(tensors) <= host_budget()
        self._copies = [(tensor, to_host(local(tensor).detach()) if fits else None) for tensor in tensors]
        self.is_whole = all(copy is not None for _, copy in self._copies)

    def restore(self) -> None:
        self._snapshot.restore()
        for weight, gradient in self._gradients:
            weight.grad = gradient
        for tensor, copy in self._copies:
            if copy is not None:
                local(tensor).detach().copy_(copy)


class FirstNonFinite(Observer):
    """Finds the first op that makes NaN or inf."""

    optional = True

    def __init__(self) -> None:
        self.op: str | None = None
        self.source: str | None = None
        self.dtype = "fp16"

    def before(self, op: Op) -> bool | None:
        return None if self.op or op.info.moves_no_values or any(non_finite(op.tensors)) else True

    def after(self, op: Op, output: Any, note: Any) -> None:
        results = [*tensors_of([output]), *op.written]
        if any(non_finite(results)):
            self.op, self.source = op.info.name, Locator(()).running(op.frame)[1]
            self.dtype = next((FORMATS[result.dtype].name for result in results if result.dtype in HALF), self.dtype)


class UpcastBetweenMatmuls(Upcast):
    """Runs ops in fp32, apart from the matmuls that the code as written would run in 16 bits."""

    def __init__(self) -> None:
        super().__init__()
        self._as_written: ByStorage[torch.dtype] = ByStorage()
        """The dtype that each upcast result would have had."""

    def handle(self, op: Op, proceed: Proceed) -> Any:
        arrays = [tensor for tensor in op.tensors if is_dense(tensor) and tensor.is_floating_point() and tensor.ndim]
        dtypes = {self._as_written.get(tensor) or tensor.dtype for tensor in arrays}
        dtype = op.kwargs.get("dtype") or (dtypes.pop() if len(dtypes) == 1 else None)
        if dtype not in HALF or op.info.aliases or op.info.written:
            return super().handle(op, proceed)
        if op.info.matmul:
            return proceed(op.map_arguments(lambda tensor: tensor.to(dtype)))
        output = super().handle(op, proceed)
        for result in tensors_of([output]):
            if is_dense(result) and result.dtype == torch.float32:
                self._as_written[result] = dtype
        return output


@contextlib.contextmanager
def ahead_of_post_hooks(optimizer: Optimizer, check: Callable[[], None]) -> Iterator[None]:
    """A context in which `step` calls `check` before the user's own hooks can see its result."""
    hooks = step_post_hooks(optimizer)
    if not hooks:
        yield
        return
    with optimizer.register_step_post_hook(lambda *_: check()) as handle:
        hooks.move_to_end(handle.id, last=False)
        yield
