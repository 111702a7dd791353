"""One op of an audited step, with what is known of its inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._tracing.held import BUDGET, Known
from lightning_amp_guard._tracing.sites import Site
from lightning_amp_guard._tracing.suspects import Result
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.ops import OpInfo, tensors_of
from lightning_amp_guard._utils.sampling import in_memory_order
from lightning_amp_guard._utils.storages import ByStorage
from lightning_amp_guard._utils.tensors import is_dense

INDICES = (torch.int32, torch.int64)
_REACH = 4
"""After this many matmuls a shadow starts again from the real values, so that depth does not amplify rounding."""


class Call:
    """An op that is about to run. `record` gives what is known of each storage, and each input is looked up once."""

    site: Site
    """Set by whoever locates the op, which takes `feeders` and `scaled`."""
    wanted: Any = None
    """What the op has made of the shadows."""
    scores: Tensor | None = None
    dim: int | None = None

    def __init__(self, info: OpInfo, args: Any, kwargs: Any, record: ByStorage[Known]) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.tensors: list[Tensor] = []
        self.sizes: list[int] = []
        self.dtypes: set[torch.dtype] = set()
        self.inputs: list[Known] = []
        self.feeders: list[str] = []
        self.scaled = self.after_unchecked = False
        self.shadowed: dict[int, Known] = {}
        """The inputs whose shadows it takes, by the `id` of the tensor."""
        self.depth = int(info.matmul)
        self._all_dense = True
        for tensor in tensors_of(args, kwargs):
            if is_dense(tensor):
                self._take(tensor, record.get(tensor))
            else:
                self._all_dense = False
        self._involved = bool(self.shadowed) or kwargs.get("dtype") in HALF or not self.dtypes.isdisjoint(HALF)
        if self.depth > _REACH:
            # What has been through no matmul, such as the cast of a weight, is a start already.
            self.shadowed, self.depth = {key: known for key, known in self.shadowed.items() if not known.depth}, 1

    def _take(self, tensor: Tensor, known: Known | None) -> None:
        self.tensors.append(tensor)
        self.sizes.append(tensor.numel())
        self.dtypes.add(tensor.dtype)
        if known is None:
            return
        self.inputs.append(known)
        self.scaled |= known.scaled
        self.after_unchecked |= known.unchecked
        if known.result is not None:
            self.feeders.append(known.result.feeder)
        if known.shadow is not None:
            self.shadowed[id(tensor)] = known
            self.depth = max(self.depth, known.depth + self.info.matmul)

    @property
    def gets_shadow(self) -> bool:
        """Whether 16 bits have a part in it, and it can run once more in fp32."""
        info = self.info
        if not (self._involved and self._all_dense and info.repeatable) or 4 * sum(self.sizes) > BUDGET:
            return False
        if "dropout_p" in info.arguments and info.named(self.args, self.kwargs).get("dropout_p"):
            return False
        if self.tensors and (device := self.kwargs.get("device")) is not None and device != self.tensors[0].device:
            return False
        # Bytes are a kernel's workspace, whose layout may depend on the dtype.
        return info.name == "_to_copy" or not any(dtype == torch.uint8 or dtype.is_complex for dtype in self.dtypes)

    def takes_shadow(self, known: Known) -> bool:
        return known in self.shadowed.values()

    @property
    def is_fair_test(self) -> bool:
        """Whether it is in the forward pass, and does not hold a shadow against a value that has lost its own."""
        lost = any(known.result and not self.takes_shadow(known) for known in self.inputs)
        return self.site.phase == "forward" and not (lost and self.shadowed)

    def original_of(self, got: Tensor) -> Result | None:
        """The result of which `got` is a whole and exact copy, if any. Its comparison holds for both."""
        if self.info.name not in ("clone", "_to_copy") or not self.shadowed:
            return None
        (source,), (known,) = self.tensors, self.inputs
        if known.result is None or known.result.size != source.numel() or not _is_whole(source):
            return None
        return known.result if got.dtype in (source.dtype, torch.float32) else None


def _is_whole(tensor: Tensor) -> bool:
    """Whether it shows each value of its storage once, which an expanded slice of the same size does not."""
    return in_memory_order(tensor).is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
