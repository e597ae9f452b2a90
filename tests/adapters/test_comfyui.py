"""The nodes, on a stand-in for ComfyUI."""

import gc
import importlib.util
import inspect
import itertools
import json
import shutil
import sys
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import fake_comfyui as comfy
import pytest
import torch
from helpers import ROOT, error, python
from sampling import SETTINGS, STEPS, agree, calls, request, rows
from torch.nn import functional as F

from stepfold import FallbackWarning, StepfoldError
from stepfold.adapters.comfyui.operations import StandardOperations


@pytest.fixture
def model():
    return comfy.ModelPatcher(comfy.BaseModel())


@pytest.fixture
def fast(nodes, model):
    return nodes.AccelerateModel().run(model, **SETTINGS)[0]


def patched(patcher, patch):
    return patcher.with_options(patches={"middle": [patch]})


def test_one_engine_serves_every_request_and_the_other_branch_is_untouched(nodes, model, fast):
    attributes = [set(vars(layer)) for layer in model.model.modules()]
    for seed, steps in enumerate((4, 5, 3)):
        agree(nodes, fast.clone(), model, steps, seed=seed, steps=steps)
    row = rows(nodes, model=fast)["diffusion_model"]
    assert (row["engine_calls"], row["eager_calls"]) == (12, 0) and row["work_saved"] > 0
    assert row["passes"]["attention_axes"]  # It was recorded on torch's attention.
    assert [set(vars(layer)) for layer in model.model.modules()] == attributes
    assert "calls on engines: 12" in nodes.Report().run(None, model=fast)["result"][0]
    assert "not accelerated" in nodes.Report().run(None, model=model)["result"][0]


@pytest.mark.parametrize("anima", [False, True])
@pytest.mark.parametrize("patches", [{}, {"middle": [lambda h, options: h * options["sigmas"][0]]}])
def test_steps_skip_the_python_and_a_new_request_costs_one_dry_run(nodes, anima, patches):
    model = comfy.ModelPatcher(comfy.BaseModel(anima)).with_options(patches=patches)
    fast = nodes.AccelerateModel().run(model, **SETTINGS)[0]
    agree(nodes, fast, model, 8, steps=8)
    for seed, steps in enumerate((8, 5, 11), 1):
        before = rows(nodes, model=fast)["diffusion_model"]
        agree(nodes, fast.clone(), model, steps, seed=seed, steps=steps)
        row = rows(nodes, model=fast)["diffusion_model"]
        assert (row["dry_calls"], row["checks"], row["dry_reason"]) == (before["dry_calls"] + 1, before["checks"], None)


def test_loras_before_and_after(nodes, model, fast):
    a, b = ("query", torch.randn(8, 8)), ("value", torch.randn(8, 8))
    first = agree(nodes, fast.with_lora(*a), model.with_lora(*a))
    second = agree(nodes, nodes.AccelerateModel().run(model.with_lora(*b), **SETTINGS)[0], model.with_lora(*b))
    assert error(agree(nodes, fast.with_lora(*a), model.with_lora(*a)), first) < 1e-5
    assert min(error(second, first), error(agree(nodes, fast, model), first)) > 1e-3


def test_controlnet(nodes, model, fast):
    plain = comfy.ControlNet()
    accelerated = nodes.AccelerateControlNet().run(plain, **SETTINGS)[0].copy()
    assert error(request(fast, control_net=accelerated), request(model, control_net=plain)) < 1e-5
    assert calls(nodes, fast) == calls(nodes, accelerated, "controlnet") == (STEPS, 0)
    with pytest.raises(StepfoldError, match="without this node"):
        nodes.AccelerateControlNet().run(object(), **SETTINGS)


def scaling(factor):
    table = {8: (factor,)}
    return lambda h, options: h * table[h.shape[-1]][0]


def test_patches_are_told_apart_by_their_settings_and_places(nodes, model, fast):
    for factor in (2.0, 2.0001):  # The check alone would pass the first graph for the second.
        agree(nodes, patched(fast, scaling(factor)), patched(model, scaling(factor)))
    agree(nodes, patched(fast, scaling(2.0)), patched(model, scaling(2.0)))
    for place in (0, 1):
        options = {"patches_replace": {("middle", place): scaling(3.0)}}
        agree(nodes, fast.with_options(**options), model.with_options(**options))


