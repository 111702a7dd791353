"""State in bf16 that a step updates in parts."""

import torch

from tests.front_ends import in_turn
from tests.harm.support import assert_quiet
from tests.hooks import Plain
from tests.models import BF16, assert_identical, batches

ROWS = torch.tensor([5, 0, 3])
PLACES = ROWS[:, None].expand(3, 4)


def towards(old, rate):
    return torch.lerp(old.float(), torch.full(old.shape, 3.0), rate).to(old.dtype)


def step_of(old, rate):
    return rate * (3 - old)


def assigned(index):
    return lambda table, rate: table.__setitem__(index, towards(table[index], rate))


def added(table, rate):
    table[ROWS] += step_of(table[ROWS], rate)


UPDATES = {
    "rows": assigned(ROWS),
    "mask": assigned(torch.arange(6) % 2 == 0),
    "slice": assigned(slice(2, 4)),
    "added": added,
    "in a loop": lambda table, rate: [row.mul_(1 - rate).add_(3 * rate) for row in table],
    "index_copy": lambda table, rate: table.index_copy_(0, ROWS, towards(table.index_select(0, ROWS), rate)),
    "index_add": lambda table, rate: table.index_add_(0, ROWS, 3 - table[ROWS], alpha=rate),
    "index_put": lambda table, rate: table.index_put_((ROWS,), step_of(table[ROWS], rate), accumulate=True),
    "scatter": lambda table, rate: table.scatter_(0, PLACES, towards(table.gather(0, PLACES), rate)),
    "scatter_add": lambda table, rate: table.scatter_add_(0, PLACES, step_of(table.gather(0, PLACES), rate)),
}
SOUND = {
    "queue": lambda table, _: table.index_copy_(0, ROWS, table[ROWS] * 0 + 1.001),
    "workspace": lambda table, _: table.uniform_(1, 2).add_(1e-3),
    "shift": lambda table, _: table.__setitem__(slice(1, None), table[:-1].clone()),
    "reset and add": lambda table, _: table.zero_().index_add_(0, ROWS, torch.full((3, 4), 1e-3).bfloat16()),
}


class Table(Plain):
    def __init__(self, update, rate):
        super().__init__()
        self.register_buffer("table", torch.ones(6, 4, dtype=torch.bfloat16))
        self.update, self.rate = update, rate

    def training_step(self, batch, batch_idx):
        self.update(self.table, self.rate)
        return self.loss(batch)


@in_turn("how", list(UPDATES))
def test_rows_that_stall_move_once_they_are_stored_in_fp32(front_end, how):
    run = front_end.train(Table(UPDATES[how], 1e-3), batches(6), BF16)
    assert (run.incident.action, run.model.table.dtype) == ("widened", torch.float32)
    assert run.model.table.max() > 1.005


@in_turn("how", [*UPDATES, *SOUND])
def test_rows_that_move_are_left_alone(front_end, how):
    update = (UPDATES | SOUND)[how]
    run = front_end.train(Table(update, 0.3), batches(20), BF16)
    assert_quiet(run)
    assert_identical(run.weights, front_end.train_stock(Table(update, 0.3), batches(20), BF16).weights)
