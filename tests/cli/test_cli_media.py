"""Video and sound files, and several reference pictures."""

import json
import os
import re
import sys
import wave
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import diffusers
import numpy as np
import pytest
import torch
import transformers
from commands import model, on_engines, original, same, stepfold
from more_pipelines import PIPELINES
from PIL import Image
from pipelines import IDS, LAYERS, WIDTH, _amplify, _text

from stepfold.cli import main
from stepfold.cli.containers import encode, is_finished
from stepfold.cli.work import Work
from stepfold.errors import UsageError

SMALL = "--prompt cat --steps 2 --width 32 --height 32"
CAT = {"prompt": "cat", "num_inference_steps": 2, "width": 32, "height": 32}


@pytest.fixture
def family():
    return "wan_video"


@pytest.fixture(autouse=True)
def photos(folder):
    random = np.random.default_rng(0)
    made = [Image.fromarray(random.integers(0, 256, (64, width, 3), np.uint8)) for width in (64, 96)]
    for name, photo in zip("ab", made, strict=True):
        photo.save(f"{name}.png")
    return made


def seeded():
    return {"generator": torch.Generator().manual_seed(0)}


def watch(path):
    """Return a file's frames, their rate and its tags."""
    with av.open(path) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        return frames.astype(int), file.streams.video[0].average_rate, file.metadata


def test_a_video_is_made_on_engines_and_compared(folder, pipe, capsys):
    Path("seed-0.mp4").write_text("mine")
    stepfold(f"generate {SMALL} --frames 5 --compare both.png", folder)
    printed = capsys.readouterr().out
    assert on_engines(printed) and re.search(r"against the original: (identical|[5-9]\d\.\d dB)", printed)
    frames, rate, tags = watch("seed-0-2.mp4")
    assert (frames.shape, rate, tags["title"]) == ((5, 32, 32, 3), 16, "cat") and "seed 0" in tags["comment"]
    expected = 255 * pipe(**CAT, num_frames=5, **seeded()).frames[0]
    assert np.abs((frames - expected) @ [0.2126, 0.7152, 0.0722]).mean() < 5  # Colour has half the resolution.
    assert Path("seed-0.mp4").read_text() == "mine"


@pytest.mark.parametrize("family", ["stable_audio"])
def test_a_sound_is_made_on_engines_at_the_models_rate(folder, pipe, capsys):
    stepfold("generate --prompt cat --steps 2 --seconds 3 --compare both.png", folder)
    assert on_engines(capsys.readouterr().out) and Path("both.png").exists()
    expected = pipe("cat", num_inference_steps=2, audio_end_in_s=3, **seeded()).audios[0].numpy()
    with wave.open("seed-0.wav") as file:
        assert (file.getframerate(), file.getnchannels(), file.getnframes()) == (8, 2, 24)
        levels = np.frombuffer(file.readframes(24), np.int16).reshape(-1, 2).T / 32768
    np.testing.assert_allclose(levels, expected / max(1, np.abs(expected).max()), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "words", "suffix"),
    [("wan_video", "--frames 5 --width 16 --height 16", "mp4"), ("stable_audio", "", "wav")],
)
def test_only_missing_or_damaged_files_are_made_again(folder, unaccelerated, capsys, words, suffix):
    Path("prompts.txt").write_text("cat\n月の狐\nfox", "utf-8")
    words = f"generate --prompts prompts.txt --steps 1 --out out {words}"
    stepfold(words, folder)
    Path(f"out/seed-0.{suffix}").write_bytes(Path(f"out/seed-0.{suffix}").read_bytes()[:-8])
    os.remove(f"out/seed-2.{suffix}")
    stepfold(words, folder)
    assert re.search("1 of 3 (videos|sounds)", capsys.readouterr().err)
    assert sorted(path.stem for path in Path("out").iterdir()) == ["seed-0", "seed-0-2", "seed-1", "seed-2"]


