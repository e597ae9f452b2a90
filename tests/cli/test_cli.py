import json
import os
import re
import shutil
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from commands import model, on_engines, original, same, stage_rows, stepfold
from helpers import python
from PIL import Image
from pipelines import PIPELINES
from safetensors.torch import save_file

from stepfold import api
from stepfold.base.store import Store
from stepfold.cli import main
from stepfold.cli.model import Model
from stepfold.reports import LossyReport, Report

DDPM = "google/ddpm-cifar10-32"
CAT = {"prompt": "cat", "num_inference_steps": 2}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a tiny model, and one of each thing that a request can name."""
    root = tmp_path_factory.mktemp("files")
    PIPELINES["sd15"]()[0].save_pretrained(root / "tiny modèl")
    PIPELINES["sd15_controlnet"]()[0].controlnet.save_pretrained(root / "control")
    for name, seed in (("photo.png", 0), ("edges.png", 1)):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 48, 3), np.uint8)).save(root / name)
    layer = "unet.mid_block.attentions.0.proj_in"
    for name, key, width in (("a", layer, 16), ("b", layer, 16), ("wide", layer, 24), ("other", "transformer.x", 16)):
        low_rank = {"A": torch.randn(2, width, 1, 1), "B": torch.randn(width, 2, 1, 1)}
        save_file(
            {f"{key}.lora_{side}.weight": value for side, value in low_rank.items()}, root / f"{name}.safetensors"
        )
    save_file({"weight": torch.ones(1)}, root / "plain.safetensors")
    for name in ("cut.safetensors", "page.ckpt", "notes.txt"):
        (root / name).write_text("<html>")
    return root


@pytest.fixture(scope="module")
def folder(files):
    return files / "tiny modèl"


@pytest.fixture
def pipe(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder)


@pytest.fixture(autouse=True)
def workplace(store, tmp_path, files, monkeypatch):
    """Tests share a store, which saves captures, and each works in an empty folder."""
    monkeypatch.setenv("STEPFOLD_CACHE", str(files / "store"))
    monkeypatch.chdir(tmp_path)


def plain(words, *more):
    """Return the picture that the command's settings give before any acceleration."""
    return model(words, *more).make("cat", 0).pictures[0]


def test_the_trained_ddpm_gives_the_original_pictures(capsys):
    stepfold(f"generate {DDPM} --steps 5 --seed 4 --count 2 --out out --backend auto")
    printed = capsys.readouterr()
    assert stage_rows(printed.out) == {"unet": ("torch", 10, 0, 0)}
    assert same("out/seed-5.png", original(diffusers.DiffusionPipeline.from_pretrained(DDPM), 5, num_inference_steps=5))


def test_settings_reach_the_model_and_nothing_is_overwritten(folder, pipe, capsys):
    for name in ("seed-0.png", "both.png"):
        Path(name).write_text("mine")
    words = "generate --prompt cat --negative-prompt snow --guidance 3 --steps 2 --width 48 --height 32"
    stepfold(words, folder, "--compare", "both.png")
    printed = capsys.readouterr().out
    assert on_engines(printed) and re.search(r"Seed 0 against the original: (identical|[5-9]\d\.\d dB)", printed)
    expected = original(pipe, 0, **CAT, negative_prompt="snow", guidance_scale=3, width=48, height=32)
    assert same("seed-0-2.png", expected) and Image.open("seed-0-2.png").info["prompt"] == "cat"
    assert Image.open("both-2.png").width > 2 * 256

    stepfold(words, folder)
    assert sorted(os.listdir()) == ["both-2.png", "both.png", "seed-0-2.png", "seed-0-3.png", "seed-0.png"]
    assert Path("seed-0.png").read_text() == Path("both.png").read_text() == "mine"


