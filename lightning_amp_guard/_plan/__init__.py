"""Which module computes in which dtype.

This file has `Plan` and its stored form. `promotions.py` builds a plan from the user's options and from repairs.
`attachment.py` and `regions.py` make a model follow one, with the help of the other files.

It may import `_utils` and `_migrations`.
"""

from __future__ import annotations

import json
import logging
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_amp_guard import _migrations
from lightning_amp_guard._plan.paths import (
    dtype_at,
    entry_for,
    in_order,
    is_within,
    misspelt,
    named_modules,
    near_names,
    unwrapped,
)
from lightning_amp_guard._plan.regions import CALLS, AppliedPlan, Regions
from lightning_amp_guard._plan.selectors import Selector, as_text, check_selectors, hint, is_class, matches
from lightning_amp_guard._utils.checks import check_version
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.pickling import attach_public, public

FORMAT_VERSION = 2
"""That of a plan file. Version 2 adds `STRICT`, and is written only for a plan that has it."""
LARGEST_FILE = 16 << 20
STRICT = "float32-strict"
"""In the place of a dtype: fp32 without TF32, with the module's own casts to 16 bits and autocast blocks undone."""
STATE_VERSION = 2
"""That of the guard's state in a checkpoint."""
CHECKPOINT_KEY = "GuardedPrecision"
PLAN_FILE = "amp_guard_plan.json"
"""The name of the plan in the folder of a model that Hugging Face's Trainer has saved."""
_WILDCARD = re.compile(r"[*?\[]")
_DTYPE_NAMES = {
    torch.float32: ("float32", "fp32", "float", STRICT),
    torch.float16: ("float16", "fp16", "half"),
    torch.bfloat16: ("bfloat16", "bf16"),
}


