"""No exception of the user's is lost, wherever it is raised."""

import ast
import contextlib
import functools
import itertools
import queue
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import lightning_amp_guard
from lightning_amp_guard import is_replaying
from lightning_amp_guard._utils.torch_private import set_mode_stack
from tests.front_ends import in_turn
from tests.hooks import TOO_HIGH, Manual, Plain, calling, insists, norm_of
from tests.models import Regressor, batches, fit, only_incident

PACKAGE = Path(lightning_amp_guard.__file__).parent


class Outside:
    """A count that no rollback reaches."""

    def __init__(self):
        self._queue = queue.SimpleQueue()

    def __call__(self):
        self._queue.put(None)
        return self._queue.qsize()


def raises(kind, *_):
    raise kind


def uninstalls_itself(kind, number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise kind


def forgets_its_arguments(kind, number, frame):
    del number, frame
    raise kind


@contextlib.contextmanager
def handling(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, previous)


def train(front_end, size, act=lambda: None):
    class Model(Plain):
        def loss(self, x):
            act()
            return (self.net(x).float() / size).square().mean()

    model = Model()
    model.net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    loader = DataLoader(size * torch.randn(16, 4), 8)
    return front_end.train(model, loader, {"init_scale": 16, "emulate_cuda": False})


@contextlib.contextmanager
def signal_at(number):
    """Send SIGALRM as the package makes its call of a C function with this number. Yields their count."""
    calls, package = itertools.count(), str(PACKAGE)

    def profile(frame, event, function):
        # Python runs no handler between the end of a `with` block and a lock's `__exit__`, which would stay held.
        is_open = event == "c_call" and function.__name__ != "__exit__"
        if is_open and frame.f_code.co_filename.startswith(package) and next(calls) == number:
            signal.raise_signal(signal.SIGALRM)

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def torch_put_back():
    """An exception that lands inside the `__enter__` or `__exit__` of one of torch's contexts leaves that entered."""
    try:
        with torch.autocast("cpu", enabled=False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
            yield
    finally:
        set_mode_stack([])
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > 0:
            torch.clear_autocast_cache()


@pytest.mark.parametrize("size", [1, 3e5], ids=["healthy", "repaired"])
@in_turn("kind", [Exception, RuntimeError, TimeoutError, ValueError])
def test_a_signal_gets_through_wherever_it_arrives(front_end, size, kind):
    train(front_end, size)
    with signal_at(-1) as calls:
        train(front_end, size)
    total, error = next(calls), kind("preempted")
    for number in range(len(kind.__name__), total * 9 // 10, total // 12):
        handler = functools.partial(raises, error)
        with torch_put_back(), handling(handler), pytest.raises(kind, match="preempted"), signal_at(number):
            train(front_end, size)


@in_turn(("handler", "call"), itertools.product([raises, uninstalls_itself, forgets_its_arguments], [1, 2, 3, 4]))
def test_a_handler_is_known_however_it_is_written(front_end, handler, call):
    count = Outside()
    with handling(functools.partial(handler, RuntimeError("preempted"))), pytest.raises(RuntimeError, match="preempt"):
        train(front_end, 3e5, lambda: count() == call and signal.raise_signal(signal.SIGALRM))


def test_a_signal_that_a_logger_turns_into_another_exception_gets_through():
    class Interrupted(CSVLogger):
        def log_metrics(self, metrics, step=None):
            try:
                any(name.startswith("amp_guard") for name in metrics) and signal.raise_signal(signal.SIGALRM)
            except Exception as error:
                raise ValueError("not a number") from error

    with handling(functools.partial(raises, TimeoutError)), pytest.raises(ValueError, match="not a number"):
        fit(Plain(), logger=Interrupted("logs"))


@in_turn("call", [1, 2, 3, 4])
def test_an_exception_that_does_not_recur_goes_up_beside_an_overflow(front_end, call):
    count = Outside()
    with pytest.raises(ConnectionError):
        train(front_end, 3e5, lambda: count() == call and raises(ConnectionError))


def test_one_that_every_replay_raises_does_not_end_a_run_that_stock_would_go_on_with(front_end):
    run = train(front_end, 3e5, lambda: is_replaying() and raises(ConnectionError))
    assert [(incident.cause, incident.action) for incident in run.incidents] == [("overflow", "skipped")]
    assert "could not be verified" in str(run.incident)  # The audit of the real step has seen the overflow.


def test_a_dtype_error_in_a_replay_does_not_excuse_another_exception_of_its_class(front_end):
    count = Outside()

    class Flaky(Regressor):
        def training_step(self, batch, batch_idx):
            if count() == 1:
                raise RuntimeError("flaky")
            return self(batch[0]).masked_fill(batch[1] > 9, -1e9).mean()

    with pytest.raises(RuntimeError, match="flaky"):
        front_end.train(Flaky(), batches(1))


def test_every_except_in_the_package_lets_interrupts_through():
    """Classes that only we raise, and those that no handler of a signal would, need no check."""
    exempt = {"ReplayError", "StepError", "Unshared", "MemoryError", "torch.OutOfMemoryError"}
    exempt |= {"StopIteration", "AttributeError", "ImportError", "(ImportError, AttributeError)"}
    careless = []
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ExceptHandler) and ast.unparse(node.type) not in exempt:
                code = ast.unparse(node)
                checks = ("raise_if_interrupt(", "is_final(", "tolerating(", "tolerate(", "if not is_out_of_memory(")
                if not (code.endswith(" raise") or any(check in code for check in checks)):
                    careless.append(f"{file.name}:{node.lineno}")
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "contextlib.suppress":
                careless += [f"{file.name}:{node.lineno}"] * (ast.unparse(node.args[0]) not in exempt)
    assert careless == []


def on_overflow(error):
    return lambda model: norm_of(model).isfinite() or raises(error)


def in_the_first_step(error):
    return lambda model: model.global_step or raises(error)


def once(error):
    count = Outside()
    return lambda model: count() > 1 or raises(error)


def in_hook(name):
    return lambda check: fit(Plain(), options=TOO_HIGH, callbacks=[calling(name, lambda _, model: check(model))])


PLACES = {
    "on_after_backward": in_hook("on_after_backward"),
    "on_before_optimizer_step": in_hook("on_before_optimizer_step"),
    "a manual step": lambda check: fit(Manual(check), options=TOO_HIGH),
}
ERRORS = [AssertionError("NaN in the gradients"), RuntimeError("no"), KeyError("x"), OSError(), ZeroDivisionError()]


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("error", ERRORS, ids=repr)
class TestOnGradientsThatOverflow:
    def test_an_exception_that_finite_gradients_cure_is_dropped(self, place, error):
        assert type(error).__name__ in str(only_incident(place(on_overflow(error))))

    @pytest.mark.parametrize("check", [in_the_first_step, once])
    def test_any_other_goes_up(self, place, error, check):
        with pytest.raises(type(error)) as raised:
            place(check(error))
        assert raised.value is error


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_second_bug_behind_a_check_of_the_gradients_goes_up(place):
    with pytest.raises((RuntimeError, LookupError)):
        place(lambda model: (insists(model), raises(LookupError)))


def test_the_trials_of_a_hook_leave_no_trace(capsys):
    def check(watcher, model):
        watcher.calls = getattr(watcher, "calls", 0) + 1
        print("called")
        on_overflow(OSError)(model)

    watcher = calling("on_before_optimizer_step", check)
    fit(Plain(), options=TOO_HIGH, callbacks=[watcher])
    assert watcher.calls == capsys.readouterr().out.count("called") == 8
