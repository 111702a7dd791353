"""Finding the updates of a manual step that cannot be redone, since an earlier one has moved the weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._ops.mode import Observer, Proceed
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._utils.tensors import ByStorage, gradients_of, is_dense, local, weights_of

_NUDGE = 2.0**-40


class StaleValues(Observer):
    """Follows, through one replay, the values that the real step computed from weights which have since been updated.

    Such a value that leaves its tensor, as through `.item()`, is changed a little, by another amount in each replay. So
    whatever Python makes of it comes back as a float that no `earlier` replay of the batch has met.

    Args:
        applied: The optimizers of the updates that went through, by their number in the step.
    """

    def __init__(self, applied: Mapping[int, Optimizer], earlier: Sequence[StaleValues]) -> None:
        self.stale: set[int] = set()
        """The numbers of the other updates whose gradients come from such values."""
        self._applied = applied
        self._number = 0
        self._marked = ByStorage[bool]()
        self._floats: set[float] = set()
        """All that ops have been given."""
        self._constants = {value for replay in earlier for value in replay._floats}
        self._nudge = 1 + (1 + len(earlier)) * _NUDGE
        self._has_left = False
        self._mark(weights_of(*applied.values()))

    def handle(self, op: Op, proceed: Proceed) -> Any:
        output = super().handle(op, proceed)
        if _is_fraction(output) and self._any_marked(op.tensors):
            self._has_left = True
            return output * self._nudge
        return output

    def before(self, op: Op) -> bool | None:
        # What an op only keeps up to date, such as a norm's statistics, does not go into its result.
        written = set(map(id, op.written))
        floats = set(filter(_is_fraction, op.named.values()))
        self._floats |= floats
        has_float = self._has_left and not floats <= self._constants
        return has_float or self._any_marked(tensor for tensor in op.tensors if id(tensor) not in written) or None

    def after(self, op: Op, output: Any, note: Any) -> None:
        if not op.info.moves_no_values:
            self._mark(tensors_of(output if type(output) is tuple else [output]))

    def on_update(self, optimizer: Optimizer) -> None:
        """Call where the step updates weights."""
        number, self._number = self._number, self._number + 1
        weights = weights_of(optimizer)
        if number not in self._applied and self._any_marked(gradients_of(weights)):
            self.stale.add(number)
        if number in self._applied and all(later <= number for later, o in self._applied.items() if o is optimizer):
            for weight in filter(is_dense, map(local, weights)):  # From here on they are as the real step had them.
                self._marked.pop(weight)

    def _mark(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(is_dense, map(local, tensors)):
            self._marked[tensor] = True

    def _any_marked(self, tensors: Iterable[Tensor]) -> bool:
        return any(map(self._marked.get, filter(is_dense, tensors)))


def _is_fraction(value: Any) -> bool:
    """Return whether `value` is a float and not whole. A whole one, such as a count, must stay exact."""
    return type(value) is float and not value.is_integer()
