"""Two real processes on gloo. All scenarios share one launch, and each reports by itself."""

import sys

import pytest

from tests.distributed.launch import run, scenarios_in

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the ranks are forked")


MODULES = ("training", "errors", "evaluation", "sharded", "loops")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, run(folder, "launch", *MODULES)[1]


@pytest.mark.xdist_group("one launch")
@pytest.mark.parametrize("name", [name for module in MODULES for name, _ in scenarios_in(module)])
def test_scenario(name, launched):
    folder, output = launched
    for rank in range(2):
        result = folder / name / f"rank{rank}.txt"
        assert result.exists(), f"the launch ended before rank {rank} finished this scenario:\n{output[-5000:]}"
        assert result.read_text() == "passed", f"rank {rank}: {result.read_text()}"


def test_the_parent_of_spawned_and_forked_ranks_gets_the_results(tmp_path):
    code, output = run(tmp_path, "spawning", timeout=240)
    assert code == 0, output