def test_a_patch_reads_sigmas_and_its_own_tensors(nodes, model, fast):
    held = [torch.randn(8)]

    def patch(h, options):
        return h * options["sigmas"][:, None, None] + held[0] * options["strength"]

    for strength in (1.0, 2.0):
        agree(nodes, *(patched(item, patch).with_options(strength=strength) for item in (fast, model)))
        held[0].add_(1)


def counting():
    seen = []
    return lambda h, options: seen.append(1) or h * len(seen)


def rebinding():
    step = 0

    def patch(h, options):
        nonlocal step
        step += 1
        return h * (step > 2)

    return patch


def sharing():
    state = ModuleType("state")
    state.step = 0
    return lambda h, options: setattr(state, "step", state.step + 1) or h * (state.step > 3)


def iterating():
    steps = itertools.count()
    return lambda h, options: h * (next(steps) > 2)


def keeping():
    last = [0]

    def patch(h, options):
        last[0], previous = h, last[0]
        return h + previous

    return patch


def remembering():
    seen = {}

    def patch(h, options):
        name = options["uuids"][0]
        seen[name] = seen.get(name, 0) + 1
        return h * min(seen[name], 2)

    return patch


@pytest.mark.parametrize(
    "make",
    [
        *(counting, rebinding, sharing, iterating, keeping, remembering),
        lambda: lambda h, options: h if options["sigmas"][0].item() < 0.5 else -h,
        lambda: lambda h, options: h * len(options["sample_sigmas"]),
        lambda: lambda h, options: h * options["sample_sigmas"][1],
        lambda: lambda h, options: h * (options["sample_sigmas"] > options["sigmas"][0]).sum().item(),
        lambda: lambda h, options: h * (1 + isinstance(options["uuids"][0], uuid.UUID)),
    ],
)
def test_patches_that_keep_state_or_read_the_schedule_run_on_engines(nodes, model, fast, make):
    branch, plain = patched(fast, make()), patched(model, make())
    for seed, steps in enumerate((6, 6, 7)):
        agree(nodes, branch, plain, steps, seed=seed, steps=steps)


def test_a_patch_sees_each_requests_identifiers(nodes, fast):
    branch, x = patched(fast, lambda h, options: h * (options["uuids"][0].int % 2)), torch.randn(2, 5, 8)
    for number in (1, 2, 1):
        with torch.inference_mode():
            results = [
                comfy.sample(item, x, x, STEPS, names=[uuid.UUID(int=number)])
                for item in (branch, patched(fast, scaling(number % 2)))
            ]
        assert error(*results) < 1e-5
    assert calls(nodes, fast) == (6 * STEPS, 0)


def test_a_patch_reads_comfyuis_own_modules(nodes, model, fast):
    settings = sys.modules["comfy.sample"]
    for settings.strength in (1.0, 1.01):
        agree(nodes, *(patched(item, lambda h, _: h * settings.strength) for item in (fast, model)))


def test_a_patch_that_no_graph_can_hold_runs_between_the_layers_engines(nodes, model, fast):
    def patch(h, options):
        return torch.from_numpy(h.numpy() * 2)

    with pytest.warns(FallbackWarning, match="numpy"):
        actual = request(patched(fast, patch), steps=8)
    assert error(actual, request(patched(model, patch), steps=8)) < 1e-5
    assert calls(nodes, fast) == (0, 8) and calls(nodes, fast, "diffusion_model layers")[0] >= 3
    assert not any("forward" in vars(layer) for layer in model.model.modules())


def test_a_standard_form_that_differs_from_comfyuis_is_not_used(nodes, model, fast, monkeypatch):
    monkeypatch.setattr(sys.modules["comfy.ldm.modules.attention"], "attention_pytorch", lambda q, k, v: q)
    agree(nodes, fast, model)
    (retreat,) = rows(nodes, model=fast)["diffusion_model"]["retreats"]
    assert "kept ComfyUI's optimized_attention" in retreat


