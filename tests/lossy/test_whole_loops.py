"""A whole loop has its plan inside one program, and any request that the plan was not made for is exact."""

import gc
import weakref
from functools import partial

import diffusers
import pytest
import torch
from flows import FLOOR, STEPS, Flow, keep_searches_brief
from helpers import agree, error, pair, slow, stages
from torch import nn

import stepfold
from stepfold.base import background
from stepfold.base.accuracy import psnr

LOOP = "Policy.act"


@pytest.fixture(autouse=True)
def brief_search(monkeypatch):
    keep_searches_brief(monkeypatch)


class Prompted(Flow):
    gain = 1.0

    def __init__(self):
        super().__init__(layers=3)

    def forward(self, x, t, prompt):
        return super().forward(x, t, self.gain * prompt.mean(1, keepdim=True))


class Policy(nn.Module):
    def __init__(self, kind="plain"):
        super().__init__()
        self.flow, self.kind, self.start = Prompted(), kind, torch.zeros(1, 6, 32)
        self.solver = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)

    def act(self, prompt, scale, times, rows=6):
        kind, x = self.kind, torch.randn(1, rows, 32, device=prompt.device)
        if kind == "solver":
            self.solver.set_timesteps(len(times))
        if kind == "state":
            x = x + 0.01 * self.start
        if kind == "branch" and prompt[0, 0, 0] > 100:
            prompt = prompt.clamp(-1, 1)
        for step, t in enumerate(times):
            if kind == "batch":
                empty, velocity = self.flow(torch.cat([x, x]), t, torch.cat([0 * prompt, prompt])).chunk(2)
            else:
                empty, velocity = self.flow(x, t, 0 * prompt), self.flow(x, t, prompt)
            if kind == "in place":
                x -= velocity.sub_(empty).mul_(scale).add_(empty).div_(len(times))
                continue
            velocity = empty + (velocity - empty) * scale
            if kind == "solver":
                x = self.solver.step(velocity, self.solver.timesteps[step], x).prev_sample
            else:
                x = x - velocity / len(times) + (0.05 * torch.randn_like(x) if kind == "noisy" else 0)
        if kind == "state":
            self.start = x.clone()
        return x


def ask(model, seed, scale=2.0, tokens=5, shift=1.0, size=1.0, **rest):
    device = model.flow.leave.weight.device
    torch.manual_seed(seed)
    if model.kind == "state":
        model.start = torch.randn(1, 6, 32)
    times = torch.linspace(1, 1 / STEPS, STEPS) ** shift
    return model.act((size * torch.randn(1, tokens, 32)).to(device), scale, times.to(device), **rest)


def planned(kind="plain", device="cpu", methods="steps", run=ask):
    fast, reference = pair(Policy(kind).to(device), backend="torch")
    report = stepfold.warmup(fast, partial(run, fast), min_psnr=FLOOR, methods=methods)
    assert report.lossy.methods["flow"]
    return fast, reference


def follows(fast, reference, seed=50, **settings):
    """Assert that one program answers a request by the plan."""
    before = stages(fast)
    actual, after = ask(fast, seed, **settings), stages(fast)
    assert stepfold.report(fast).lossy.reason is None
    assert after[LOOP].lossy_calls == before[LOOP].lossy_calls + 1 and after["flow"] == before["flow"]
    assert FLOOR - 3 < psnr(actual, ask(reference, seed, **settings)) < 100
    return actual


def settle(fast, **settings):
    """After a warm-up, another thread makes the programs for a new kind of call, while exact ones answer."""
    for _ in range(4):
        ask(fast, 0, **settings)
        background.lend(None)


def is_exact(fast, reference, reason, **settings):
    settle(fast, **settings)
    agree(fast, reference, partial(ask, seed=50, **settings))
    assert reason in stepfold.report(fast).lossy.reason


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("batch", "cpu"),
        ("in place", "cpu"),
        ("branch", "cpu"),
        *(slow(kind, "cpu") for kind in ("noisy", "solver", "state")),
        *(pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in ("batch", "noisy", "branch")),
    ],
)
def test_the_program_gives_what_the_plan_gives_step_by_step(kind, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    fast, reference = planned(kind, device)
    actual, after = follows(fast, reference), torch.rand(3)
    ask(reference, 50)
    assert torch.equal(after, torch.rand(3))
    assert kind != "state" or torch.equal(fast.start, ask(fast, 50))
    fast.act.is_open = True
    assert error(actual, ask(fast, 50)) < 1e-4 and stages(fast)["flow"].lossy_calls
    fast.act.is_open = False
    if kind == "branch":  # The other way has programs of its own.
        settle(fast, size=1e4)
        for size in (1e4, -1e4):
            assert psnr(ask(fast, 0, size=size), ask(reference, 0, size=size)) > FLOOR - 3
        follows(fast, reference)


def test_other_requests_are_exact_and_other_prompts_are_not():
    fast, reference = planned()
    first = follows(fast, reference)
    is_exact(fast, reference, "guidance", scale=3.0)
    is_exact(fast, reference, "schedule", shift=0.9)
    is_exact(fast, reference, "size", rows=7)
    is_exact(fast, reference, "strayed", size=100.0)
    assert error(ask(fast, 51, tokens=9), ask(reference, 51, tokens=9)) < 1e-4
    settle(fast, tokens=9)
    follows(fast, reference, tokens=9)
    assert torch.equal(follows(fast, reference), first)
    fast.flow.gain = reference.flow.gain = 1.5
    is_exact(fast, reference, "arguments")
    for model in (fast, reference):
        model.flow.leave.weight.mul_(1.1)
    is_exact(fast, reference, "weights")


@pytest.mark.parametrize("wrap", [torch.tensor, slow(float)])
def test_one_plan_serves_a_range_of_guidance(wrap):
    fast, reference = planned("batch", run=lambda model, seed: ask(model, seed, wrap([2.0, 4.0][seed % 2])))
    settle(fast, scale=wrap(3.0))
    follows(fast, reference, scale=wrap(3.0))
    is_exact(fast, reference, "guidance", scale=wrap(7.0))


def test_a_stored_plan_goes_inside_too_and_a_plan_can_be_removed():
    fast, reference = planned("batch")
    program = weakref.ref(fast.act.shortcut)
    assert stepfold.warmup(fast, partial(ask, fast), min_psnr=FLOOR, methods="steps").lossy.from_store
    follows(fast, reference)
    stepfold.warmup(fast, partial(ask, fast))
    before = stages(fast)
    agree(fast, reference, partial(ask, seed=50))
    gc.collect()
    assert stages(fast)["flow"] == before["flow"] and program() is None


def test_other_methods_leave_the_loop_in_python():
    fast, reference = planned("batch", methods="guidance")
    before = stages(fast)
    assert FLOOR - 3 < psnr(ask(fast, 50), ask(reference, 50)) < 100
    assert stages(fast)["flow"].lossy_calls == before["flow"].lossy_calls + STEPS
