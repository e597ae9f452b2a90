"""Checkpoint files and folders: each weight arrives, or the command says which did not."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from commands import on_engines, original, same, stepfold
from model_files import CLIP, assert_equal, load, modules, original_layout, refusal, renamed, tune, unpack_all
from more_pipelines import PIPELINES
from safetensors.torch import load_file, save_file

FILE, UNET, MARK = "tuned.safetensors", "model.diffusion_model.", torch.tensor([])
VALUE = f"{UNET}middle_block.1.transformer_blocks.0.attn1.to_v"


def only(weights, *prefixes):
    return {key: value for key, value in weights.items() if key.startswith(prefixes)}


def test_a_velocity_checkpoint_with_scales_is_painted_on_engines(folder, pipe, capsys):
    tune(pipe.unet)
    weights = original_layout(pipe) | {"v_pred": MARK, f"{VALUE}.scale_weight": torch.tensor(4.0)}
    save_file(weights | {f"{VALUE}.weight": weights[f"{VALUE}.weight"] / 4}, FILE)
    stepfold(f"generate {FILE} --prompt cat --steps 2", "--base", folder)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, prediction_type="v_prediction")
    assert same("seed-0.png", original(pipe, 0, prompt="cat", num_inference_steps=2))
    assert on_engines(capsys.readouterr().out)


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_a_whole_checkpoint_needs_only_configs_and_may_hold_what_training_left(folder, pipe):
    tune(*modules(pipe).values())
    left = ["betas", "sqrt_recip_alphas_cumprod", "posterior_variance", "logvar", "model_ema.decay", "denoiser.sigmas"]
    left += ["first_stage_model.loss.discriminator.weight", "cond_stage_model.transformer.embeddings.position_ids"]
    torch.save({"state_dict": original_layout(pipe) | dict.fromkeys(left, torch.ones(3)), "epoch": 6}, "whole.ckpt")
    shutil.copytree(folder, "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    assert_equal(load("whole.ckpt", "--base", "configs"), pipe)
    save_file(only(original_layout(pipe), UNET), FILE)
    assert "is not a whole model" in refusal(FILE, "--base", "configs")


@pytest.mark.parametrize("family", ["sdxl"])
@pytest.mark.parametrize(
    "held",
    [
        {"unet": UNET},
        {"vae": "first_stage_model."},
        {"unet": UNET, "text_encoder": "conditioner.embedders.0."},
        {"vae": "first_stage_model.", "text_encoder_2": "conditioner.embedders.1."},
    ],
    ids=" ".join,
)
def test_parts_that_a_file_lacks_come_from_the_base(folder, pipe, held):
    tune(*(getattr(pipe, name) for name in held))
    save_file(only(original_layout(pipe), *held.values()), FILE)
    assert_equal(load(FILE, "--base", folder), pipe)


@pytest.mark.parametrize("prefix", ["", "diffusion_model.", UNET])
@pytest.mark.parametrize("names", ["original", "diffusers"])
def test_a_denoiser_alone_under_any_prefix(folder, pipe, prefix, names):
    tune(pipe.unet)
    weights = only(original_layout(pipe), UNET) if names == "original" else pipe.unet.state_dict()
    save_file({prefix + key.removeprefix(UNET): value for key, value in weights.items()}, FILE)
    assert_equal(load(FILE, "--base", folder), pipe)


@pytest.mark.parametrize("family", ["sd3"])
def test_text_encoders_named_as_comfyui_saves_them(folder, pipe):
    tune(pipe.text_encoder, pipe.text_encoder_2, pipe.text_encoder_3)
    weights = renamed(pipe.text_encoder, "text_encoders.clip_l.transformer.", CLIP)
    weights |= renamed(pipe.text_encoder_2, "text_encoders.clip_g.transformer.", CLIP)
    weights |= renamed(pipe.text_encoder_3, "text_encoders.t5xxl.transformer.", {})
    save_file(weights | {"text_encoders.t5xxl.logit_scale": torch.tensor(4.6)}, FILE)
    assert_equal(load(FILE, "--base", folder), pipe)


@pytest.mark.parametrize(
    "key",
    [
        f"{UNET}adapter.weight",
        f"{VALUE}.gain",
        "first_stage_model.decoder.gain",
        "cond_stage_model.transformer.text_model.encoder.layers.7.mlp.fc1.bias",
        "text_encoders.t5xxl.transformer.shared.weight",
        "control_model.input_blocks.0.0.weight",
    ],
)
def test_even_one_small_key_with_no_place_is_named(folder, pipe, key, capsys):
    save_file(original_layout(pipe) | {key: torch.ones(1)}, FILE)
    message = refusal(FILE, "--base", folder)
    assert "1 key " in message and key[-20:] in message and "--skip-unused" in message
    assert_equal(load(FILE, "--base", folder, "--skip-unused"), pipe)
    assert key[-20:] in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["lacks", "another shape"])
@pytest.mark.parametrize(
    ("key", "name"),
    [
        (f"{VALUE}.weight", "attn1.to_v.weight"),
        ("first_stage_model.decoder.conv_in.bias", "decoder.conv_in.bias"),
        ("cond_stage_model.transformer.text_model.encoder.layers.1.mlp.fc1.bias", "layers.1.mlp.fc1.bias"),
    ],
)
def test_a_weight_that_is_absent_or_misshapen_is_named(folder, pipe, key, name, damage):
    weights = original_layout(pipe)
    cut = weights.pop(key)[:3].clone()
    save_file(weights if damage == "lacks" else weights | {key: cut}, FILE)
    message = refusal(FILE, "--base", folder, "--skip-unused")
    assert damage in message and name in message


@pytest.mark.parametrize("ending", ["scale_weight", "weight_scale"])
@pytest.mark.parametrize("shape", [(), (1,), (16,), (16, 1), (1, 16), (2, 4)])
def test_scales_are_applied(folder, pipe, ending, shape):
    weights, scale = original_layout(pipe), torch.rand(shape) + 0.5
    spread = scale.reshape(len(scale) if shape else 1, -1)
    spread = torch.kron(spread, torch.ones(16 // spread.shape[0], 16 // spread.shape[1]))
    text = "cond_stage_model.transformer.text_model.encoder.layers.0.self_attn.q_proj"
    tuned = pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_v
    projection = next(module for name, module in pipe.text_encoder.named_modules() if name.endswith("q_proj"))
    for layer, module in ((VALUE, tuned), (text, projection)):
        narrow = weights[f"{layer}.weight"] = torch.randn(16, 16).to(torch.float8_e4m3fn)
        module.weight.copy_(narrow.float() * spread)
        note = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
        weights |= {
            f"{layer}.{ending}": scale.clone(),
            f"{layer}.input_scale": torch.ones(()),
            f"{layer}.comfy_quant": note,
        }
    save_file(weights | {f"{UNET}scaled_fp8": MARK}, FILE)
    loaded = load(FILE, "--base", folder)
    assert unpack_all(loaded) == 2
    assert_equal(loaded, pipe)


@pytest.mark.parametrize(
    ("more", "header", "cause"),
    [
        ({f"{VALUE}.weight": torch.ones(128, 1, dtype=torch.uint8)}, {}, "quantised to torch.uint8"),
        ({}, {"_quantization_metadata": json.dumps({"layers": {"x": {"format": "nvfp4"}}})}, "quantised to 'nvfp4'"),
        ({f"{VALUE}.weight": torch.full((16, 16), -448).to(torch.float8_e4m3fn)}, {}, "lacks the scale"),
        ({f"{VALUE}.weight_scale": torch.ones(5)}, {}, "scale that does not fit"),
        ({"edm_mean": torch.zeros(4), "edm_std": torch.ones(4)}, {}, "EDM"),
        ({}, {"modelspec.prediction_type": "other"}, "predicts 'other'"),
    ],
)
def test_what_cannot_be_followed_is_refused(folder, pipe, more, header, cause):
    save_file(original_layout(pipe) | more, FILE, header)
    assert cause in refusal(FILE, "--base", folder)


@pytest.mark.parametrize(
    ("marks", "header", "prediction", "zero_snr"),
    [
        ({}, {}, "epsilon", False),
        ({"alphas_cumprod": torch.tensor([0.999, 0.0047])}, {"ss_v_parameterization": "False"}, "epsilon", False),
        ({"v_pred": MARK}, {"modelspec.prediction_type": "epsilon"}, "v_prediction", False),
        ({"v_pred": MARK, "ztsnr": MARK.clone()}, {}, "v_prediction", True),
        ({}, {"modelspec.predict_key": "v"}, "v_prediction", False),
        ({"alphas_cumprod": torch.tensor([0.999, 0])}, {"modelspec.prediction_type": "v"}, "v_prediction", True),
        ({}, {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}, "v_prediction", True),
    ],
)
def test_a_statement_of_how_to_sample_is_obeyed(folder, pipe, marks, header, prediction, zero_snr):
    save_file(only(original_layout(pipe), UNET) | marks, FILE, header)
    scheduler = load(FILE, "--base", folder).scheduler
    scheduler.set_timesteps(4)
    assert scheduler.config.prediction_type == prediction
    assert (scheduler.alphas_cumprod[scheduler.timesteps[0]] == 0) == zero_snr


def test_a_config_beside_the_file_and_a_scheduler_that_cannot_follow(folder, pipe, capsys):
    pipe.scheduler = diffusers.PNDMScheduler(beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1)
    pipe.save_pretrained("base")
    save_file(only(original_layout(pipe), UNET) | {"ztsnr": MARK}, FILE)
    Path("tuned.yaml").write_text('model:\r\n  params:\r\n    parameterization: "v"\r\n', "utf-8-sig")
    scheduler = load(FILE, "--base", "base").scheduler
    assert scheduler.alphas_cumprod[-1] == 0 and scheduler.config.prediction_type == "v_prediction"
    assert not scheduler.config.clip_sample and "since PNDMScheduler cannot" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["flux", "pixart"])
def test_a_transformer_in_diffusers_names_with_a_trainers_default_header(folder, pipe):
    tune(pipe.transformer)
    save_file(pipe.transformer.state_dict(), FILE, {"modelspec.prediction_type": "epsilon"})
    assert_equal(loaded := load(FILE, "--base", folder), pipe)
    assert type(loaded.scheduler) is type(pipe.scheduler)
    assert load(FILE, "--base", folder, "--dtype", "bfloat16").transformer.dtype == torch.bfloat16


def test_a_controlnet_file_and_folder_are_accounted_for(folder, monkeypatch):
    controlnet = PIPELINES["sd15_controlnet"]()[0].controlnet
    controlnet.save_pretrained("control", variant="fp32")
    guess = {"pretrained_model_name_or_path": "control"}
    monkeypatch.setattr("diffusers.loaders.single_file_utils.fetch_diffusers_config", lambda _: guess)
    diffusers.utils.numpy_to_pil(torch.rand(32, 32, 3).numpy())[0].save("edges.png")
    save_file(controlnet.state_dict(), FILE)
    for name in (FILE, "control"):
        loaded = load(folder, "--control-image", "edges.png", "--controlnet", name).controlnet
        torch.testing.assert_close(loaded.state_dict(), controlnet.state_dict())
    save_file(controlnet.state_dict() | {"difference": torch.ones(1)}, FILE)
    assert "'difference'" in refusal(folder, "--control-image", "edges.png", "--controlnet", FILE)


@pytest.mark.parametrize("part", ["text_encoder", "unet", "vae"])
@pytest.mark.parametrize("damage", ["lacks", "cannot use", "shape"])
def test_each_part_of_a_folder_is_accounted_for(folder, part, damage):
    (path,) = Path(shutil.copytree(folder, "model"), part).glob("*.safetensors")
    weights = {key: value.clone() for key, value in load_file(path).items()}
    key = min(key for key in weights if key.endswith("bias"))
    bias = weights.pop(key)
    more = {"lacks": {}, "cannot use": {key: bias, f"{key}2": bias.clone()}, "shape": {key: bias[:1]}}[damage]
    save_file(weights | more, path, {"format": "pt"})
    message = refusal("model")
    assert damage in message and key.removeprefix("text_model.") in message and part in message


@pytest.mark.parametrize("variant", ["fp16", "bf16", "non_ema"])
def test_each_part_is_read_in_the_variant_that_it_has(folder, pipe, variant):
    tune(pipe.unet, pipe.text_encoder)
    shutil.copytree(folder, "model", ignore=shutil.ignore_patterns("unet", "text_encoder"))
    pipe.unet.save_pretrained("model/unet", variant=variant, max_shard_size="50KB")
    pipe.text_encoder.save_pretrained("model/text_encoder", variant=variant)
    assert_equal(load("model"), pipe)


def test_a_folders_scales_cannot_be_skipped(folder):
    (path,) = Path(shutil.copytree(folder, "model"), "unet").glob("*.safetensors")
    weights = {key: value.clone() for key, value in load_file(path).items()}
    save_file(weights | {"conv_in.weight_scale": torch.ones(())}, path)
    assert "scales of quantised weights" in refusal("model", "--skip-unused")


@pytest.mark.parametrize(
    ("config", "prediction"),
    [
        ("scaling_config:\n  target: sgm.modules.diffusionmodules.denoiser_scaling.VScaling", "v_prediction"),
        ("model:\n  params:\n    # parameterization: v\n    timesteps: 1000", "epsilon"),
        ("- some other notes", "epsilon"),
    ],
)
def test_other_configs_beside_the_file(folder, pipe, config, prediction):
    save_file(only(original_layout(pipe), UNET), FILE)
    Path("tuned.yaml").write_text(config)
    assert load(FILE, "--base", folder).scheduler.config.prediction_type == prediction


@pytest.mark.parametrize("family", ["sd3"])
def test_a_part_that_was_saved_as_absent(folder, pipe):
    pipe.register_modules(text_encoder_3=None, tokenizer_3=None)
    pipe.save_pretrained("model")
    assert_equal(load("model"), pipe)
