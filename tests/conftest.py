import gc
import inspect
import logging
import os
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from tests.front_ends import FRONT_ENDS, USUAL

torch.set_num_threads(1)
_HIDDEN = pytest.StashKey()
_FOLDERS_APART = ("tests.suspects.", "tests.emulation.", "tests.distributed.", "benchmarks.", "example_projects.")
"""Like test files, the files here are in `sys.modules` only for the tests that use them."""


def pytest_configure(config):
    config.addinivalue_line("markers", "fails_on(*front_ends, reason): a known fault of the product on these")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the front ends that run the same case, they take turns to be the one that is not marked `long`."""
    alike = defaultdict(list)
    for item in items:
        if "front_end" in getattr(item, "fixturenames", ()):
            case = [id(value) for name, value in item.callspec.params.items() if name != "front_end"]
            alike[(item.parent.nodeid, item.originalname, *case)].append(item)
    for (_, name, *_), runs in alike.items():
        del runs[zlib.crc32(name.encode()) % len(runs)]
        for item in runs:
            item.add_marker("long")


def pytest_collection_finish(session):
    # Each replay takes a snapshot of all the user's Python modules, so a test is spared those that it does not use.
    names = [name for name, module in sys.modules.items() if _is_hidden(name, module)]
    session.stash[_HIDDEN] = {name: sys.modules.pop(name) for name in names}


def _is_hidden(name, module):
    if name.startswith("tests.") and ".test_" in name:
        return True
    return name.startswith(_FOLDERS_APART) and not hasattr(module, "__path__")


@pytest.fixture(autouse=True, scope="module")
def _own_files_are_imported(request):
    """The test file, and the hidden files that its names lead to."""
    hidden, names = dict(request.session.stash[_HIDDEN]), [request.module.__name__]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:  # The list grows meanwhile.
            if module := hidden.pop(name, None):
                patch.setitem(sys.modules, name, module)
                for value in vars(module).values():
                    names.append(value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None))
        yield


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Otherwise every full collection walks all that has been imported, compiled and reported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _processes_start_quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield


@pytest.fixture(params=USUAL)
def front_end(request):
    """Each `FrontEnd`. `tests.front_ends.in_turn` shares a test's cases out among them."""
    for mark in request.node.iter_markers("fails_on"):
        if request.param in mark.args:
            request.applymarker(pytest.mark.xfail(strict=True, **mark.kwargs))
    return FRONT_ENDS[request.param]()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Trainers write logs and incidents below the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_progress_lines():
    """What a test finds in the log must not depend on how busy the machine is."""

    def keep(record):
        return "still diagnosing" not in record.getMessage()

    logger = logging.getLogger("lightning_amp_guard")
    logger.addFilter(keep)
    yield
    logger.removeFilter(keep)


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps the settings of the first Accelerator for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
