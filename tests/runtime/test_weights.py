"""However a denoiser's weights are stored or moved, it runs on engines, on those very weights."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_submodules
from diffusers.hooks.group_offloading import ModuleGroup
from helpers import agree, error, only, stages
from more_pipelines import PIPELINES, lora
from storing import CPU, WAYS, Device, flux, request

import stepfold
from stepfold.weights import dense
from stepfold.weights.packed import leaves


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


@pytest.fixture
def twins(tmp_path):
    """Take steps on two models. Only the first gets the one that is called `accelerate`, which by default is last."""

    def make(steps, **options):
        models, steps = (flux(), flux()), steps.split(", ")
        for step in steps if "accelerate" in steps else [*steps, "accelerate"]:
            for i, model in enumerate(models):
                if step != "accelerate":
                    WAYS[step](model, tmp_path / str(i))
                elif not i:
                    stepfold.accelerate(model, **{"strict": True, "progress": False} | options)
        return models

    return make


def same(fast, twin, seed, **settings):
    return agree(fast, twin, lambda model: request(model, seed, **settings))


@pytest.mark.parametrize(
    "steps",
    [
        *("gguf, lora", "torchao", "quanto", "nf4", "lora, fp8"),
        *("lora, blocks", "pairs", "leaves", "disk, lora", "lora, sequential", "sequential from disk"),
        *("accelerate, blocks", "accelerate, sequential", "accelerate, fp8"),
        *("gguf, lora, blocks", "gguf, leaves", "torchao, blocks", "torchao, sequential"),
        *("fp8, leaves", "leaves, fp8", "blocks, fp8"),
    ],
)
def test_it_runs_on_an_engine_and_keeps_no_copy(steps, twins, device):
    fast, twin = twins(steps)
    assert error(request(fast, 0), request(twin, 0)) < 1e-4
    same(fast, twin, 1)
    stage, routes = only(fast), fast.__dict__.stages["forward"].router.routes
    assert stage.eager_calls <= 1 and stage.checks == 1 and stage.dry_calls <= 2 and not stage.dry_reason
    assert set(stage.parts) == {"conditioning", "timestep", "step"}
    assert sum(size for route in routes.values() for item in route.engines for size in item.held.values()) < 2**18
    assert device.resident == 0


def test_a_step_fetches_a_quarter_less_and_no_more_at_once(twins, device):
    fast, twin = twins("blocks")
    eager, ours = [], []
    request(twin, 0, each=lambda: eager.append(device.count()))
    peak, device.peak = device.peak, 0
    request(fast, 0), request(fast, 1), device.count()
    request(fast, 2, each=lambda: ours.append(device.count()))
    assert ours[0] <= eager[0] and len(set(ours[1:])) == 1 and 0 < ours[1] < 0.75 * eager[1]
    assert device.peak <= peak


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_pipeline_foresees_a_schedule_that_it_has_never_run(dtype, device):
    (pipe, call), (twin, _) = PIPELINES["flux"](), PIPELINES["flux"]()
    for each in (pipe, twin):
        each.to(dtype).transformer.enable_group_offload(CPU, CPU, num_blocks_per_group=1)
    stepfold.accelerate(pipe, strict=True, progress=False)
    for seed in range(2):
        fetched, settings = [], {"num_inference_steps": 5 + seed, "output_type": "latent"}
        result = call(
            pipe, seed, callback_on_step_end=lambda *_, to=fetched: to.append(device.count()) or {}, **settings
        )
        assert error(result, call(twin, seed, **settings)) < (1e-4 if dtype is torch.float32 else 5e-2)
        assert len(set(fetched[1:])) == 1 and fetched[1] < 0.75 * device.count() / len(fetched)


def test_a_dry_run_fetches_nothing_and_can_stray_during_a_loan(twins, device):
    fast, twin = twins("blocks")
    calls, strays = [], []

    def hook(module, args, output):
        calls.append(len(calls))
        return output * 2 if strays else output

    for model in (fast, twin):
        model.transformer_blocks[1].attn.to_v.register_forward_hook(hook)
    request(fast, 0)
    fetched = []
    request(fast, 1, each=lambda: fetched.append(device.count()))
    assert only(fast).dry_calls == 7 and fetched[-1] < 0.75 * sum(item.nbytes for item in twin.parameters())
    strays.append(True)
    same(fast, twin, 2)
    assert device.resident == 0


@pytest.mark.parametrize("steps", ["gguf", "torchao", "nf4", "fp8", "blocks", "sequential"])
def test_an_edit_to_a_layer_that_runs_once_a_request_is_noticed(steps, twins):
    fast, twin = twins(steps)
    request(fast, 0)
    before = same(fast, twin, 0)
    for model in (fast, twin):
        layer = model.transformer_blocks[0].norm1.linear
        weight = layer._hf_hook.weights_map["weight"] if steps == "sequential" else layer.weight
        data = leaves(weight)[0].as_subclass(torch.Tensor).detach()
        data.copy_(data.view(torch.uint8).flip(0).view(data.dtype))
    assert error(same(fast, twin, 0), before) > 1e-3


@pytest.mark.parametrize("steps", ["gguf", "gguf, blocks", "sequential", "fp8"])
def test_weights_are_not_hashed_at_each_call(steps, twins, monkeypatch):
    fast, twin = twins(steps)
    request(fast, 0)
    monkeypatch.setattr(dense, "digest", None)
    same(fast, twin, 1)


@pytest.mark.parametrize("steps", ["blocks", "sequential", "fp8"])
def test_an_error_inside_a_loan_leaves_the_weights_as_they_were(steps, twins, device):
    fast, twin = twins(steps)
    request(fast, 0)
    before = [(id(item), item.dtype, item.device) for item in fast.parameters()]
    handle = fast.transformer_blocks[1].attn.to_v.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        request(fast, 1)
    handle.remove()
    assert before == [(id(item), item.dtype, item.device) for item in fast.parameters()] and device.resident == 0
    same(fast, twin, 2)


def test_a_write_to_a_lent_weight_is_kept(twins, device):
    fast, twin = twins("blocks", strict=False)
    for model in (fast, twin):
        model.transformer_blocks[1].attn.to_v.register_forward_pre_hook(
            lambda layer, _: layer.bias.add_(1) is None or None
        )
    with pytest.warns(stepfold.FallbackWarning, match="in place"):
        assert error(request(fast, 0), request(twin, 0)) < 1e-4


def test_a_stream_copies_the_next_block_while_this_one_runs(twins, monkeypatch):
    fast, twin = twins("blocks")
    events, onload, offload = [], ModuleGroup.onload_, ModuleGroup.offload_

    class Stream:
        def synchronize(self):
            events.append("wait")

    def without_stream(method, event):
        def call(group):
            events.extend([event] * bool(group.stream))
            group = copy.copy(group)
            group.stream = None
            method(group)

        return call

    monkeypatch.setattr(ModuleGroup, "onload_", without_stream(onload, "fetch"))
    monkeypatch.setattr(ModuleGroup, "offload_", without_stream(offload, "end"))
    for block in (*fast.transformer_blocks, *fast.single_transformer_blocks):
        block._diffusers_hook.get_hook("group_offloading").group.stream = Stream()
    same(fast, twin, 0)
    request(fast, 1, each=lambda: events.append("|"))
    assert " ".join(events).split("|")[-2].split() == ["fetch", *["wait", "fetch", "end"] * 3, "wait", "end"]


def test_a_buffer_that_is_replaced_at_each_call_costs_no_check(twins):
    fast, twin = flux(), flux()
    for model in (fast, twin):
        model.proj_out.register_buffer("table", torch.ones(1))
        model.proj_out.register_forward_hook(lambda layer, _, out: setattr(layer, "table", out.mean()[None]))
        WAYS["blocks"](model, None)
    same(stepfold.accelerate(fast, strict=True), twin, 0)
    assert only(fast).checks == 1 and error(fast.proj_out.table, twin.proj_out.table) < 1e-4


@pytest.mark.parametrize(("steps", "cause"), [("gguf", "with dense ones"), ("fp8", "casts")])
def test_export_says_what_it_cannot_write(steps, cause, twins, tmp_path):
    request(fast := twins(steps)[0], 0)
    with pytest.raises(stepfold.StepfoldError, match=cause):
        stepfold.export(fast, tmp_path / "out")


def test_hooks_can_be_taken_off_again(twins):
    fast, twin = twins("sequential")
    same(fast, twin, 0)
    for model in (fast, twin):
        remove_hook_from_submodules(model)
    same(fast, twin, 1)
    assert error(request(pickle.loads(pickle.dumps(fast)), 2), request(twin, 2)) == 0
    assert not {"_call_impl", "_apply"} & set(vars(stepfold.restore(fast)))


def test_a_move_frees_the_tensors_that_a_quantised_weight_leaves(twins):
    fast, twin = twins("torchao")
    same(fast, twin, 0)
    router = fast.forward.router
    plan, old = router.latest.plan, weakref.ref(fast.proj_out.weight.qdata)
    fast._apply(torch.clone)
    gc.collect()
    assert old() is None
    same(fast, twin, 1)
    assert router.latest.plan is plan


def test_a_backend_that_would_copy_the_weights_gives_way(twins):
    fast, twin = twins("gguf", backend="onnxruntime")
    same(fast, twin, 0)
    assert only(fast).backend == "torch" and "would copy" in only(fast).trials["step: onnxruntime"]


@pytest.mark.parametrize("kind", ["sequential", "group"])
def test_a_whole_pipeline_streams_and_changes_its_lora(kind):
    (pipe, call), (twin, _) = PIPELINES["sd15"](), PIPELINES["sd15"]()
    for each in (pipe, twin):
        if kind == "group":
            each.enable_group_offload(CPU, CPU, offload_type="leaf_level")
        else:
            for model in (each.text_encoder, each.unet, each.vae):
                cpu_offload(model, CPU)
    stepfold.accelerate(pipe, strict=True, progress=False)
    before = agree(pipe, twin, lambda target: call(target, 0))
    if kind == "group":  # With no GPU, diffusers cannot put accelerate's hooks back after it has loaded a LoRA.
        for each in (pipe, twin):
            each.load_lora_weights(lora(1, 2, ["to_q", "to_v"]), adapter_name="a")
        assert error(agree(pipe, twin, lambda target: call(target, 0)), before) > 1e-4
    assert set(stages(pipe)) == {"text_encoder", "unet", "vae.decode"}
