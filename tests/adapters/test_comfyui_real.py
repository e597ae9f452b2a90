"""Workflows on a real ComfyUI. Set COMFYUI to a checkout, and COMFYUI_PYTHON to its interpreter if that differs."""

import itertools
import json
import os
import time

import numpy as np
import pytest
import torch
from helpers import ROOT, error
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.comfyui import checkpoints
from benchmarks.comfyui.server import Workflow, serve

pytestmark = pytest.mark.skipif("COMFYUI" not in os.environ, reason="COMFYUI does not name a checkout of ComfyUI")

STEPS = 4
LORAS = {
    "a": ("input_blocks.1.1.transformer_blocks.0.attn1.to_v", 64, 64),
    "b": ("middle_block.1.transformer_blocks.0.attn2.to_v", 128, 768),
    "anima": ("blocks.0.self_attn.v_proj", 256, 256),
}
BLANK = {"width": 128, "height": 128, "batch_size": 1}
seeds = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    (folder / "models/loras").mkdir(parents=True)
    for name, (layer, rows, columns) in LORAS.items():
        factors = {"up": torch.randn(rows, 4) / 2, "down": torch.randn(4, columns) / 2}
        weights = {f"diffusion_model.{layer}.lora_{key}.weight": value for key, value in factors.items()}
        save_file(weights, folder / f"models/loras/{name}.safetensors")
    checkpoints.write(folder / "models", checkpoints.FILES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPFOLD_CACHE", str(folder / "store"))
        with serve(folder, "--supports-fp8-compute") as running:
            yield running


class Scene:
    """A workflow with a plain and an accelerated branch."""

    def __init__(self, server, family="sd15", seed=None, size=(128, 128), weights="float32", tokens=20):
        if family == "anima" and not os.path.isdir(f"{os.environ['COMFYUI']}/comfy/ldm/anima"):
            pytest.skip("this ComfyUI is older than Anima")
        if weights.startswith("gguf") and "COMFYUI_GGUF" not in os.environ:
            pytest.skip("COMFYUI_GGUF does not name a checkout of ComfyUI-GGUF")
        self.server, self.flow, self.seed = server, Workflow(), next(seeds) if seed is None else seed
        self.add = self.flow.add
        self.model, self.vae = self.flow.models(family, weights=weights)
        self.prompts, self.latent = self.flow.prompts(family, self.seed, tokens), self.flow.latent(*size)

    def fast(self, model=None, kind="Model"):
        return self.flow.accelerated(kind, model or self.model, "torch")

    def lora(self, model, name, strength=1.0):
        return self.add("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=strength)

    def picture(self, model, vae=None, prompts=None, steps=STEPS):
        samples = self.flow.sample(model, prompts or self.prompts, self.latent, self.seed, steps)
        image = self.add("VAEDecode", samples=samples, vae=vae or self.vae)
        self.saved = [
            self.add("SaveLatent", samples=samples, filename_prefix="latent")[0],
            self.add("SaveImage", images=image, filename_prefix="picture")[0],
        ]
        return image

    def run(self, after, **branches):
        """Return the latest picture's latent and pixels, and the report's rows with the calls of this run alone."""
        idle = Workflow({name: node for name, node in self.flow.items() if not node["class_type"].startswith("Save")})
        idle["start"] = {"class_type": "EmptyImage", "inputs": dict(BLANK, color=next(seeds))}
        before = self.report(idle, ["start", 0], branches)[1]
        outputs, rows = self.report(Workflow(self.flow), after, branches)
        for name, count in itertools.product(before.keys() & rows.keys(), ("engine_calls", "eager_calls")):
            rows[name][count] -= before[name][count]
        latent, image = (next(iter(outputs[name].values()))[0]["filename"] for name in self.saved)
        folder = self.server.folder / "output"
        return load_file(folder / latent)["latent_tensor"], np.asarray(Image.open(folder / image), int), rows

    def report(self, flow, after, branches):
        flow["report"] = {"class_type": "StepfoldReport", "inputs": {"after": after, **branches}}
        outputs = self.server.run(flow)
        return outputs, {row["name"]: row for row in outputs["report"]["stepfold"]}


def compare(server, build, limit=1e-4, **settings):
    """Run `build(scene, fast)` without and with stepfold. Return the latent, and the report's rows."""
    seed = settings.pop("seed", next(seeds))
    results = []
    for accelerated in (False, True):
        scene = Scene(server, seed=seed, **settings)
        branches = build(scene, scene.fast if accelerated else lambda link=None, kind=None, s=scene: link or s.model)
        prompts = branches.pop("prompts", None)
        after = scene.picture(branches["model"], branches.get("vae"), prompts)
        results.append(scene.run(after, **branches))
    (latent, pixels, _), (fast_latent, fast_pixels, rows) = results
    assert error(fast_latent, latent) < limit
    assert pixels.std() > 5 and (abs(fast_pixels - pixels).max() <= 1 or limit > 1e-4)
    return latent, rows


def on_engines(row):
    return row["engine_calls"] >= STEPS - 1 and row["backend"] != "eager" and not row["reason"]


def plain(scene, fast):
    return {"model": fast(), "vae": fast(scene.vae, "VAE")}


def test_model_and_vae(server):
    for size in [(128, 128), (128, 128), (136, 104)]:
        _, rows = compare(server, plain, size=size)
        assert on_engines(rows["diffusion_model"]) and rows["diffusion_model"]["eager_calls"] == 0
        assert rows["diffusion_model"]["work_saved"] > 0 and rows["diffusion_model"]["passes"]["attention"]
        assert rows["vae_decode"]["engine_calls"] and not rows["vae_decode"]["eager_calls"]


@pytest.mark.parametrize("family", ["sd15", "anima"])
def test_a_new_request_costs_one_dry_run_and_no_check(server, family):
    rows = []
    for steps in (12, 12, 5, 7):
        scene = Scene(server, family)
        fast = scene.fast()
        rows.append(scene.run(scene.picture(fast, steps=steps), model=fast)[2]["diffusion_model"])
        assert rows[-1]["engine_calls"] == steps and rows[-1]["passes"]["attention"] and not rows[-1]["retreats"]
    for before, row in itertools.pairwise(rows[1:]):
        assert (row["dry_calls"], row["checks"], row["dry_reason"]) == (before["dry_calls"] + 1, before["checks"], None)


@pytest.mark.parametrize("before", [True, False])
def test_loras(server, before):
    latents, seed = [], next(seeds)
    for name in "aba":

        def build(scene, fast, name=name):
            return {"model": fast(scene.lora(scene.model, name)) if before else scene.lora(fast(), name)}

        latent, rows = compare(server, build, seed=seed)
        assert on_engines(rows["diffusion_model"])
        latents.append(latent)
    assert error(latents[1], latents[0]) > 1e-3 and error(latents[2], latents[0]) < 1e-5


@pytest.mark.parametrize("streamed", [False, True])
def test_controlnets(server, streamed):
    def build(scene, fast):
        network, prompts = scene.add("RandomControlNet"), scene.prompts
        network = scene.add("StreamedControlNet", control_net=network) if streamed else network
        accelerated = fast(network, "ControlNet")
        for link, colour, end in [(network, 0xFF8000, 0.75), (accelerated, 0x0080FF, 1.0)]:
            hint = scene.add("EmptyImage", **BLANK, color=colour)
            settings = {"strength": 0.8, "start_percent": 0.0, "end_percent": end, "control_net": link, "image": hint}
            name, _ = scene.add("ControlNetApplyAdvanced", positive=prompts[0], negative=prompts[1], **settings)
            prompts = [[name, 0], [name, 1]]
        return {"model": fast(), "control_net": accelerated, "prompts": prompts}

    latent, rows = compare(server, build, seed=(seed := next(seeds)))
    assert error(latent, compare(server, plain, seed=seed)[0]) > 1e-3
    assert on_engines(rows["diffusion_model"]) and on_engines(rows["controlnet"])
    assert rows["controlnet"]["engine_calls"] == STEPS and rows["controlnet"]["work_saved"] > 0


EASY_CACHE = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
DEEP_SHRINK = {"block_number": 1, "downscale_factor": 2.0, "start_percent": 0.0, "end_percent": 0.75}
DEEP_SHRINK |= {"downscale_after_skip": True, "downscale_method": "bicubic", "upscale_method": "bicubic"}


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("FreeU_V2", {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2}),
        ("FreeU_V2", {"b1": 1.3, "b2": 1.5, "s1": 0.9, "s2": 0.2}),
        ("PerturbedAttentionGuidance", {"scale": 3.0}),
        ("UNetSelfAttentionMultiply", {"q": 1.0, "k": 1.0, "v": 2.0, "out": 2.0}),
        ("RescaleCFG", {"multiplier": 0.7}),
        ("EasyCache", EASY_CACHE),
        ("SelfAttentionGuidance", {"scale": 2.0, "blur_sigma": 2.0}),
        ("PatchModelAddDownscale", DEEP_SHRINK),
    ],
)
def test_patches(server, node, inputs):
    seed = next(seeds)
    scene = Scene(server, seed=seed)
    bare = scene.run(scene.picture(scene.model))[0]
    latent, rows = compare(server, lambda scene, fast: {"model": scene.add(node, model=fast(), **inputs)}, seed=seed)
    assert error(latent, bare) > 1e-3
    row = rows["diffusion_model"]
    assert row["engine_calls"] > 0 and not row["eager_calls"] and not row["reason"], row


