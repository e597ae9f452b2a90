"""Quantised and streamed weights, on a stand-in for ComfyUI."""

import fake_comfyui as comfy
import fake_layers as layers
import pytest
import torch
from helpers import error
from sampling import SETTINGS, STEPS, agree, calls, request, rows

from stepfold import FallbackWarning, StepfoldError

KINDS = {"dense": torch.float32, "fp8": layers.FP8, "scaled": "scaled", "gguf": "gguf"}
EXAMPLE = torch.randn(2, 5, 8), {"samples": torch.zeros(2, 6, 8)}, "onnx", "model"


@pytest.fixture
def build(nodes, monkeypatch):
    layers.install(monkeypatch)

    def make(kind, how):
        model = layers.Patcher(KINDS[kind], how)
        return model, nodes.AccelerateModel().run(model, **SETTINGS)[0]

    yield make
    assert not layers.pinned and not layers.BUFFER[0]


def report(nodes, fast):
    return rows(nodes, model=fast)["diffusion_model"]


def with_lora(patcher, strength=1.0):
    generator = torch.Generator().manual_seed(0)
    for name, columns in (("middle", 64), ("text", 8)):
        up, down = torch.randn(64, 2, generator=generator), torch.randn(2, columns, generator=generator)
        patcher = patcher.with_lora(name, [(strength / 20, up, down)])
    return patcher


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, how) for kind in ("fp8", "scaled", "gguf") for how in ("whole", "partly")),
        *(("dense", "partly"), ("dense", "dynamic"), ("fp8", "dynamic"), ("scaled", "dynamic")),
    ],
)
def test_engines_follow_loras_and_skip_the_python(nodes, build, kind, how):
    model, fast = build(kind, how)
    first = agree(nodes, fast, model, 6, steps=6)
    request(fast, seed=1)
    before = report(nodes, fast)
    agree(nodes, fast, model, seed=2)
    row = report(nodes, fast)
    assert (row["dry_calls"], row["checks"], row["dry_reason"]) == (before["dry_calls"] + 1, before["checks"], None)
    assert kind != "fp8" or row["passes"]["unpack"]
    for strength in (1.0, 1.01):
        # Dynamic VRAM's first call with a LoRA is unlike the rest, so each branch has to make it.
        rounds = how == "dynamic" and kind != "dense"
        result = agree(nodes, with_lora(fast, strength), with_lora(model, strength), 6 - rounds, steps=6)
        assert error(result, first) > 1e-3
    assert error(agree(nodes, fast, model, 6, steps=6), first) < 1e-5
    agree(nodes, fast, model, rows=9)


@pytest.mark.parametrize("how", ["partly", "dynamic"])
def test_layers_that_read_no_sample_are_fetched_once_a_request(nodes, build, how):
    _, fast = build("fp8", how)
    request(fast, steps=6)
    layers.fetches.clear()
    request(fast, seed=1, steps=9)
    assert [layers.fetches[name] for name in ("text", "time", "middle")] == [1, 1, 9]


def test_pages_may_go_between_requests(nodes, build):
    _, fast = build("fp8", "dynamic")
    branch, results = with_lora(fast), []
    plain = branch.clone()
    plain.wrappers = {}
    for patcher in (branch, plain, branch):
        layers.pages.clear()
        results.append(request(patcher))
    assert max(error(results[0], results[1]), error(results[2], results[1])) < 1e-5
    assert calls(nodes, fast) == (2 * STEPS - 2, 2)


def test_a_merged_lora_that_is_never_called_does_not_hold_the_engines_back(nodes, build):
    model, fast = build("fp8", "dynamic")
    network = model.model.diffusion_model
    network.idle, norm = layers.Linear(64, 64, layers.FP8), network._modules.pop("norm")
    network.norm, lora = norm, ("idle", [(1.0, torch.randn(64, 2), torch.randn(2, 64))])
    agree(nodes, fast.with_lora(*lora), model, STEPS - 1)


@pytest.mark.parametrize("how", ["partly", "dynamic"])
def test_edits_to_unloaded_and_reloaded_weights_are_noticed(nodes, build, how):
    model, fast = build("dense", how)
    network = model.model.diffusion_model
    for layer in (network.text, network.norm, network.time):
        agree(nodes, fast, model)
        with torch.inference_mode():
            layer.weight.data.mul_(1.01)
    agree(nodes, fast, model)


def test_unloading_a_streamed_model_frees_the_engines(nodes, build):
    model, fast = build("fp8", "dynamic")
    request(fast)
    assert report(nodes, fast)["extra_bytes"] > 0
    model.unload()
    assert report(nodes, fast)["extra_bytes"] == 0
    agree(nodes, fast, model)


def test_a_dry_run_may_end_while_a_layer_has_its_weights(nodes, build):
    model, fast = build("dense", "partly")
    agree(nodes, fast, model)
    model.model.diffusion_model.down.weight_function = [torch.neg]
    model.model.diffusion_model.down.bias = torch.nn.Parameter(torch.randn(8))
    agree(nodes, fast, model)


def test_code_that_fetches_by_a_way_of_its_own_runs_as_it_is(nodes, build):
    model, fast = build("dense", "dynamic")
    layer, cast = model.model.diffusion_model.down, layers.cast_bias_weight

    def forward(x):
        weight, bias, stream = cast(layer, x)
        x = torch.nn.functional.linear(x, weight, bias)
        layers.uncast_bias_weight(layer, weight, bias, stream)
        return x

    layer.forward = forward
    with pytest.warns(FallbackWarning):
        agree(nodes, fast, model, 0)


@pytest.mark.parametrize(("kind", "how", "reason"), [("gguf", "whole", "quantised"), ("dense", "partly", "only part")])
def test_files_need_dense_weights_in_memory(nodes, build, kind, how, reason):
    model, _ = build(kind, how)
    with pytest.raises(StepfoldError, match=reason):
        nodes.ExportModel().run(model, *EXAMPLE)


@pytest.mark.slow
def test_only_files_have_a_streamed_model_read_again(nodes, build):
    model, _ = build("dense", "dynamic")
    model.cached_patcher_init = comfy.ModelPatcher(comfy.BaseModel()).clone
    assert nodes.AccelerateModel().run(model, **SETTINGS)[0].model is model.model
    nodes.ExportModel().run(model, *EXAMPLE)

    vae, copy = comfy.VAE(), comfy.VAE()
    vae.patcher.dynamic, vae.patcher.cached_patcher_init = True, copy.patcher.clone
    copy.first_stage_model.half()  # as its file has it
    assert nodes.AccelerateVAE().run(vae, **SETTINGS)[0].first_stage_model is vae.first_stage_model
    nodes.ExportVAE().run(vae, {"samples": torch.zeros(1, 4, 8, 8)}, "onnx", "vae")
