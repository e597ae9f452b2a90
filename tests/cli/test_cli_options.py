"""Every option has an effect or is refused, and only a real picture is saved."""

import os
from pathlib import Path

import commands
import diffusers
import numpy as np
import pytest
import torch
from commands import original, same
from more_pipelines import PIPELINES
from PIL import Image

from stepfold.cli import main
from stepfold.cli.parser import make_parser
from stepfold.errors import UsageError

SMALL = "--width 32 --height 32"
CAT = {"prompt": "cat", "num_inference_steps": 2}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, unaccelerated):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("photo.png")
    Image.linear_gradient("L").save("mask.png")


def model(words):
    return commands.model(f"any/model {words}")


def count_calls(monkeypatch, module):
    calls, forward = [], module.forward
    monkeypatch.setattr(module, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    return calls


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate a/b --image photo.png --image photo.png --mask mask.png", "--mask is for one --image"),
        ("generate a/b --prompt cat --prompt fox", "--prompt is given twice"),
        ("generate a/b --seed 0 --seed 1", "--seed is given twice"),
        ("export a/b --out a --out b", "--out is given twice"),
        ("generate a/b --controlnet=", "it is empty"),
        ("generate a/b --true-cfg 3", "needs --negative-prompt"),
        ("bench a/b --redraw dark", "needs --mask"),
        ("bench a/b --control-near low", "needs --control-image"),
        ("cache prune --all --max-gb 2", "one or the other"),
    ],
)
def test_options_that_cancel_or_lack_each_other(words, message, capsys):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("sd15", "--negative-prompt cat --guidance 1", "give --guidance above 1"),
        ("anima", f"{SMALL} --negative-prompt fox --guidance 1", "give --guidance above 1"),
        ("flux", f"{SMALL} --negative-prompt fox", "give --true-cfg above 1"),
        ("flux", "--width 42 --height 32", "give --width 40 --height 32"),
        ("sd15", "--width 42 --height 32", "divisible by 8"),
        ("sd15_img2img", "--image photo.png --strength 0.3", "--strength 0.3 leaves no step .* --steps 4"),
        ("sdxl_refiner", "--image photo.png", "default --strength leaves no step"),
        ("anima", "--image photo.png --strength 0", "--strength 0 leaves no step"),
        ("sd15_inpaint", "--image photo.png", "give --mask"),
    ],
)
def test_a_refusal_comes_before_the_denoiser_runs(use, monkeypatch, family, words, message):
    pipe = use(family)
    calls = count_calls(monkeypatch, getattr(pipe, "unet", None) or pipe.transformer)
    with pytest.raises(UsageError, match=message):
        model(words)
    assert not calls


def test_a_distilled_model_takes_only_the_guidance_that_it_uses(use, monkeypatch):
    use(diffusers.StableDiffusionPipeline(**PIPELINES["lcm"]()[0].components, requires_safety_checker=False))
    model("--guidance 3")
    with pytest.raises(UsageError, match="distilled"):
        model("--negative-prompt fox")

    pipe = use("flux")
    expected = original(pipe, 0, **CAT, width=32, height=32, negative_prompt="fox", true_cfg_scale=3)
    assert same(model(f"{SMALL} --negative-prompt fox --true-cfg 3").make("cat", 0).pictures[0], expected)
    pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, guidance_embeds=False)
    calls = count_calls(monkeypatch, pipe.transformer)
    model(f"{SMALL} --guidance 0")
    with pytest.raises(UsageError, match="would ignore --guidance 3"):
        model(f"{SMALL} --guidance 3")
    assert len(calls) == 1


class Careless(diffusers.StableDiffusionPipeline):
    """It applies guidance only after the denoiser, and takes much that it does not use."""

    def __call__(
        self, prompt, num_inference_steps, generator, guidance_scale=2, image=None, mask_image=None, strength=1
    ):
        self.scheduler.set_timesteps(num_inference_steps)
        latents, text = torch.randn(1, 4, 8, 8), self.encode_prompt(prompt, "cpu", 1, False)[0]
        for time in self.scheduler.timesteps:
            latents = self.scheduler.step(guidance_scale * self.unet(latents, time, text)[0], time, latents)[0]