def test_the_other_branch_stays_plain(server):
    scene = Scene(server)
    fast, vae = scene.fast(), scene.fast(scene.vae, "VAE")
    assert on_engines(scene.run(scene.picture(fast, vae), model=fast, vae=vae)[2]["diffusion_model"])
    scene.seed += 1000
    rows = scene.run(scene.picture(scene.model), model=fast, vae=vae)[2]
    assert {(row["engine_calls"], row["eager_calls"]) for row in rows.values()} == {(0, 0)}


def test_tiles_and_encoding(server):
    def build(scene, fast):
        vae = fast(scene.vae, "VAE")
        tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
        samples = scene.flow.sample(scene.model, scene.prompts, scene.latent, scene.seed, 1)
        image = scene.add("VAEDecodeTiled", samples=samples, vae=vae, **tiles)
        scene.latent = scene.add("VAEEncode", pixels=image, vae=vae)
        return {"model": scene.model, "vae": vae}

    _, rows = compare(server, build)
    assert rows["vae_decode"]["engine_calls"] > 4 and rows["vae_encode"]["engine_calls"] == 1


@pytest.mark.parametrize("weights", ["float16", "float8_e4m3fn"])
def test_narrow_weights(server, weights):
    assert on_engines(compare(server, lambda scene, fast: {"model": fast()}, weights=weights)[1]["diffusion_model"])