@pytest.mark.parametrize("sample_rate", [24000, 50000])
def test_odd_sides_colours_a_fractional_rate_and_sound(sample_rate):
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)] * 10
    tone = np.sin(np.arange(sample_rate) * 2 * np.pi * 440 / sample_rate)
    work = Work([Image.new("RGB", (33, 17), colour) for colour in colours], 29.97, 3 * tone[None], sample_rate)
    ((suffix, content),) = encode(work, None, 0, "stamp")
    (path := Path(f"made{suffix}")).write_bytes(content)
    frames, rate, _ = watch(path)
    assert (frames.shape, rate) == ((30, 18, 34, 3), Fraction("29.97"))
    assert np.abs(frames - np.array(colours)[:, None, None]).max() <= 5
    with av.open(path) as file:
        heard, rate = (
            np.hstack([frame.to_ndarray()[0] for frame in file.decode(audio=0)]),
            file.streams.audio[0].codec_context.sample_rate,
        )
    assert abs(len(heard) / rate - 1) < 0.05 and abs(heard[: rate // 2].std() - 0.5**0.5) < 0.02
    assert np.abs(np.fft.rfft(heard, rate)).argmax() == 440
    assert is_finished(path, "stamp") and not is_finished(path, "other")


class Talking(diffusers.WanPipeline):
    """Like LTX-2, it is told the frame rate, and gives sound too."""

    sample_rate = 16000

    def __call__(self, prompt, num_inference_steps, generator, num_frames=5, frame_rate=25, output_type="np"):
        settings = CAT | {"num_frames": num_frames, "output_type": output_type, "generator": generator}
        settings["num_inference_steps"] = num_inference_steps
        sound = torch.full((1, 2, round(self.sample_rate * num_frames / frame_rate)), self.level)
        return SimpleNamespace(frames=super().__call__(**settings).frames, audio=sound)


def test_a_model_that_is_told_the_rate_and_gives_sound(pipe, use):
    use(pipe).__class__, pipe.level = Talking, 0.5
    for words, fps in (("", 25), ("--fps 10", 10)):
        work = model(f"any/model {words}").make("cat", 0)
        assert (len(work.pictures), work.fps, work.sound.shape, work.sample_rate) == (5, fps, (2, 80000 // fps), 16000)
    pipe.level = torch.nan
    assert main(["generate", "any/model", *SMALL.split()[:4]]) == 1 and not list(Path().glob("seed*"))


def test_a_video_starts_and_ends_on_pictures(pipe, photos):
    pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, in_channels=12)
    (pipe := diffusers.WanImageToVideoPipeline(**pipe.components)).save_pretrained("model")
    photos[0].rotate(90).save("last.png")
    work = model("model --image a.png --last-image last.png --frames 5 --fps 12").make("cat", 0)
    settings = CAT | {"width": 64, "height": 64, "num_frames": 5, "output_type": "pil", **seeded()}
    expected = pipe(image=photos[0], last_image=photos[0].rotate(90), **settings).frames[0]
    assert work.fps == 12 and all(map(same, work.pictures, expected)) and len(work.pictures) == 5


def test_one_set_of_weights_makes_video_from_text_or_a_picture(pipe):
    pipe.register_to_config(expand_timesteps=True)
    pipe.save_pretrained("model")
    made = model("model --image b.png --frames 1 --height 32 --tile-vae")
    assert made.pipe.vae.use_tiling
    work = made.make("cat", 0)
    assert (type(made.pipe), work.fps, work.pictures[0].size) == (diffusers.WanImageToVideoPipeline, 24, (48, 32))


@pytest.mark.parametrize(
    ("family", "words", "message", "loads"),
    [
        ("sd15", "generate --frames 5", "neither video nor sound; leave out --frames", False),
        ("sd15", "bench --fps 5", "leave out --fps", False),
        ("wan_video", "export --out files --seconds 2", "whose length is --frames; leave out --seconds", False),
        ("stable_audio", "generate --frames 5", "whose length is --seconds", False),
        ("wan_video", "generate --frames 8", "give --frames 5 or 9", True),
        ("wan_video", "generate --image a.png", "use an image-to-video model", True),
        ("wan_video", "bench --fps 5", "none is made; leave it out", True),
        ("stable_audio", "generate --seconds 9", "maximum possible length", True),
        ("stable_audio", "generate --seconds 0.01", "raise --seconds", True),
        ("stable_audio", "generate --width 32", "leave out --width", True),
        ("sd15", "generate --image a.png --image b.png", "cannot use 2 pictures", True),
        ("sd15", "generate --image a.png --image a.png", "cannot use 2 pictures", True),
        ("sd15", "generate --image a.png --last-image a.png", "leave out --last-image", True),
    ],
)
def test_an_option_that_does_not_suit_the_model(folder, unaccelerated, monkeypatch, capsys, words, message, loads):
    if not loads:
        monkeypatch.delattr("stepfold.cli.loading._from_pretrained")
    assert main([*words.split(), str(folder), "--prompt", "cat", "--steps", "2"]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_encoder_is_asked_for_before_loading(folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delattr("stepfold.cli.loading._from_pretrained")
    assert main(["generate", str(folder), "--prompt", "cat"]) == 1 and "pip install av" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["stable_audio"])
def test_bench_compares_sounds(folder):
    stepfold("bench --prompt cat --steps 1 --runs 1 --backend torch", folder)
    (row,) = json.loads(Path("bench.json").read_text())["backends"]
    assert row["psnr"] > 60 and all(stage["engine_calls"] for stage in row["stages"] if stage["name"] == "transformer")


def klein():
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        attention_head_dim=16,
        joint_attention_dim=3 * WIDTH,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    _amplify(transformer)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = diffusers.AutoencoderKLFlux2(**blocks, block_out_channels=[8] * 3, latent_channels=4, norm_num_groups=4)
    config = transformers.Qwen3Config(**LAYERS | IDS | {"num_hidden_layers": 1}, num_key_value_heads=1, head_dim=8)
    text = _text(transformers.Qwen3ForCausalLM(config).eval())
    text["tokenizer"].chat_template = "{{ messages[0].content }}"
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = diffusers.Flux2KleinPipeline(transformer=transformer.eval(), vae=vae.eval(), scheduler=scheduler, **text)
    encode_prompt = pipe.encode_prompt  # It would read layers 9, 18 and 27.
    pipe.encode_prompt = lambda **settings: encode_prompt(**settings | {"text_encoder_out_layers": (0, 1, 1)})
    return pipe


def test_references_keep_their_order_and_their_shapes(use, photos, capsys):
    pipe = use(klein())
    expected = [original(pipe, 0, **CAT, image=listed) for listed in (photos, photos[::-1])]
    assert not same(*expected) and same(
        model(f"a/b {SMALL} --image b.png --image a.png").make("cat", 0).pictures[0], expected[1]
    )
    stepfold(f"generate a/b {SMALL} --image a.png --image b.png")
    assert same("seed-0.png", expected[0]) and on_engines(capsys.readouterr().out)
    photos[1].resize((8, 8)).save("b.png")
    with pytest.raises(UsageError, match="too small"):
        model("a/b --image a.png --image b.png")


def test_kontext_gets_its_references_side_by_side(use, photos, capsys):
    pipe = use(diffusers.FluxKontextPipeline(**PIPELINES["flux"]()[0].components))
    row = Image.fromarray(np.hstack(photos))
    expected = original(pipe, 0, **CAT, image=row, _auto_resize=False, max_area=32 * 32)
    assert same(model(f"a/b {SMALL} --image a.png --image b.png").make("cat", 0).pictures[0], expected)
    assert "side by side" in capsys.readouterr().err
