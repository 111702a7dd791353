"""Finding values that reach a loop's later calls other than as the output of an earlier one.

A module can hand out a detached tensor through an attribute or a hook, and any code can read a number. To a tape that
is a constant, so a redo would use what the failed run has computed. That matters if a repair changes the value.
"""

from __future__ import annotations

import inspect
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_amp_guard._frontends.scaler.entry import TO_PYTHON, Entry
from lightning_amp_guard._frontends.scaler.tape import USE_AMP_GUARD, Tape
from lightning_amp_guard._utils.tensors import as_real, is_dense
from lightning_amp_guard._utils.torch_private import no_modes
from lightning_amp_guard._utils.tree import tensors_in

_SAME = 1e-3
_CHANGED = 0.1
_TYPED_DIGITS = 4
_TENSOR = "its loss may depend on a detached tensor from a hook, an attribute or an earlier micro-batch"
_NUMBER = "its loss may depend on a number that was read from a tensor"
DOUBT = "a number read from a tensor comes out otherwise now, and anything that Python made of it was not redone"


class _Read(NamedTuple):
    values: Tensor
    as_array: bool


class Leaks(TorchFunctionMode):
    """Notes what may leave the calls of one replay on the side.

    `inputs` has those of each of the `tapes`.
    """

    def __init__(self, tapes: Sequence[Tape], inputs: Sequence[Sequence[Tensor]]) -> None:
        super().__init__()
        self._tapes, self._inputs = tapes, inputs
        self._idle = {id(t) for tape, some in zip(tapes, inputs, strict=True) for t in tape.idle_among(some)}
        """The inputs on which no gradient depends."""
        self.taken: set[int] = set()
        """The `id` of each tensor that a torch function has taken."""
        self._reads: dict[Entry, list[_Read]] = defaultdict(list)
        self._nearest: dict[int, float] = defaultdict(lambda: math.inf)
        """For each tensor from outside, by `id`, how near any result has come to it before the loop took it in."""

    def run(self, position: int, entry: Entry, call: Callable[[], Any]) -> Any:
        """Return the output of `call`, which plays `entry`, and note how near its results come to any later input."""
        self._entry, self._results = entry, list[weakref.ref[Tensor]]()
        with self:
            output = call()
        own, *others = self._inputs[position:]
        carried = [tensor for inputs in others for tensor in inputs if tensor.is_floating_point()]  # As a state is.
        later = [*carried, *own[entry.inputs_seen :], *self._tapes[position].aside]
        returned = set(map(id, tensors_in(output, objects=True)))
        # Only what outlives the call can leave it. Its output is on the tape, and can only be carried to a later one.
        for result in {id(result): result for ref in self._results if (result := ref()) is not None}.values():
            for tensor in filter(is_dense, carried if id(result) in returned else later):
                if _layout(tensor) == _layout(result) and id(tensor) not in self._idle:
                    with no_modes():
                        self._nearest[id(tensor)] = min(self._nearest[id(tensor)], _distance(result, tensor))
        return output

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        self.taken.update(map(id, tensors_in((args, kwargs))))
        with no_modes():
            if name in TO_PYTHON and is_dense(args[0]):
                self._reads[self._entry].append(_Read(args[0].detach().cpu().clone(), name in ("numpy", "__array__")))
            self._results += map(weakref.ref, filter(is_dense, tensors_in(output)))
        return output

    @property
    def found(self) -> bool:
        """Whether any value has been read, or has been one that the loop took in later."""
        return bool(self._reads) or min(self._nearest.values(), default=math.inf) <= _SAME

    def compare(self, repaired: Leaks) -> str | None:
        """Return why a redo would be wrong, if a later call takes a value that is another in the `repaired` replay.

        What Python has made of a number cannot be followed. Where that only leaves a doubt, return `DOUBT`.
        """
        if any(distance <= _SAME and repaired._nearest[key] > _CHANGED for key, distance in self._nearest.items()):
            return f"{_TENSOR}. {USE_AMP_GUARD}"
        in_doubt = False
        for tape in self._tapes:
            for position, entry in enumerate(tape.entries, 1):
                later = tape.entries[position:]
                for read in _changed(self._reads[entry], repaired._reads[entry]) if later else ():
                    if _comes_back(read, entry, later):
                        return f"{_NUMBER}. {USE_AMP_GUARD}"
                    in_doubt |= any(map(_numbers_of, later))
        return DOUBT if in_doubt else None


def _changed(reads: Sequence[_Read], others: Sequence[_Read]) -> Iterator[_Read]:
    """Yield those of one call's reads that have other values in another replay."""
    for index, read in enumerate(reads):
        is_alike = index < len(others) and _layout(others[index].values) == _layout(read.values)
        if not is_alike or _distance(others[index].values, read.values) > _CHANGED:
            yield read


def _comes_back(read: _Read, entry: Entry, later: Sequence[Entry]) -> bool:
    """Return whether any of the `later` calls takes what looks like a result of this read.

    That is a tensor after an array, a float that no one would type, or a factor that is the count.
    """
    if read.as_array and later[-1].inputs_seen > entry.inputs_seen:
        return True
    is_count = not read.values.is_floating_point()
    if is_count and read.values.numel() > 1:  # Such as the sizes for a split, of which some are near any small number.
        return False
    for call in later:
        may_be_count = is_count and ("div" in call.name or "mul" in call.name)
        for number in _numbers_of(call):
            if not _looks_typed(number) or (may_be_count and _is_about(number, int(read.values))):
                return True
    return False


def _numbers_of(entry: Entry) -> list[float]:
    """Return the numbers among a call's arguments, also in lists, apart from the defaults that torch fills in."""
    args, kwargs = entry.arguments
    parameters = inspect.signature(entry.function).parameters if inspect.isfunction(entry.function) else {}
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    given = [*args, *(value for name, value in kwargs.items() if not _is_number(value) or value != defaults.get(name))]
    items = (item for value in given for item in (value if isinstance(value, (list, tuple)) else [value]))
    return list(filter(_is_number, items))


def _looks_typed(number: float) -> bool:
    """Return whether a number is an int or a short float, as a weight of the loss is. Arithmetic on inf gives 0.0."""
    return type(number) is int or (0 < abs(number) < math.inf and float(f"{number:.{_TYPED_DIGITS}g}") == number)


def _is_about(number: float, count: int) -> bool:
    """Return whether `number` is `count`, or that as code keeps it from 0: by adding 1 or a little."""
    return -_SAME <= number - count <= _SAME or number == count + 1


def _is_number(value: Any) -> bool:
    return type(value) is int or isinstance(value, float)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """Return what a tensor has in common with one of the same values in another precision."""
    return tensor.shape, tensor.is_floating_point(), tensor.is_complex()


def _distance(got: Tensor, wanted: Tensor) -> float:
    """Return the relative distance between two tensors of one shape. It is inf unless the same values are finite."""
    got, wanted = (as_real(tensor.detach()).to(wanted.device).float() for tensor in (got, wanted))
    if not got.isfinite().equal(wanted.isfinite()):
        return math.inf
    difference, size = (float(values.nan_to_num(0.0, 0.0, 0.0).double().norm()) for values in (got - wanted, wanted))
    return difference / size if size else math.inf if difference else 0.0