def fetched(scene, model, evict=False, steps=STEPS):
    """Make a picture. Return how many bytes of weights were fetched since the last such call."""
    name, _ = scene.add("Fetched", after=scene.picture(model, steps=steps), evict=evict)
    return scene.server.run(scene.flow)[name]["bytes"][0]


@pytest.mark.parametrize(
    "weights",
    [
        *(f"{kind}{how}" for kind in ("fp8", "scaled", "quantised", "int8") for how in ("", " partly", " streamed")),
        *("gguf", "gguf partly", "dense partly", "dense streamed", "fp8 fast"),
    ],
)
def test_quantised_and_streamed_weights(server, weights):
    # Where inputs are rounded to a byte, the least difference can become a whole step.
    rounds = weights.startswith(("quantised", "int8")) or weights.endswith("fast")
    limit = 0.1 if weights.endswith("fast") else 5e-3 if rounds else 1e-4
    settings = {"family": "flux", "weights": weights, "limit": limit, "size": (64, 64)}
    latents, seed = [], next(seeds)
    for strength in (0, 1.0, 0.9, 0):

        def build(scene, fast, strength=strength):
            if strength and "streamed" in weights:  # Its first call differs, so each branch makes it with a new patch.
                strength += 1e-9 * next(seeds)
            return {"model": scene.lora(fast(), "flux", strength) if strength else fast()}

        latent, rows = compare(server, build, seed=seed, **settings)
        row = rows["diffusion_model"]
        assert on_engines(row) and not (row["dry_reason"] or row["retreats"]), row
        assert row["eager_calls"] <= bool(strength and "streamed" in weights)
        assert row["passes"].get("unpack") or rounds or "dense" in weights or (strength and "streamed" in weights)
        latents.append(latent)
    assert min(error(latents[1], latents[0]), error(latents[2], latents[1])) > 1e-3
    assert error(latents[3], latents[0]) < limit
    assert on_engines(compare(server, build, **settings | {"size": (96, 64), "tokens": 9})[1]["diffusion_model"])