def test_a_broken_batch_of_prompts_resumes(folder, pipe, capsys, monkeypatch):
    Path("prompts.txt").write_bytes("\ufeffred fox\r\n\r\n月の狐\r\n".encode())
    words = "generate --prompts prompts.txt --steps 2 --count 2 --seed 7 --out out"
    break_off(monkeypatch, words, folder, at_seed=10)
    Path("out/seed-8.png").write_bytes(Path("out/seed-8.png").read_bytes()[:-100])
    capsys.readouterr()

    stepfold(words, folder)
    printed = capsys.readouterr()
    assert "2 of 4 pictures" in printed.err and on_engines(printed.out)
    assert printed.out.split()[:3] == ["out/seed-8-2.png", "out/seed-10.png", "stage"]
    for name, seed, prompt in (("7", 7, "red fox"), ("8-2", 8, "red fox"), ("10", 10, "月の狐")):
        assert same(f"out/seed-{name}.png", original(pipe, seed, prompt=prompt, num_inference_steps=2))
    assert Image.open("out/seed-9.png").info["prompt"] == "月の狐"

    with monkeypatch.context() as patch:
        patch.delattr(Model, "__init__")  # With nothing left to make, nothing is loaded.
        stepfold(words, folder)
    assert len(os.listdir("out")) == 5


def test_only_the_same_request_on_the_same_weights_resumes(folder, capsys, monkeypatch):
    shutil.copytree(folder, "model")
    words = "generate model --prompt cat --steps 2 --count 2"
    break_off(monkeypatch, words, at_seed=1)
    break_off(monkeypatch, words, at_seed=1)
    assert sorted(Path().glob("*.png")) == [Path("seed-0.png")]
    break_off(monkeypatch, f"{words} --guidance 2", at_seed=1)
    os.utime("model/unet/diffusion_pytorch_model.safetensors")
    break_off(monkeypatch, words, at_seed=1)
    assert len(list(Path().glob("seed-0*.png"))) == 3


def break_off(monkeypatch, words, *more, at_seed):
    """Run a command, without the cost of accelerating, until Ctrl-C."""
    request = Model.request

    def interrupted(self, prompt, seed):
        if seed == at_seed:
            raise KeyboardInterrupt
        return request(self, prompt, seed)

    with monkeypatch.context() as patch:
        patch.setattr(Model, "request", interrupted)
        patch.setattr(api, "accelerate", lambda *_, **__: None)
        assert main([*words.split(), *map(str, more)]) == 130


def test_loras_a_controlnet_and_a_photo_together(files, folder, pipe, capsys):
    words = f"generate --prompt cat --steps 4 --lora {files}/a.safetensors:0.5 --lora {files}/b.safetensors"
    words += f" --image {files}/photo.png --strength 0.5"
    stepfold(f"{words} --controlnet {files}/control --control-image {files}/edges.png --control-scale 0.7", folder)
    assert on_engines(capsys.readouterr().out)
    controlnet = diffusers.ControlNetModel.from_pretrained(files / "control")
    pipe = diffusers.StableDiffusionControlNetImg2ImgPipeline.from_pipe(pipe, controlnet=controlnet)
    photos = {"image": Image.open(files / "photo.png"), "control_image": Image.open(files / "edges.png")}
    settings = {"prompt": "cat", "num_inference_steps": 4, "strength": 0.5, "controlnet_conditioning_scale": 0.7}
    assert not same("seed-0.png", original(pipe, 0, **photos, **settings))
    for name in "ab":
        pipe.load_lora_weights(files, weight_name=f"{name}.safetensors", adapter_name=name)
    pipe.set_adapters(["a", "b"], [0.5, 1])
    assert same("seed-0.png", original(pipe, 0, **photos, **settings))


def test_each_kind_of_picture_finds_its_pipeline(files, folder, pipe):
    photo, edges = Image.open(files / "photo.png"), Image.open(files / "edges.png")
    redraw = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    assert same(plain(f"--image {files}/photo.png", folder), original(redraw, 0, **CAT, image=photo))
    assert plain(f"--image {files}/photo.png --width 24", folder).size == (24, 16)

    inpaint = diffusers.AutoPipelineForInpainting.from_pipe(pipe)
    expected = original(inpaint, 0, **CAT, image=photo, mask_image=edges, width=48, height=32)
    assert same(plain(f"--image {files}/photo.png --mask {files}/edges.png", folder), expected)

    controlnet = diffusers.ControlNetModel.from_pretrained(files / "control")
    expected = original(
        diffusers.AutoPipelineForText2Image.from_pipe(pipe, controlnet=controlnet), 0, **CAT, image=edges
    )
    assert same(plain(f"--controlnet {files}/control --control-image {files}/edges.png", folder), expected)


