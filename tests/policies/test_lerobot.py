"""LeRobot's own policies at a tiny size, where it is installed."""

import pytest
import torch
from chunks import counts
from helpers import error, only

import stepfold
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.lerobot import upstream
from stepfold.base import background

pytest.importorskip("lerobot")
pytestmark = pytest.mark.slow


def build(name):
    workload = WORKLOADS[name](Settings(smoke=True))
    fast, reference = workload.build(), workload.build()
    return workload, stepfold.accelerate(fast, strict=True, progress=False), reference


def becomes_steady(fast, reference, request):
    """One chunk may go to the original. All must be right, and leave the random stream alike."""
    for seed in range(3):
        before, results = counts(fast), []
        for policy in (fast, reference):
            results.append(torch.cat([request(policy, seed).flatten(), torch.randn(4)]))
            background.lend(None)
        assert error(*results) < 1e-4
        assert (counts(fast) - before)[2] == 0 and (not seed or (counts(fast) - before).tolist() == [1, 0, 0, 0])
    assert not only(fast).builds


@pytest.mark.parametrize("name", ["diffusion-policy", "smolvla", "pi05", "groot"])
def test_a_chunk_is_one_stage_at_any_length_of_instruction(name):
    workload, fast, reference = build(name)
    assert stepfold.warmup(fast, lambda seed: workload.request(fast, seed)).error < 1e-4
    for workload.prompt_tokens in (6, 11):
        becomes_steady(fast, reference, workload.request)


@pytest.mark.parametrize("name", ["smolvla", "pi05"])
def test_real_time_chunking(name):
    workload, fast, reference = build(name)
    settings = {"inference_delay": 4}
    for policy in (fast, reference):
        policy.config.rtc_config = upstream("rtc.configuration_rtc").RTCConfig(enabled=True)
        policy.init_rtc_processor()

    class Guided:
        def __init__(self, policy):
            self.policy = policy

        def __getattr__(self, name):
            return getattr(self.policy, name)

        def predict_action_chunk(self, batch):
            return self.policy.predict_action_chunk(batch, prev_chunk_left_over=torch.randn(1, 20, 6), **settings)

    stepfold.warmup(fast, lambda seed: workload.request(Guided(fast), seed))
    for settings["inference_delay"] in (4, 2):
        becomes_steady(fast, reference, lambda policy, seed: workload.request(Guided(policy), seed))