def test_options_are_judged_by_what_the_pipeline_does(use):
    use(Careless(**PIPELINES["sd15"]()[0].components, requires_safety_checker=False))
    model("--guidance 3")
    for words, option in (("", "--image"), ("--mask mask.png", "--mask")):
        with pytest.raises(UsageError, match=f"does not use {option}"):
            model(f"--image photo.png {words}")


def test_a_size_is_kept_where_the_pipeline_would_choose_its_own(use):
    use("sd15")
    assert model("--width 48").make("cat", 0).pictures[0].size == (48, 32)
    use("hunyuan_dit")
    assert model("--width 48 --height 32").make("cat", 0).pictures[0].size == (48, 32)


def test_checking_runs_each_encoder_once_and_changes_no_pixel(use, monkeypatch):
    pipe = use(diffusers.AutoPipelineForInpainting.from_pipe(PIPELINES["sdxl_half_with_fp32_vae"]()[0]))
    mask = Image.open("mask.png").resize((32, 32), Image.Resampling.LANCZOS)
    settings = {"image": PHOTO, "mask_image": mask, "strength": 0.9, "negative_prompt": "fox", "guidance_scale": 3}
    expected = original(pipe, 0, **CAT, **settings, width=32, height=32)
    texts, steps = count_calls(monkeypatch, pipe.text_encoder), count_calls(monkeypatch, pipe.unet)
    checked = model("--image photo.png --mask mask.png --strength 0.9 --negative-prompt fox --guidance 3")
    assert (len(texts), len(steps), pipe.vae.dtype) == (2, 0, torch.float16)
    assert np.array_equal(checked.make("cat", 0).pictures[0], expected)


def test_a_prompt_that_is_cut_off_gets_one_line(use, capsys):
    use("sdxl")
    Path("prompts.txt").write_text(f"{'cat ' * 10}\n{'cat ' * 10}red moon")
    assert main("generate a/b --prompts prompts.txt --steps 2 --count 2".split()) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert 'tokenizer keeps 10 of its 12 tokens and drops "red moon"' in line


@pytest.mark.parametrize(
    ("family", "layer", "value", "command", "cause"),
    [
        ("sd15", "vae.decoder", torch.nan, "generate --compare out/both.png", "decoder"),
        ("sd15", "vae.decoder", torch.inf, "bench", "decoder"),
        ("sd15", "unet", torch.inf, "export", "denoiser"),
        ("anima", "vae.decoder", torch.nan, "generate", "decoder"),
    ],
)
def test_numbers_that_are_not_finite_end_the_run(use, capsys, family, layer, value, command, cause):
    name, _, inner = layer.partition(".")
    getattr(use(family), name).get_submodule(inner).conv_out.bias[0] = value
    assert main(f"{command} a/b --prompt cat --steps 2 {SMALL} --out out".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "NaN or infinite" in line and cause in line and not os.listdir("out")


def test_a_black_picture_is_saved_unless_a_safety_checker_made_it(use, capsys, monkeypatch):
    pipe = use("sd15")
    pipe.vae.decoder.conv_out.bias.fill_(-100)
    verdicts = iter([False, False, True, False, False])  # Each that passes is made twice, to compare.
    monkeypatch.setattr(pipe, "run_safety_checker", lambda image, *_: (image, [next(verdicts)]))
    assert main("generate a/b --prompt cat --steps 2 --count 3 --out out --compare both.png".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "safety checker blacked out 1 of 3 pictures (seed 1)" in line and Path("both.png").exists()
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["seed-0.png", "seed-2.png"]
    assert not np.any(Image.open("out/seed-0.png"))


def test_export_takes_one_prompt(capsys):
    Path("prompts.txt").write_text("cat\nfox")
    assert main(["export", "any/model", "--prompts", "prompts.txt", "--out", "files"]) == 2
    assert "give one with --prompt" in capsys.readouterr().err and not Path("files").exists()


def test_prompts_may_be_empty():
    arguments = make_parser().parse_args(["generate", "any/model", "--prompt", "", "--negative-prompt", ""])
    assert (arguments.prompt, arguments.negative_prompt) == ("", "")