def test_a_modular_pipeline(capsys, monkeypatch):
    pipe, _ = PIPELINES["anima"]()
    pipe.save_pretrained("saved")
    os.rename("saved", "anima")
    stepfold("generate anima --prompt cat --negative-prompt snow --steps 2 --width 32 --height 32 --guidance 2")
    assert stage_rows(capsys.readouterr().out)["transformer"][:3] == ("torch", 4, 0)
    pipe.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=2))
    assert same("seed-0.png", original(pipe, 0, **CAT, negative_prompt="snow", width=32, height=32))

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torchvision", None)
        pipe.transformer.register_to_config(concat_padding_mask=True)
        patch.setattr("stepfold.cli.loading._from_pretrained", lambda *_: pipe)
        assert main(["generate", "anima", "--prompt", "cat"]) == 1
    assert "pip install torchvision" in capsys.readouterr().err

    Path("anima/vae/diffusion_pytorch_model.safetensors").write_text("cut")
    assert main(["generate", "anima", "--prompt", "cat"]) == 2
    assert "cannot load the model anima" in capsys.readouterr().err


def test_a_quality_floor_is_searched_for_with_the_users_requests(folder, pipe, monkeypatch, capsys):
    seen = {}

    def warmup(target, run, **options):
        seen.update(options, pictures=[run(seed)[0] for seed in (2, 3)], before=os.listdir())
        return Report([], lossy=LossyReport(options["min_psnr"], reason="nothing was tried"))

    monkeypatch.setattr(api, "warmup", warmup)
    Path("prompts.txt").write_text("cat\nfox")
    stepfold("generate --prompts prompts.txt --steps 2 --min-psnr 31.5 --search-seconds 9", folder)
    assert (seen["min_psnr"], seen["search_seconds"], seen["before"]) == (31.5, 9, ["prompts.txt"])
    for picture, seed, prompt in zip(seen["pictures"], (2, 3), ("cat", "fox"), strict=True):
        assert same(picture, original(pipe, seed, prompt=prompt, num_inference_steps=2))
    assert on_engines(capsys.readouterr().out)


EARLY = [
    ("./no/such/folder", "cannot load the model ./no/such/folder"),
    ("model.safetensors", "no such file"),
    ("{folder}/unet", "model_index.json"),
    ("{files}/cut.safetensors", "download it again"),
    ("{files}/page.ckpt", "download it again"),
    ("{files}/photo.png", "not a checkpoint"),
    ("{files}/a.safetensors", "give it with --lora"),
    ("{folder} --base {folder}", "is for a checkpoint file"),
    ("{folder} --lora style.safetensors:0.8", "the LoRA style.safetensors: there is no such file"),
    ("{folder} --lora {files}/a.safetensors:0,8", "is not a number"),
    ("{folder} --lora {files}/plain.safetensors", "holds no LoRA weights"),
    ("{folder} --prompts missing.txt", "No such file"),
    ("{folder} --prompts {files}/photo.png", "plain UTF-8 text"),
    ("{folder} --prompts {files}/notes.txt --prompt a", "not allowed with"),
    ("{folder} --image missing.jpg", "No such file"),
    ("{folder} --image {files}/notes.txt", "not a picture"),
    ("{folder} --strength 0.5", "--strength needs --image"),
    ("{folder} --controlnet {files}/control", "--controlnet needs --control-image"),
    ("{folder} --search-seconds 5", "needs --min-psnr"),
    ("{folder} --workers 2", "need --ray"),
    ("{folder} --compare both.txt", "end it in .png"),
    ("{folder} --backend onnx", "choose from auto"),
    ("{folder} --steps 0", "whole number from 1"),
    ("{folder} --guidance 7,5", "written like"),
    ("{folder} --device gpu", "try --device cpu"),
    ("{folder} --out {folder}/model_index.json", "choose another with --out"),
]
LATE = [
    ("{folder}", "needs a prompt"),
    ("{folder} --prompt a --width 33 --height 33", "divisible by 8"),
    ("{folder} --prompt a --control-image {files}/edges.png", "give one with --controlnet"),
    ("{folder} --prompt a --lora {files}/wide.safetensors", "trained for this kind of model"),
    ("{folder} --prompt a --lora {files}/other.safetensors", "trained for this kind of model"),
    (f"{DDPM} --prompt a", "leave out --prompt"),
    (f"{DDPM} --guidance 2", "leave out --guidance"),
    (f"{DDPM} --tile-vae", "leave out --tile-vae"),
]


