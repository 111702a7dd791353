import gc
import logging
import sys

import pytest
import torch

from tests.front_ends import FRONT_ENDS, USUAL

torch.set_num_threads(1)
_TEST_FILES = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "fails_on(*front_ends, reason): a known fault of the product on these")


def pytest_collection_finish(session):
    # Each diagnosis takes a snapshot of all the user's Python modules, so a test is spared the other test files.
    names = [name for name in sys.modules if name.startswith("tests.") and ".test_" in name]
    session.stash[_TEST_FILES] = {name: sys.modules.pop(name) for name in names}
    gc.freeze()  # Otherwise every full collection walks all that torch and Lightning have imported.


@pytest.fixture(autouse=True, scope="module")
def _own_files_are_imported(request):
    names = {request.module.__name__, *(getattr(value, "__module__", None) for value in vars(request.module).values())}
    hidden = request.session.stash[_TEST_FILES]
    with pytest.MonkeyPatch.context() as patch:
        for name in names & hidden.keys():
            patch.setitem(sys.modules, name, hidden[name])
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