@pytest.mark.parametrize("weights", ["gguf partly", "scaled partly", "dense streamed", "quantised streamed"])
def test_a_streamed_request_costs_one_dry_run_and_no_check(server, weights):
    rows = []
    for steps in (8, 8, 5, 7):
        scene = Scene(server, "flux", weights=weights, size=(64, 64))
        fast = scene.lora(scene.fast(), "flux")
        if "dense" in weights and rows:  # Its pages go, as they do when another model needs the room.
            fetched(scene, fast, evict=True)
            scene.seed += 1000
        rows.append(scene.run(scene.picture(fast, steps=steps), model=fast)[2]["diffusion_model"])
    for before, row in itertools.pairwise(rows[1:]):
        assert (row["checks"], row["dry_reason"]) == (before["checks"], None)
        assert row["dry_calls"] - before["dry_calls"] == 1 + ("dense" in weights)


@pytest.mark.parametrize(("family", "lora"), [("sd15", "a"), ("anima", "anima")])
def test_a_model_that_is_loaded_less_and_less(server, family, lora):
    def build(scene, fast):
        return {"model": scene.lora(fast(scene.add("LoadPartly", model=scene.model, share=share)), lora)}

    for share in (0.7, 0.01):  # noqa: B007
        rows = compare(server, build, family=family, weights="float16")[1]
        assert on_engines(rows["diffusion_model"]) and not any(row["eager_calls"] for row in rows.values())


def test_engines_fetch_a_quarter_less(server):
    counts = []
    for accelerated, steps in ((True, 4), (False, 20), (True, 20)):
        scene = Scene(server, "flux", weights="dense streamed", size=(64, 64))
        fast = scene.fast()
        scene.add("StepfoldReport", after=scene.add("EmptyImage", **BLANK, color=0), model=fast)  # It keeps the node.
        counts.append(fetched(scene, fast if accelerated else scene.model, steps=steps))
    print(f"ComfyUI fetched {counts[1]:,} bytes, and the engines {counts[2]:,}")
    assert counts[2] < 0.75 * counts[1]


def test_a_streamed_vae_in_another_type_than_its_file(server):
    def build(scene, fast):
        return {"model": scene.model, "vae": fast(scene.add("StreamedVAE", vae=scene.vae), "VAE")}

    for size in [(64, 64), (64, 64), (96, 64)]:
        row = compare(server, build, size=size)[1]["vae_decode"]
        assert row["engine_calls"] == 1 and not row["reason"]
    scene = Scene(server)
    streamed = scene.add("StreamedVAE", vae=scene.vae)
    scene.add("StepfoldExportVAE", vae=streamed, latent=scene.latent, format="onnx", name="streamed")
    server.run(scene.flow)