def test_other_threads_keep_comfyuis_attention(nodes, model, fast, monkeypatch):
    network, callers = model.model.diffusion_model, []

    def standard(q, k, v):
        callers.append(threading.current_thread())
        return F.scaled_dot_product_attention(q, k, v)

    monkeypatch.setattr(sys.modules["comfy.ldm.modules.attention"], "attention_pytorch", standard)
    with StandardOperations(network, []).applied(None), ThreadPoolExecutor(1) as pool:
        pool.submit(network.attend, *torch.randn(3, 1, 4, 8)).result()
        network.attend(*torch.randn(3, 1, 4, 8))
    assert callers == [threading.current_thread()] and network.attend is comfy.optimized_attention


def test_wrappers_run_at_every_step_and_see_what_the_network_wrote(nodes, model, fast):
    seen = []

    def wrapper(executor, *args):
        value = executor(*args)
        seen.append((len(args[-1]["uuids"]), args[-1]["original_shape"]))
        return value / 2

    for patcher in (fast, model):
        patcher.add_wrapper_with_key("diffusion_model", "halve", wrapper)
    agree(nodes, fast, model)
    assert seen == [(1, [2, 6, 8])] * 2 * STEPS


class Counter:
    steps = 0


def test_a_wrappers_state_among_the_options_costs_nothing_until_a_patch_reads_it(nodes, model, fast):
    def wrapper(executor, *args):
        args[-1]["counter"].steps += 1
        return executor(*args)

    members = dict(vars(Counter))
    fast, plain = (item.with_options(counter=Counter()) for item in (fast, model))
    for patcher in (fast, plain):
        patcher.add_wrapper_with_key("diffusion_model", "count", wrapper)
    agree(nodes, fast, plain, 12, steps=12)
    assert rows(nodes, model=fast)["diffusion_model"]["dry_calls"] <= 2

    def patch(h, options):
        return h * (options["counter"].steps > 20)

    agree(nodes, patched(fast, patch), patched(plain, patch), 12, steps=12)
    assert vars(Counter) == members


def test_an_object_patch_is_told_apart_by_its_settings(nodes, model, fast):
    layer = model.model.diffusion_model.query
    for factor in (2.0, 2.0001):
        scale = scaling(factor)
        layer.forward = fast.object_patches["diffusion_model.query.forward"] = lambda x, f=scale: f(x, None)
        agree(nodes, fast, model)
    assert rows(nodes, model=fast)["diffusion_model"]["checks"] >= 2


def test_anima(nodes):
    model = comfy.ModelPatcher(comfy.BaseModel(anima=True))
    fast = nodes.AccelerateModel().run(model, **SETTINGS)[0]
    for seed in range(2):
        agree(nodes, fast, model, seed=seed)
    assert calls(nodes, fast, "text_adapter") == (2, 0) and "extra_conds" not in vars(model.model)


def test_unloading_through_any_clone_frees_the_engines(nodes, model, fast):
    with_lora = fast.with_lora("query", torch.randn(8, 8))
    request(with_lora)
    merged = weakref.ref(model.model.diffusion_model.query.weight)
    assert rows(nodes, model=fast)["diffusion_model"]["extra_bytes"] > 0
    model.unload()
    assert merged() is None and rows(nodes, model=fast)["diffusion_model"]["extra_bytes"] == 0
    agree(nodes, fast, model)
    model.partially_unload()
    assert rows(nodes, model=fast)["diffusion_model"]["extra_bytes"] == 0
    agree(nodes, fast, model)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_unloading_gives_the_gpus_memory_back(nodes, model):
    model.load_device = torch.device("cuda")
    fast = nodes.AccelerateModel().run(model, **SETTINGS)[0].with_lora("query", torch.zeros(8, 8))
    reserved = []
    for _ in range(3):
        agree(nodes, fast, model.with_lora("query", torch.zeros(8, 8)), rows=4096)
        request(fast, rows=4096)
        loaded = torch.cuda.memory_reserved()
        model.unload()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
        assert loaded - reserved[-1] > 2**29  # The wide layer's result alone takes that.
    assert reserved[-1] - reserved[0] < 2**28, reserved


