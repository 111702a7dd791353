"""One op of an audited step, with what is known of its inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._ops.twins import TWINS
from lightning_amp_guard._tracing.results import Result
from lightning_amp_guard._tracing.shadow_cache import BUDGET, StorageRecord
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import ByStorage, in_memory_order, is_dense

INDICES = (torch.int32, torch.int64)
_COMPARED = (*HALF, torch.float32)
_REACH = 4
"""After this many matmuls a shadow starts again from the real values, so that depth does not amplify rounding."""


class ShadowedOp:
    """An op that is about to run. `records` gives what is known of each storage, and each input is looked up once.

    Unless it `may_run` in fp32, it takes no shadow and gets none.
    """

    site: Site
    """Set by whoever locates the op, which takes `feeders` and `scaled`."""
    wanted: Any = None
    """What the op has made of the shadows."""
    overwritten: StorageRecord | None = None
    """For an op in place, a copy of the record that its target had."""
    scores: Tensor | None = None
    """For an op that chooses, the fp32 values that it chooses among."""

    def __init__(self, op: Op, records: ByStorage[StorageRecord], *, may_run: bool) -> None:
        self.op = op
        self.tensors = op.tensors
        self.dtypes: set[torch.dtype] = set()
        self.inputs: list[StorageRecord] = []
        self.feeders: list[str] = []
        self.scaled = self.after_unchecked = False
        self.shadowed: dict[int, StorageRecord] = {}
        """The inputs whose shadows it takes, by the `id` of the tensor."""
        self.depth = int(op.info.matmul)
        self._all_dense = True
        for tensor in self.tensors:  # One loop, since a comprehension for each field makes an audit slower.
            self.dtypes.add(tensor.dtype)
            if not is_dense(tensor):
                self._all_dense = False
            elif (record := records.get(tensor)) is not None:
                self.inputs.append(record)
                self.scaled |= record.scaled
                self.after_unchecked |= record.unchecked
                if record.result is not None:
                    self.feeders.append(record.result.feeder)
                if record.shadow is not None and may_run:
                    self.shadowed[id(tensor)] = record
                    self.depth = max(self.depth, record.depth + op.info.matmul)
        has_half = op.kwargs.get("dtype") in HALF or not self.dtypes.isdisjoint(HALF)
        self._involved = may_run and (has_half or bool(self.shadowed))
        if self.depth > _REACH:
            # What has been through no matmul, such as the cast of a weight, is a start already.
            self.shadowed = {key: record for key, record in self.shadowed.items() if not record.depth}
            self.depth = 1

    @property
    def gets_shadow(self) -> bool:
        """Whether a 16-bit tensor or a shadow goes into the op, and it or its twin can run in fp32."""
        op, info = self.op, self.op.info
        if not (self._involved and self._all_dense and (op.can_run_twice or info.name in TWINS)):
            return False
        if 4 * sum(map(Tensor.numel, self.tensors)) > BUDGET:
            return False
        if info.foreach or info.has_out_argument:  # Only what an op returns is compared.
            return False
        device = op.kwargs.get("device")
        if self.tensors and device is not None and device != self.tensors[0].device:
            return False
        if op.info.name == "copy_" and len({tensor.device for tensor in self.tensors}) > 1:
            return False  # The copy may still be in flight when its result would be read.
        # Bytes are a kernel's workspace, whose layout may depend on the dtype.
        return info.name == "_to_copy" or not any(dtype == torch.uint8 or dtype.is_complex for dtype in self.dtypes)

    def shadow_of(self, tensor: Tensor) -> Tensor:
        """Return the shadow of one of its inputs, or the input itself if it takes none."""
        record = self.shadowed.get(id(tensor))
        return record.shadow_of(tensor) if record is not None and tensor.dtype in _COMPARED else tensor

    def first_feeder(self) -> str | None:
        """Return the module that last computed one of its inputs in 16 bits, or None."""
        return self.feeders[0] if self.feeders else None

    def takes_shadow(self, record: StorageRecord) -> bool:
        """Return whether the fp32 run reads the shadow of this input, and not its real values."""
        return record in self.shadowed.values()

    @property
    def is_fair_test(self) -> bool:
        """Whether the op is in the forward pass, and does not compare a shadow with an input whose shadow is gone."""
        lost = any(record.result and not self.takes_shadow(record) for record in self.inputs)
        return self.site.phase == "forward" and not (lost and self.shadowed)

    def original_of(self, got: Tensor) -> Result | None:
        """Return the result of which `got` is a whole and exact copy, if any. Its comparison holds for both."""
        if self.op.info.name not in ("clone", "_to_copy") or not self.shadowed:
            return None
        (source,), (record,) = self.tensors, self.inputs
        if record.result is None or record.result.size != source.numel() or not _is_whole(source):
            return None
        return record.result if got.dtype in (source.dtype, torch.float32) else None


def _is_whole(tensor: Tensor) -> bool:
    """Return whether it shows each value of its storage once, which an expanded slice of the same size does not."""
    return in_memory_order(tensor).is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