@public
class Plan(Mapping[str, torch.dtype]):
    """An immutable mapping from module path to dtype. The empty plan is plain autocast.

    An entry covers a module and all below it, and the innermost entry wins. `""` is the root module, with the step's
    own code. In a bf16 run, entries in fp16 become bf16.

    - `{"decoder.4": "float32"}`: that module runs with autocast off, on fp32 inputs. Its output stays in fp32.
    - `{"": "float32", "encoder": "float16"}`: only the code around the encoder runs in fp32.
    - `{"head": "float32-strict"}`: in fp32, uncompiled, without TF32, and with its own casts to 16 bits undone.
    - `{"": "bfloat16"}`: the whole model runs under bf16 autocast.

    Args:
        entries: Dtypes or their names by selector, or a list of selectors to put in fp32. A selector is a path from
            `named_modules()`, a glob in which `*` also matches dots, or a class. A path wins over a glob, and a glob
            over a class.
    """

    strict: frozenset[str] = frozenset()
    """The entries in fp32 that also undo the code's own casts to 16 bits."""

    def __init__(self, entries: Mapping[Any, torch.dtype | str] | Iterable[Selector] | Selector | None = None) -> None:
        keys = check_selectors(() if entries is None else entries, "Plan")
        entries = entries if isinstance(entries, Mapping) else dict.fromkeys(keys, torch.float32)
        given = {as_text(key): value for key, value in entries.items()}
        self._entries = {path: parse_dtype(given[path], path) for path in sorted(given, key=in_order)}
        self.strict = (
            entries.strict if isinstance(entries, Plan) else frozenset(p for p in given if is_strict(given[p]))
        )

    def __getitem__(self, path: str) -> torch.dtype:
        return self._entries[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and (not isinstance(other, Plan) or self.strict == other.strict)

    def __hash__(self) -> int:
        return hash(tuple(self._entries.items()))

    def __repr__(self) -> str:
        return f"Plan({self._entries | dict.fromkeys(self.strict, STRICT)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (encode(self),)

    def __setstate__(self, old: dict[str, Any]) -> None:
        Plan.__init__(self, _migrations.plan(old))

    def below(self, path: str, model: torch.nn.Module | None = None) -> Plan:
        """Return the plan of the submodule at `path`, with paths that start there: for the bare model or a copy.

        With the whole `model`, a path that it lacks is an error. Without, one that just misses the plan's paths is.
        """
        if not isinstance(path, str):
            raise TypeError(f"below() takes the path of a submodule, such as 'model', got {path!r:.80}.")
        if model is not None:
            if path not in (modules := dict(named_modules(unwrapped(model), shared=True))):
                raise ValueError(f"{type(model).__name__} has no module {path!r}. {near_names(path, modules)}")
            return part_of(_resolved(self, unwrapped(model)), path)
        for entry in self:
            start = _WILDCARD.split(entry)[0]
            if path and (is_class(entry) or (start != entry and path.startswith(start))):
                raise ValueError(f"Only the model shows what {entry!r} selects below {path!r}. Pass it to below().")
        if self and not any(is_within(entry, path) or is_within(path, entry) for entry in self):
            nothing = f"The plan has nothing below {path!r}."
            advice = f"If the path is right, pass the whole model too: below({path!r}, model)."
            if near := misspelt(path, self):
                raise ValueError(f"{nothing} {near_names(path, near)} {advice}")
            log = logging.getLogger("lightning_amp_guard")
            log.warning("amp-guard: %s Its first entry is %r. %s", nothing, next(iter(self)), advice)
        return part_of(self, path)

    def apply(self, model: torch.nn.Module) -> Regions:
        """Make `model` follow this plan whenever it runs under `torch.autocast`, or has weights in 16 bits.

        Call `remove()` on the result, or use it in a `with` block, to undo it. It covers `forward` and public methods
        such as `encode`, and changes no `state_dict` key. The model can still be copied, pickled and exported, though
        with a `float32-strict` entry not by `torch.export.export(strict=True)`.

        A promoted module's half weights are stored in fp32, and it gets fp32 copies of half inputs. Its writes to those
        are copied back. In compiled code that misses writes through `.data`, and of two overlapping inputs the last
        wins.

        A model with weights in 16 bits needs no autocast, and may be cast before or after this call. Cast it after,
        and promoted modules keep all digits of their weights. Only an op that gets both fp32 and 16-bit tensors then
        runs under autocast, and that check costs time on each op. A model that is wholly in 16 bits returns them too,
        apart from scalars and, in eager mode, values that would overflow. To train such a model with activation
        checkpointing, use autocast.
        """
        # A guard's paths start inside DDP. A plan that was written for the wrapper itself says so.
        bare = unwrapped(model)
        for_wrapper = "module" not in bare._modules and any(path.split(".")[0] == "module" for path in self)
        target = model if for_wrapper else bare
        plan = _resolved(self, target)
        return AppliedPlan(target, plan, plan.strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON."""
        document = {"version": FORMAT_VERSION if self.strict else 1, "modules": encode(self)}
        Path(path).write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a plan from a file that `save` wrote, a checkpoint of a guarded run, or a folder. Runs no code."""
        path = Path(path, PLAN_FILE) if os.path.isdir(path) else path
        with open(path, "rb") as file:
            is_checkpoint = file.read(2) == b"PK"
        try:
            return cls(_read_checkpoint(path) if is_checkpoint else _read_json(path))
        except (TypeError, ValueError) as error:
            raise_if_interrupt(error)
            raise ValueError(f"Cannot load a plan from {os.fspath(path)}: {error}") from error


for _call in CALLS:
    attach_public(Plan, _call.__name__, _call)


def part_of(plan: Plan, path: str) -> Plan:
    """Return the plan of the submodule at `path`, which is known to exist."""
    entries = encode(plan)
    own = {inner[len(path) :].lstrip("."): name for inner, name in entries.items() if is_within(inner, path)}
    outer = entry_for(plan, path)
    inherited = {} if outer is None else {"": entries[outer]}
    return Plan({inner: name for inner, name in (inherited | own).items() if inner or name != "float16"})


def by_precedence(plan: Plan) -> dict[str, str]:
    """Return `encode(plan)` with the keys that win an overlap last: a path over a glob, and that over a class."""
    entries = encode(plan)
    order = sorted(entries, key=lambda key: (not is_class(key), not _WILDCARD.search(key), len(key)))
    return {key: entries[key] for key in order}


def _resolved(plan: Plan, model: torch.nn.Module) -> Plan:
    """Return `plan` with paths alone."""
    modules, paths = dict(named_modules(model, shared=True)), {}
    for key, dtype in by_precedence(plan).items():
        if not (found := matches(key, modules)):
            raise ValueError(
                f"The plan names {key!r}, which {type(model).__name__} does not have. {hint(key, modules)}"
            )
        paths.update(dict.fromkeys(found, dtype))
    return Plan(paths)


def uses_fp16(plan: Mapping[str, torch.dtype], autocast: torch.dtype = torch.float16) -> bool:
    """Return whether any module computes in fp16, under `plan` and an autocast to that dtype."""
    return ("" not in plan and autocast == torch.float16) or torch.float16 in plan.values()


def merge(*plans: Mapping[str, torch.dtype]) -> Plan:
    """Return the plan that gives every module the safest dtype that any of `plans` gives it."""
    order = [torch.float16, torch.bfloat16, torch.float32]
    given = {path: [dtype_at(plan, path) or torch.float16 for plan in plans] for plan in plans for path in plan}
    strict = [path for plan in plans for path in getattr(plan, "strict", ())]
    return Plan({path: max(dtypes, key=order.index) for path, dtypes in given.items()} | dict.fromkeys(strict, STRICT))


def encode(plan: Mapping[str, torch.dtype]) -> dict[str, str]:
    """Return the plan as plain data, which `Plan(...)` reads back."""
    names = {path: str(dtype).removeprefix("torch.") for path, dtype in plan.items()}
    return names | dict.fromkeys(getattr(plan, "strict", ()), STRICT)


def is_strict(value: object) -> bool:
    """Return whether `value` is the word that stands for strict fp32."""
    return isinstance(value, str) and value.strip().lower() == STRICT


def dtype_named(value: object) -> torch.dtype | None:
    """Return the dtype that `value` is or names, such as "bf16", or None."""
    name = str(value).strip().lower().removeprefix("torch.")
    return next((dtype for dtype, names in _DTYPE_NAMES.items() if name in names), None)


def parse_dtype(value: object, owner: object) -> torch.dtype:
    """Return the dtype that `value` is or names, or raise a `ValueError` that mentions `owner`."""
    if (dtype := dtype_named(value)) is None:
        raise ValueError(f"{owner!r} is given the dtype {value!r}. Use float32, float16 or bfloat16.")
    return dtype


def _read_json(path: str | os.PathLike[str]) -> Any:
    """Return the entries of a plan file, or raise `ValueError` with what is wrong with it."""
    if (size := os.path.getsize(path)) > LARGEST_FILE:
        raise ValueError(
            f"it has {size >> 20} MiB, and a plan file at most {LARGEST_FILE >> 20}. Is it a file of weights?"
        )
    try:
        # Given bytes, json detects the byte order marks and UTF-16 that Windows editors write.
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_duplicates)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise_if_interrupt(error)
        raise ValueError(f"it is neither valid JSON nor a checkpoint ({error}). Mend it or save it again.") from error
    if not isinstance(document, dict) or not isinstance(document.get("modules"), dict):
        raise ValueError('expected JSON such as {"version": 1, "modules": {"decoder": "float32"}}.')
    check_version(document.get("version"), FORMAT_VERSION, "the file")
    return document["modules"]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict, or raise if a key has two different values."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if entries.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice, as {entries[key]!r} and {value!r}. Remove one.")
    return entries


def _read_checkpoint(path: str | os.PathLike[str]) -> Any:
    """Return the entries of the plan in a checkpoint, without loading its weights or running its code."""
    if not zipfile.is_zipfile(path):
        raise ValueError("the checkpoint is cut short or damaged. Use an earlier one.")
    try:
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:
        raise_if_interrupt(error)
        raise ValueError(
            "it is damaged, or holds objects that cannot be read without running code. If you trust it, resume "
            "from it and call trainer.precision_plugin.plan.save(...)."
        ) from error
    state = checkpoint.get(CHECKPOINT_KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or "plan" not in state:
        raise ValueError("the checkpoint holds no plan. It is not from a guarded run.")
    check_version(state.get("version"), STATE_VERSION, "the checkpoint")
    return state["plan"]