def test_the_engines_go_with_the_nodes_output(nodes, model):
    fast = nodes.AccelerateModel().run(model, **SETTINGS)[0]
    request(fast)
    accelerator = weakref.ref(fast.get_attachment("stepfold"))
    del fast
    gc.collect()
    assert accelerator() is None


def test_vae(nodes):
    vae, pixels = comfy.VAE(), torch.randn(1, 3, 8, 8)
    fast = nodes.AccelerateVAE().run(vae, **SETTINGS)[0]
    assert (
        isinstance(fast, comfy.VAE) and error(fast.decode(fast.encode(pixels)), vae.decode(vae.encode(pixels))) < 1e-5
    )
    assert calls(nodes, fast, "vae_encode") == calls(nodes, fast, "vae_decode") == (1, 0)


def test_a_file_answers_only_what_it_was_exported_for(nodes, model, tmp_path):
    latent = {"samples": torch.zeros(2, 6, 8)}
    (tmp_path / "output/stepfold/狐_00001").mkdir(parents=True)
    nodes.ExportModel().run(model, torch.randn(2, 5, 8), latent, "onnx", "狐")
    (name,) = nodes.LoadModel.INPUT_TYPES()["required"]["file"][0]
    assert name == "狐_00002/diffusion_model.onnx"
    loaded = nodes.LoadModel().run(model, name)[0]
    agree(nodes, loaded, model, name="diffusion_model file", rows=9)

    faint, control = ("query", torch.full((8, 8), 1e-6)), {"control_net": comfy.ControlNet()}
    for change, settings, reason in [
        (lambda patcher: patcher.with_lora(*faint), {}, "other weights"),
        (lambda patcher: patched(patcher, scaling(1.00001)), {}, "other model patches"),
        (lambda patcher: patcher, control, "control.middle.0"),
    ]:
        agree(nodes, change(loaded), change(model), 0, "diffusion_model file", **settings)
        assert reason in rows(nodes, model=loaded)["diffusion_model file"]["reason"]
    assert calls(nodes, loaded) == (3 * STEPS, 0)

    # Without its manifest it is any other tool's file.
    (tmp_path / "output/stepfold" / name).rename(tmp_path / "output/stepfold/other.onnx")
    agree(nodes, nodes.LoadModel().run(model, "other.onnx")[0], model, name="diffusion_model file")
    with pytest.raises(StepfoldError, match="export it, or choose another"):
        nodes.LoadModel().run(model, name)
    (tmp_path / "output/stepfold/cut.onnx").write_bytes(b"\x08")
    with pytest.raises(StepfoldError, match="truncated"):
        request(nodes.LoadModel().run(model, "cut.onnx")[0])


def seasoned(model):
    """The patch of the export in exports/comfyui-1, where its code is known by a digest."""
    layer, shift, table = model.model.diffusion_model.key, torch.arange(8.0), {("middle", 0): [0.5]}
    return patched(model, lambda h, options: layer(h) * table["middle", 0][0] + shift)


def small_model():
    model = comfy.BaseModel()
    model.diffusion_model.wide = torch.nn.Linear(8, 8)
    for i, weight in enumerate(model.parameters()):
        weight.data = ((torch.arange(weight.numel()) * 5 + i) % 17 - 8).view_as(weight).div(32).clone()
    return comfy.ModelPatcher(model)


@pytest.mark.parametrize("name", ["plain", "patched"])
def test_an_export_from_the_first_release_opens(nodes, tmp_path, name):
    if name == "patched" and sys.version_info[:2] != (3, 11):
        pytest.skip("a patch's digest covers its bytecode, and this one is Python 3.11's")
    shutil.copytree(ROOT / "tests/exports/comfyui-1", tmp_path / "models/stepfold")
    model, dress = small_model(), seasoned if name == "patched" else lambda patcher: patcher
    loaded = nodes.LoadModel().run(model, f"{name}/diffusion_model.onnx")[0]
    agree(nodes, dress(loaded), dress(model), name="diffusion_model file", rows=9)
    for change, reason in [
        (lambda patcher: dress(patcher).with_lora("query", torch.full((8, 8), 1e-6)), "other weights"),
        (lambda patcher: patched(patcher, scaling(1.00001)), "other model patches"),
    ]:
        agree(nodes, change(loaded), change(model), 0, "diffusion_model file")
        assert reason in rows(nodes, model=loaded)["diffusion_model file"]["reason"]


