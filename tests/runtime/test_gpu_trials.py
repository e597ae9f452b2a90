"""When `auto` tries Inductor on a GPU. Both contenders are torch's operations here, under stand-in CUDA graphs."""

from unittest.mock import Mock

import fake_cuda
import pytest
import small_policies as small
from chunks import chunk, is_steady
from helpers import Denoiser, agree, only, pair, sample

import stepfold
from stepfold.backends import BUILD_SECONDS, aten, inductor
from stepfold.runtime import readback, trials


@pytest.fixture(autouse=True)
def challenges(graphs, monkeypatch):
    """Inductor is free and wins. Returns a list with an entry for each call of its engines."""
    calls = []

    def load(job, artifact):
        engine = aten.load(job, artifact)
        return lambda *inputs: calls.append(1) or engine(*inputs)

    monkeypatch.setattr(readback, "is_remote", lambda tensor: True)
    monkeypatch.setattr("stepfold.backends.cpu.kernels.supported", lambda: False)
    monkeypatch.setattr(trials, "on_gpu", lambda plan: True)
    monkeypatch.setattr(trials, "race", lambda *_: [2.0, 1.0])
    monkeypatch.setattr(inductor, "probe", lambda *_: "stand-in")
    monkeypatch.setattr(inductor, "build", lambda job: b"compiled")
    monkeypatch.setattr(inductor, "load", load)
    monkeypatch.setitem(BUILD_SECONDS, "inductor", (0, 0))
    return calls


def test_warmup_holds_the_trial_and_its_winner_is_stored(challenges, monkeypatch):
    monkeypatch.setattr(
        trials, "machine", Mock(describe=str, available=lambda _: 0)
    )  # It needs no copy of the weights.
    for builds in (1, 0):
        fast, reference = pair(Denoiser())
        stepfold.warmup(fast, lambda seed, fast=fast: sample(fast, seed))
        challenges.clear()
        agree(fast, reference, lambda model: sample(model, 20))
        assert (only(fast).backend, only(fast).builds, len(challenges)) == ("inductor", builds, 4)


@pytest.mark.parametrize(("price", "backend"), [(30, "inductor"), (300, "torch")])
def test_only_a_short_trial_interrupts_a_request_and_never_the_first(price, backend, monkeypatch):
    monkeypatch.setitem(BUILD_SECONDS, "inductor", (price, 0))
    fast, reference = pair(Denoiser())
    sample(fast, 0, steps=20)
    step = fast.forward.router.latest.choices[-1]
    assert step.fastest < 1  # The check has timed it.
    step.fastest, step.runs = 1.0, 1990
    agree(fast, reference, lambda model: sample(model, 1, steps=8))
    assert not only(fast).trials
    agree(fast, reference, lambda model: sample(model, 2, steps=8))
    assert only(fast).backend == backend


def test_a_loop_whose_step_goes_to_inductor_is_still_one_replay(challenges, monkeypatch):
    monkeypatch.setitem(BUILD_SECONDS, "onnxruntime", (0, 0))
    policy = small.Euler()
    policy.steps = 12  # Enough for its step to be an engine of its own.
    fast, reference = pair(policy)
    stepfold.warmup(fast, lambda seed: chunk(fast, seed))
    assert challenges and only(fast).backend == "inductor" and "step: onnxruntime" not in only(fast).trials
    challenges.clear()
    replays, replay = [], fake_cuda.CUDAGraph.replay
    monkeypatch.setattr(fake_cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    is_steady(fast, reference)
    assert len(replays) == 2 and not challenges
