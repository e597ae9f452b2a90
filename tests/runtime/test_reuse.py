"""Work that the steps repeat is done once, by value."""

import pytest
import torch
from helpers import Denoiser, Function, agree, error, only, pair, sample, stages

import stepfold
from benchmarks.policy import Policy
from stepfold.base import machine


def runs(model):
    """Return how often each part has run."""
    route = model.forward.router.latest
    return {part.name: choice.runs for part, choice in zip(route.plan.parts, route.choices, strict=True)}


def guided(model, seed):
    generator = torch.Generator().manual_seed(seed)
    x, positive, negative = (torch.randn(2, 6, 16, generator=generator) for _ in range(3))
    with torch.inference_mode():
        for t in range(5):
            x = 2 * model(x, torch.tensor(t), positive.clone()) - model(x, torch.tensor(t), negative.clone())
    return x


def test_alternating_prompts_rebuilt_at_each_step_run_once_a_request():
    fast, reference = pair(Denoiser())
    stepfold.warmup(fast, lambda seed: guided(fast, seed))
    before = runs(fast)
    agree(fast, reference, lambda model: guided(model, 100))
    assert {name: count - before[name] for name, count in runs(fast).items()} == {
        "conditioning": 2,
        "timestep": 0,
        "step": 10,
    }


def test_a_prompt_edited_in_place_is_a_new_prompt():
    fast, reference = pair(Denoiser())
    stepfold.warmup(fast, lambda seed: sample(fast, seed))
    x, t, prompt = torch.randn(2, 6, 16), torch.tensor(1), torch.randn(2, 5, 16)
    for _ in range(3):
        agree(fast, reference, lambda model: model(x, t, prompt))
        prompt.numpy()[1, 4, 15] += 5


def test_a_kept_view_does_not_follow_its_input():
    fast, _ = pair(Function(lambda m, x: (x.t(), m.layer(x))))
    x = torch.randn(3, 8)
    equal = x.clone()
    fast(x)
    x.zero_()
    assert torch.equal(fast(equal)[0], equal.t())
    assert only(fast).reused_calls == 1


def test_wrong_roles_are_corrected():
    fast, reference = pair(Denoiser())
    for seed in range(4):
        sample(fast, seed, steps=1)
    assert "timestep" not in only(fast).parts
    for seed in range(4):
        agree(fast, reference, lambda model, seed=seed: sample(model, seed, steps=12))
    assert set(only(fast).parts) == {"conditioning", "timestep", "step"}


def test_random_operations_run_every_time_on_the_original_stream():
    def body(m, x, prompt):
        torch.rand(3)
        return m.layer(x) + torch.randn_like(prompt) * prompt - torch.randn_like(prompt)

    def request(model):
        torch.manual_seed(3)
        x, prompt = torch.ones(2, 8), torch.ones(2, 8)
        return torch.stack([*(model(x + i // 2, prompt) for i in range(8)), torch.randn(2, 8)])

    agree(*pair(Function(body)), request)


def test_kept_values_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setitem(machine.KEPT_BYTES, "default", 1)
    fast, reference = pair(Denoiser())
    sample(fast, 0)
    agree(fast, reference, lambda model: sample(model, 1))
    assert only(fast).extra_bytes < 1000


@pytest.mark.parametrize("options", [{"skip": "whole_loop"}, {"backend": "onnxruntime"}])
def test_a_policy_whose_loop_stays_in_python(options):
    sizes = {"width": 32, "heads": 2, "image_size": 32, "vision_layers": 1, "context_layers": 1, "dit_layers": 2}
    fast, reference = pair(Policy(**sizes), **options)

    def frame(model, seed):
        generator = torch.Generator().manual_seed(seed)
        return model.get_action(
            torch.randn(1, 3, 32, 32, generator=generator), torch.tensor([seed % 4]), generator=generator
        )

    assert stepfold.warmup(fast, lambda seed: frame(fast, seed)).error < 1e-5
    before = stages(fast)["context"].reused_calls
    agree(fast, reference, lambda model: frame(model, 99))
    assert set(stages(fast)) == {"vision", "context", "action_encoder", "dit", "action_decoder"}
    assert stages(fast)["context"].reused_calls == before + 15
    assert set(stages(fast)["dit"].parts) == {"conditioning", "timestep", "step"}


def test_a_loop_in_forward_leaves_the_stages_to_its_submodules():
    def body(m, x, prompt):
        for t in range(4):
            x = m.denoiser(x, torch.tensor(t), prompt) / max(1.0, x.abs().max().item())
        return x

    fast, reference = pair(Function(body, denoiser=Denoiser()))
    for _ in range(3):
        inputs = torch.randn(2, 6, 16), torch.randn(2, 5, 16)
        assert error(fast(*inputs), reference(*inputs)) < 1e-5
    assert (only(fast).name, only(fast).engine_calls) == ("denoiser", 8)