def test_a_file_holds_a_patch_and_notices_a_change_to_its_tensors(nodes):
    model = seasoned(small_model())
    nodes.ExportModel().run(model, torch.randn(2, 5, 8), {"samples": torch.zeros(2, 6, 8)}, "onnx", "model")
    loaded = nodes.LoadModel().run(model, "model_00001/diffusion_model.onnx")[0]
    agree(nodes, loaded, model, name="diffusion_model file", rows=9)
    (patch,) = model.options["patches"]["middle"]
    inspect.getclosurevars(patch).nonlocals["shift"][0] += 1e-6
    agree(nodes, loaded, model, 0, "diffusion_model file")


def guessing(h, options):
    try:
        return h * float(options["sigmas"][0])
    except Exception:
        return h


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (counting, "keeps state"),
        (iterating, "cannot cover"),
        (lambda: lambda h, options: h * len(options.get("sample_sigmas", "1")), "sample_sigmas"),
        (lambda: guessing, "sigmas"),
    ],
)
def test_a_patch_that_a_file_cannot_hold_is_not_exported(nodes, tmp_path, make, reason):
    arguments = torch.randn(2, 5, 8), {"samples": torch.zeros(2, 6, 8)}, "onnx", "model"
    with pytest.raises(StepfoldError, match=reason):
        nodes.ExportModel().run(patched(small_model(), make()), *arguments)
    assert not list(tmp_path.glob("output/*/*"))


def test_an_exported_vae(nodes):
    vae, latent = comfy.VAE(), torch.randn(2, 4, 6, 10)
    nodes.ExportVAE().run(vae, {"samples": torch.zeros(1, 4, 8, 8)}, "onnx", "vae")
    assert nodes.LoadModel.INPUT_TYPES()["required"]["file"] == ([],)
    loaded = nodes.LoadVAE().run(vae, *nodes.LoadVAE.INPUT_TYPES()["required"]["file"][0])[0]
    assert error(loaded.decode(latent), vae.decode(latent)) < 1e-5
    assert calls(nodes, loaded, "vae_decode file") == (1, 0)


def test_a_failed_export_says_why_and_leaves_nothing(nodes, model, tmp_path):
    arguments = torch.randn(2, 5, 8), {"samples": torch.zeros(2, 6, 8)}, "onnx"
    with pytest.raises(StepfoldError, match="cannot name a folder"):
        nodes.ExportModel().run(model, *arguments, "../up")
    model.hook_patches["hook"] = {}
    with pytest.raises(StepfoldError, match="hook LoRAs"):
        nodes.ExportModel().run(model, *arguments, "model")
    assert not list(tmp_path.glob("output/*/*"))


def test_the_repository_is_a_custom_node(nodes, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    spec = importlib.util.spec_from_file_location("custom_nodes/stepfold", ROOT / "__init__.py")
    spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
    assert package.NODE_CLASS_MAPPINGS.keys() == package.NODE_DISPLAY_NAME_MAPPINGS.keys()

    example = json.loads((ROOT / "example_workflows/stepfold.json").read_bytes())
    used = [node for node in example["nodes"] if node["type"].startswith("Stepfold")]
    assert len(used) == 3
    for node in used:
        required = package.NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()["required"]
        assert len(required) == len(node["widgets_values"]) + sum(item["name"] in required for item in node["inputs"])
    manual = (ROOT / "docs/comfyui.md").read_text("utf-8")
    assert all(title.removesuffix(" (stepfold)") in manual for title in package.NODE_DISPLAY_NAME_MAPPINGS.values())


def test_python_started_beside_a_clone_finds_the_package(tmp_path):
    (tmp_path / "stepfold").symlink_to(ROOT)
    assert python("import stepfold; print(stepfold.Report([]))", PYTHONPATH=str(tmp_path)).startswith("No accelerated")
