"""Models whose control flow depends on values: mixtures of experts, and diffusers' step caches."""

import copy
import itertools

import diffusers as df
import pytest
import torch
from helpers import agree, error, only, pair, stages
from more_pipelines import PIPELINES
from storing import WAYS, Device
from torch import nn

import stepfold
from stepfold.reports import Report, StageReport


class Experts(nn.Module):
    def __init__(self, effect=lambda layer, x: x):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.effect, self.gain, self.calls = effect, 1.0, 0

    def forward(self, x):
        x = self.effect(self, x)
        out, chosen = torch.zeros_like(x), self.gate(x).argmax(-1)
        for i in chosen.unique().tolist():
            out[chosen == i] = self.experts[i](x[chosen == i]) * self.gain
        return out


def mixture(kind=nn.Sequential, **settings):
    return kind(nn.Linear(8, 32), nn.Linear(32, 8), Experts(**settings), nn.Linear(8, 8), Experts(**settings))


def run(model, seed, rows=7):
    torch.manual_seed(seed)
    return torch.stack([model(x) for x in torch.randn(4, rows, 8)])


def test_layers_that_route_are_called_from_the_engine():
    fast, twin = pair(mixture())
    run(fast, 0)
    for seed, rows in enumerate([7, 9, 7]):
        agree(fast, twin, lambda model, seed=seed, rows=rows: run(model, seed, rows))
    assert (only(fast).eager_calls, only(fast).checks) == (1, 2)
    for model in (fast, twin):
        model[2].gain = 3.0
        model[4].experts[0].weight.mul_(2)
    assert error(run(fast, 5), run(twin, 5)) < 1e-5
    agree(fast, twin, lambda model: run(model, 6))


class Scaling(nn.Sequential):
    def forward(self, x):
        self[2].gain = 1.001
        x = super().forward(x)
        self[2].gain = 1.0
        return x


UNFIT = {
    "draws": {"effect": lambda layer, x: x + torch.rand(8)},
    "edits its input": {"effect": lambda layer, x: x.mul_(2)},
    "edits a weight": {"effect": lambda layer, x: x + layer.gate.weight.add_(0.1)[0]},
    "counts": {"effect": lambda layer, x: (setattr(layer, "calls", layer.calls + 1), x * layer.calls)[1]},
    "is set up by its caller": {"kind": Scaling},
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_layer_with_effects_is_never_run_twice_or_apart(case):
    fast, twin = pair(mixture(**UNFIT[case]), strict=False)
    with pytest.warns(stepfold.FallbackWarning, match=r"control flow|in place"):
        for seed in range(2):
            assert error(run(fast, seed), run(twin, seed)) == 0
    assert only(fast).engine_calls == 0


@pytest.mark.parametrize("ways", ["", "blocks", "leaves", "sequential", "fp8", "gguf blocks", "torchao blocks"])
def test_hidream(ways, monkeypatch):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (8, 4, 4), "text_emb_dim": 8}
    layers = {"num_layers": 1, "num_single_layers": 1, "llama_layers": (0, 1), "caption_channels": [8, 8]}
    twin = df.HiDreamImageTransformer2DModel(2, 4, 4, max_resolution=(8, 8), **sizes, **layers)
    for weight in twin.eval().parameters():
        weight.normal_(std=0.1)
    fast, _ = copy.deepcopy(twin), Device(monkeypatch)
    for way, model in itertools.product(ways.split(), (fast, twin)):
        WAYS[way](model, None)
    stepfold.accelerate(fast, strict=True, progress=False)

    def request(model, seed):
        torch.manual_seed(seed)
        x, text = torch.randn(1, 4, 8, 8), (torch.randn(1, 3, 8), torch.randn(2, 1, 3, 8), torch.randn(1, 8))
        for t in (900, 600, 300, 100):
            x = x - model(x, torch.tensor([t]), *text).sample
        return x

    request(fast, 0)
    agree(fast, twin, lambda model: request(model, 1))


CACHES = {
    "first block": lambda pipe: df.FirstBlockCacheConfig(threshold=0.2),
    "magnitude": lambda pipe: df.MagCacheConfig(0.1, num_inference_steps=8, mag_ratios=[1.0] + [0.99] * 7),
    "taylor": lambda pipe: df.TaylorSeerCacheConfig(3, 2, taylor_factors_dtype=torch.float32),
}


@pytest.mark.parametrize(("cache", "streamed"), [*((name, False) for name in CACHES), ("first block", True)])
def test_a_step_cache_makes_its_own_decisions(cache, streamed):
    (pipe, call), (twin, _) = PIPELINES["flux"](), PIPELINES["flux"]()
    settings = {"num_inference_steps": 8, "output_type": "latent"}
    uncached = call(twin, 1, **settings)
    stepfold.accelerate(pipe, strict=True, progress=False)
    for each in (pipe, twin):
        each.transformer.enable_cache(CACHES[cache](each))
        if streamed:
            each.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    assert error(call(pipe, 0, **settings), call(twin, 0, **settings)) < 1e-5
    assert error(agree(pipe, twin, lambda target: call(target, 1, **settings), 1e-5), uncached) > 1e-4
    assert stages(pipe)["transformer"].checks <= 7


def test_the_report_of_a_model_that_runs_by_its_layers_fits_a_screen():
    names = [f"transformer.blocks.{i}.{layer}" for i in range(60) for layer in ("attn", "ff")]
    rows = [StageReport(name, "torch", engine_calls=2, error=1e-6) for name in names]
    rows += [StageReport(f"transformer.blocks.{i}", eager_calls=2, reason="it branches") for i in range(60)]
    lines = str(Report([StageReport("vae.decode", "torch", engine_calls=1), *rows])).splitlines()
    assert len(lines) == 6 and lines[2].split()[:4] == ["transformer.blocks.*.attn", "(60)", "torch", "120"]
    assert lines[-1] == "transformer.blocks.* (60) runs the original code: it branches"
