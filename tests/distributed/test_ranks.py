"""Real processes on gloo. The scenarios for one number of ranks share a launch, and each reports by itself."""

import functools
import sys

import pytest

from tests.distributed.launch import run, scenarios_in
from tests.processes import shares_the_server

pytestmark = [shares_the_server, pytest.mark.skipif(sys.platform == "win32", reason="the ranks are forked")]


# Each device mesh leaves threads that poll, so sharding comes late. Hugging Face comes last, since it leaves the ranks
# in the environment.
MODULES = {
    1: ("one",),
    2: (
        *("training", "errors", "evaluation", "loops", "hooks", "updates"),
        *("monitors", "sharded", "gathered", "hugging_face"),
    ),
    3: ("three",),
}
SCENARIOS = [
    pytest.param(size, name, id=name)
    for size, modules in MODULES.items()
    for module in modules
    for name, _ in scenarios_in(module)
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def launch(size):
        folder = tmp_path_factory.mktemp("ranks")
        return folder, run(folder, "launch", str(size), *MODULES[size])[1]

    return launch


@pytest.mark.parametrize(("size", "name"), SCENARIOS)
def test_scenario(size, name, launch):
    folder, output = launch(size)
    for rank in range(size):
        result = folder / name / f"rank{rank}.txt"
        assert result.exists(), f"the launch ended before rank {rank} finished this scenario:\n{output[-5000:]}"
        assert result.read_text() == "passed", f"rank {rank}: {result.read_text()}"


def test_the_parent_of_spawned_and_forked_ranks_gets_the_results(tmp_path):
    code, output = run(tmp_path, "spawning", timeout=240)
    assert code == 0, output
