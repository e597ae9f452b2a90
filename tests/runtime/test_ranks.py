"""One request on two gloo processes. Ranks that fall out of step get a wrong result, or time out."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, slow

IN_STEP = [
    "steady_steps_skip_the_python_but_no_exchange",
    "one_rank_fails_its_check",
    "an_engine_fails_in_the_middle_of_a_step",
    "uneven_shares_change_while_one_rank_keeps_its_own",
    "warmup_makes_as_many_requests_on_each_rank",
    "collectives_written_by_hand",
]
MODELS = ["masks_are_gathered", "another_backend_runs_the_stretches", "weights_are_streamed", "weights_are_sharded"]


@pytest.mark.parametrize("scenes", [IN_STEP, slow(MODELS)], ids=["in step", "models"])
def test_two_ranks_give_one_ranks_result(scenes, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}

    def run(rank):
        command = [sys.executable, ROOT / "tests" / "two_ranks.py", str(rank), tmp_path, *scenes]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(run, range(2)))
    assert [done.returncode for done in ranks] == [0, 0], "\n\n".join(done.stderr[-2000:] for done in ranks)
    assert [done.stdout.split()[-len(scenes) :] for done in ranks] == [scenes, scenes]