@pytest.mark.parametrize("weights", ["fp8 streamed", "gguf partly"])
def test_unloading_a_streamed_model_frees_the_engines(server, weights):
    scene = Scene(server, "flux", weights=weights, size=(64, 64))
    fast = scene.fast()
    image = scene.picture(fast)
    assert scene.run(image, model=fast)[2]["diffusion_model"]["extra_bytes"] > 0
    server.request("/free", {"unload_models": True})
    time.sleep(1)
    assert scene.run(scene.add("ImageInvert", image=image), model=fast)[2]["diffusion_model"]["extra_bytes"] == 0
    assert "memory leak" not in (server.folder / "log.txt").read_text()


@pytest.mark.parametrize("how", ["free", "partly"])
def test_unloading_through_another_clone_frees_the_engines(server, how):
    scene = Scene(server)
    fast = scene.fast()
    assert scene.run(scene.picture(fast), model=fast)[2]["diffusion_model"]["extra_bytes"] > 0
    image = scene.picture(scene.model)
    assert scene.run(image, model=fast)[2]["diffusion_model"]["extra_bytes"] > 0
    if how == "free":
        server.request("/free", {"unload_models": True})
        time.sleep(1)
    image = scene.add("UnloadPartly", model=scene.model, after=image) if how == "partly" else image
    image = scene.add("ImageInvert", image=image)
    assert scene.run(image, model=fast)[2]["diffusion_model"]["extra_bytes"] == 0
    assert on_engines(compare(server, plain)[1]["diffusion_model"])
    assert "memory leak" not in (server.folder / "log.txt").read_text()


def test_anima(server):
    for tokens, lora in [(20, False), (33, False), (33, True)]:

        def build(scene, fast, lora=lora):
            return {"model": scene.lora(fast(), "anima") if lora else fast(), "vae": fast(scene.vae, "VAE")}

        _, rows = compare(server, build, family="anima", tokens=tokens)
        assert on_engines(rows["diffusion_model"]) and rows["diffusion_model"]["work_saved"] > 0
        assert all(row["engine_calls"] and not row["eager_calls"] for row in rows.values()) and len(rows) == 3


@pytest.mark.parametrize("family", ["sd15", "anima"])
def test_export_and_load(server, family):
    scene = Scene(server, family)
    common = {"latent": scene.latent, "format": "onnx"}
    scene.add("StepfoldExportModel", model=scene.model, positive=scene.prompts[0], name=family, **common)
    scene.add("StepfoldExportVAE", vae=scene.vae, name=f"{family} é", **common)
    server.run(scene.flow)

    def build(scene, fast, lora=None):
        model, vae = scene.model, scene.vae
        if fast == scene.fast:
            model = scene.add("StepfoldLoadModel", model=model, file=f"{family}_00001/diffusion_model.onnx")
            vae = scene.add("StepfoldLoadVAE", vae=vae, file=f"{family} é_00001/vae_decode.onnx")
        return {"model": scene.lora(model, lora) if lora else model, "vae": vae}

    for size in [(128, 128), (192, 96)]:
        _, rows = compare(server, build, family=family, size=size, tokens=size[1] // 8)
        assert len(rows) == 2 + (family == "anima"), rows
        assert all(row["backend"] == "file" and row["engine_calls"] and not row["reason"] for row in rows.values())
    _, rows = compare(server, lambda *both: build(*both, "a" if family == "sd15" else family), family=family)
    assert "other weights" in rows["diffusion_model file"]["reason"] and on_engines(rows["diffusion_model"])


def test_the_example_uses_nodes_as_they_are(server):
    known = server.request("/object_info")
    for path in (ROOT / "example_workflows").glob("*.json"):
        for node in json.loads(path.read_bytes())["nodes"]:
            inputs = known[node["type"]]["input"]
            assert {item["name"] for item in node["inputs"]} <= {*inputs["required"], *inputs.get("optional", ())}
    assert server.request("/workflow_templates")["stepfold"]
