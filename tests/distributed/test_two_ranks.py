"""Two real processes on gloo. The scenarios are in the modules that each test names."""

import sys

import pytest

from tests.distributed.launch import run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the ranks are forked")


def test_ddp_and_fsdp2(tmp_path):
    run(tmp_path, "launch", "training", "errors", "evaluation", "sharded")


def test_the_parent_of_spawned_and_forked_ranks_gets_the_results(tmp_path):
    run(tmp_path, "spawning", timeout=240)
