from collections import OrderedDict

import pytest
import torch

from lightning_amp_guard._rollback.contents import Contents

EDITS = {
    "a value": lambda held: held[0].update(a=torch.ones(2)),
    "a key": lambda held: held[0].update(c=held[0].pop("b")),
    "an append": lambda held: held[1].append(None),
    "an item that moves to the next list": lambda held: held[2].append(held[1].pop()),
    "a list that is emptied": lambda held: held[1].clear(),
    "a set": lambda held: held[3].add(2),
    "the order": lambda held: held[4].move_to_end("x"),
    "an empty dict": lambda held: held[5].update(a=1),
}


@pytest.mark.parametrize("before", [0, 40, 125, 300])
@pytest.mark.parametrize("edit", EDITS)
def test_it_gives_back_what_each_container_held(edit, before):
    held = [{"a": torch.ones(2), "b": 1}, [torch.ones(2)], [], {1}, OrderedDict(x=1, y=2), {}]
    wanted = [list(one.items() if isinstance(one, dict) else one) for one in held]
    contents = Contents([*([index] for index in range(before)), *held])
    assert [one for one, _ in contents.maybe_changed()] == ([] if before else held)  # A few are not compared.

    EDITS[edit](held)
    reported = {id(container) for container, _ in contents.maybe_changed()}
    for container, items in zip(held, wanted, strict=True):
        old = contents.of(container)
        assert list(old.items() if isinstance(container, dict) else old) == items
        now = container.values() if isinstance(container, dict) else container
        same = list(map(id, [*container, *now])) == list(map(id, [*old, *(old.values() if type(old) is dict else old)]))
        assert same or id(container) in reported
    assert reported
    assert contents.of([]) is None
