"""diffusers' own switches on an accelerated pipeline."""

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from helpers import agree, stages
from more_pipelines import PIPELINES

import stepfold


def test_an_attention_backend_chosen_by_context_is_used():
    (pipe, call), (twin, _) = PIPELINES["flux"](), PIPELINES["flux"]()
    call(stepfold.accelerate(pipe, strict=True, progress=False), 0)
    # This kernel does not exist on the CPU, so a call that honours the choice fails.
    with attention_backend("_native_efficient"), pytest.raises(RuntimeError, match="No viable backend"):
        call(pipe, 1)
    agree(pipe, twin, lambda target: call(target, 2))


def test_a_stage_returns_when_an_earlier_hook_is_removed():
    (pipe, call), (twin, _) = PIPELINES["flux"](), PIPELINES["flux"]()
    registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(pipe.transformer)
    registry.register_hook(diffusers.hooks.ModelHook(), "earlier")
    call(stepfold.accelerate(pipe, strict=True, progress=False), 0)
    registry.remove_hook("earlier")
    before = stages(pipe)["transformer"].engine_calls
    agree(pipe, twin, lambda target: call(target, 1))
    assert stages(pipe)["transformer"].engine_calls == 2 * before


def test_ordinary_pipelines_skip_their_python():
    pipe, call = PIPELINES["sd15"]()
    stepfold.warmup(stepfold.accelerate(pipe, strict=True, progress=False), lambda seed: call(pipe, seed))
    before = {name: stage.dry_calls for name, stage in stages(pipe).items()}
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))  # Dynamo patches nn.Module.
    for seed in range(3):
        call(pipe, 50 + seed)
    assert all(stage.dry_calls <= before[name] + 3 and not stage.dry_reason for name, stage in stages(pipe).items())