@pytest.mark.parametrize(("words", "message"), EARLY + LATE)
def test_a_mistake_gets_one_clear_line(files, folder, words, message, capsys, monkeypatch):
    if (words, message) in EARLY:
        monkeypatch.delattr("stepfold.cli.model.load_pipeline")
    assert main(["generate", *(word.format(files=files, folder=folder) for word in words.split())]) != 0
    *loading, line = capsys.readouterr().err.strip().splitlines()
    assert all(not text or "%|" in text for text in loading)  # progress bars
    assert line.startswith("stepfold: ") and message in line
    assert not os.listdir()


def test_bench_times_each_backend_that_runs(folder, capsys, monkeypatch):
    monkeypatch.setattr("stepfold.backends.NAMES", ("torch", "tensorrt"))
    monkeypatch.setattr("stepfold.runtime.trials.worthwhile", lambda *_: iter(()))
    Path("bench.json").write_text("mine")
    stepfold("bench --prompt cat --steps 2 --runs 2", folder)
    printed = capsys.readouterr().out
    assert re.search(r"torch +[\d.]+ +[\d.]+ +[\d.]+x", printed) and re.search("tensorrt.*did not run", printed)
    first, missing, auto = json.loads(Path("bench-2.json").read_text())["backends"]
    assert not missing["ran"] and missing["note"] in printed
    for row in (first, auto):
        assert len(row["seconds"]) == len(row["original_seconds"]) == 2 and row["psnr"] > 50
    assert first["stages"] and all(stage["engine_calls"] and not stage["eager_calls"] for stage in first["stages"])
    assert Image.open("bench.png").format == "PNG"


def test_doctor_runs_each_backend_and_names_each_remedy(capsys, monkeypatch):
    def broken(*_):
        raise OSError("libopenvino.so: cannot open shared object file")

    monkeypatch.setattr("stepfold.backends.openvino.load", broken)
    monkeypatch.setattr("stepfold.backends.NAMES", ("torch", "openvino", "tensorrt"))
    stepfold("doctor")
    printed = capsys.readouterr().out
    for line in ("torch +works", "openvino +no: .*libopenvino", "tensorrt +no: .*(GPU|CUDA|pip install)"):
        assert re.search(line, printed), printed
    stepfold("doctor --quick")
    assert re.search("openvino +found", capsys.readouterr().out)


def test_cache_lists_and_prunes_only_its_own_files(capsys):
    store = Store("here")
    for days, key in ((40, "old"), (10, "stale"), (2, "recent"), (1, "latest"), (0, "damaged")):
        store.put(key, bytes(1000), "graphs")
        os.utime(f"here/{key}.stepfold", (store.entries()[0].used - days * 86400,) * 2)
    for name in ("damaged.stepfold", "notes.txt"):
        Path("here", name).write_text("mine")
    before = store.entries()
    stepfold("cache --cache-dir here")
    printed = capsys.readouterr().out
    assert re.search(r"latest +graphs +1.02kB", printed) and "5 entries" in printed and store.entries() == before
    for words, left in (("", 3), ("--older-than 5", 2), ("--max-gb 0.0000015", 1), ("--all", 0)):
        stepfold(f"cache prune {words} --cache-dir here")
        assert [entry.key for entry in store.entries()] == ["latest", "recent", "stale"][:left]
    assert os.listdir("here") == ["notes.txt"]
    assert main(["cache", "--all"]) == 2


def test_the_base_install_works_and_names_each_missing_extra():
    printed = python("""
import contextlib, io, sys
sys.stderr = sys.stdout
import stepfold, stepfold.cli
for words in ("--help", "generate --help", "cache", "generate any/model --image missing.png"):
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        stepfold.cli.main(words.split())
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys(["diffusers", "transformers", "openvino", "PIL", "ray"]))
stepfold.cli.main(["generate", "any/model"])
stepfold.cli.main(["generate", "any/model", "--ray"])
import torch
model = stepfold.accelerate(torch.nn.Linear(2, 2).requires_grad_(False), progress=False)
model(torch.ones(2))
print(stepfold.report(model).stages[0].engine_calls)
try:
    stepfold.accelerate(model, backend="openvino")
except stepfold.StepfoldError as error:
    print(error)
""")
    missing, extra, ray, calls, backend = printed.splitlines()
    assert "missing.png" in missing and "[diffusers]" in extra and "[ray]" in ray
    assert calls == "1" and "pip install openvino" in backend
