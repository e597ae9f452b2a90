"""LoRAs and their relatives, as each trainer names them."""

import copy
import json
import re
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from commands import on_engines, original, same, stepfold
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from helpers import error
from model_files import load, refusal
from more_pipelines import PIPELINES
from safetensors.torch import save_file

FILE, BLOCK = "style.safetensors", "mid_block.attentions.0.transformer_blocks.0"
VALUE, CONV = f"{BLOCK}.attn1.to_v", "up_blocks.0.resnets.0.conv1"
KOHYA, PEFT = (".lora_down.weight", ".lora_up.weight"), (".lora_A.weight", ".lora_B.weight")


def flat(name):
    return "lora_unet_" + name.replace(".", "_")


def low_rank(name, weight, endings=KOHYA, rank=2, alpha=None, strength=1.0):
    """Change a weight, and return the keys of a file that says the same."""
    down, up = torch.randn(rank, *weight.shape[1:]), torch.randn(len(weight), rank, *[1] * (weight.ndim - 2)) / 9
    weight += strength * (alpha or rank) / rank * (up.flatten(1) @ down.flatten(1)).reshape(weight.shape)
    return {name + endings[0]: down, name + endings[1]: up} | ({f"{name}.alpha": torch.tensor(alpha)} if alpha else {})


def weight_of(part, name):
    return next(module.weight for path, module in part.named_modules() if f".{path}".endswith(f".{name}"))


def assert_same(loaded, pipe, family="sd15"):
    call = PIPELINES[family]()[1]
    assert error(*(call(item, 0, num_inference_steps=1) for item in (loaded, pipe))) < 2e-5


def test_several_files_of_several_kinds_are_painted_on_engines(folder, pipe, capsys):
    value, left, right = weight_of(pipe.unet, VALUE), torch.randn(4, 4), torch.randn(4, 4)
    save_file(low_rank(flat(VALUE), value, alpha=1.0, strength=0.5), "a.safetensors")
    second = low_rank(flat(VALUE), value, rank=3) | low_rank(flat(CONV), weight_of(pipe.unet, CONV), alpha=8)
    torch.save(second, "b.pt")
    save_file({f"{flat(VALUE)}.lokr_w1": left, f"{flat(VALUE)}.lokr_w2": right}, "c.safetensors")
    value -= 0.25 * torch.kron(left, right)
    stepfold("generate --prompt cat --steps 2 --lora a.safetensors:0.5 --lora b.pt --lora c.safetensors:-0.25", folder)
    assert same("seed-0.png", original(pipe, 0, prompt="cat", num_inference_steps=2))
    assert on_engines(capsys.readouterr().out)


@pytest.mark.parametrize("family", ["sdxl"])
def test_every_spelling_and_each_layers_own_rank_and_alpha(folder, pipe, family):
    attention, text = "input_blocks.1.1.transformer_blocks.0.attn2", "encoder.layers.0"
    spellings = [
        (pipe.unet, VALUE, flat(VALUE), KOHYA),
        (pipe.unet, CONV, flat("output_blocks.0.0.in_layers.2"), KOHYA),
        (pipe.unet, "mid_block.resnets.1.time_emb_proj", flat("middle_block.2.emb_layers.1"), KOHYA),
        (pipe.unet, "downsamplers.0.conv", flat("input_blocks.2.0.op"), KOHYA),
        (pipe.unet, "upsamplers.0.conv", flat("output_blocks.1.1.conv"), KOHYA),
        (pipe.unet, "attn2.to_out.0", f"diffusion_model.{attention}.to_out.0", PEFT),
        (pipe.unet, f"{BLOCK}.attn1.to_q", f"unet.{BLOCK}.attn1.to_q", PEFT),
        (pipe.unet, f"{BLOCK}.attn2.to_v", f"unet.{BLOCK}.attn2.to_v", (".lora.down.weight", ".lora.up.weight")),
        (
            pipe.unet,
            f"{BLOCK}.attn1.to_out.0",
            f"{BLOCK}.attn1.processor.to_out",
            ("_lora.down.weight", "_lora.up.weight"),
        ),
        (pipe.unet, f"{BLOCK}.ff.net.2", f"lycoris_{BLOCK}.ff.net.2".replace(".", "_"), KOHYA),
        (pipe.text_encoder, f"{text}.mlp.fc1", "lora_te1_text_model_encoder_layers_0_mlp_fc1", KOHYA),
        (pipe.text_encoder_2, f"{text}.self_attn.v_proj", f"text_encoder_2.text_model.{text}.self_attn.v_proj", PEFT),
        (pipe.text_encoder_2, "text_projection", "lora_te2_text_projection", KOHYA),
    ]
    keys = {}
    for i, (part, layer, name, endings) in enumerate(spellings):
        keys |= low_rank(name, weight_of(part, layer), endings, 1 + i % 4, [None, 0.5, 3.0][i % 3], 0.7)
    save_file(keys, FILE)
    assert_same(load(folder, "--lora", f"{FILE}:0.7"), pipe, family)


@pytest.mark.parametrize("family", ["flux"])
@pytest.mark.parametrize("name", [flat, "diffusion_model.{}".format, "base_model.model.{}".format])
@pytest.mark.parametrize("kind", ["lora", "diff"])
def test_layers_that_diffusers_splits_or_reorders(folder, pipe, family, name, kind):
    attention, last = pipe.transformer.transformer_blocks[0].attn, pipe.transformer.norm_out.linear
    joined, modulation = torch.zeros(72, 24), torch.zeros(48, 24)
    keys = {}
    for layer, change in (("double_blocks.0.img_attn.qkv", joined), ("final_layer.adaLN_modulation.1", modulation)):
        factors = low_rank(name(layer), change, KOHYA if name is flat else PEFT)
        keys |= factors if kind == "lora" else {f"{name(layer)}.diff": change}
    keys[name("double_blocks.0.img_attn.qkv") + ".diff_b"] = bias = torch.randn(72)
    for layer, rows in zip((attention.to_q, attention.to_k, attention.to_v), torch.arange(72).chunk(3), strict=True):
        layer.weight += joined[rows]
        layer.bias += bias[rows]
    last.weight += modulation.roll(24, 0)
    t5 = "encoder.block.0.layer.0.SelfAttention.v"
    save_file(keys | low_rank(f"lora_te3_{t5}".replace(".", "_"), weight_of(pipe.text_encoder_2, t5)), FILE)
    assert_same(load(folder, "--lora", FILE), pipe, family)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=5, alpha_pattern={"conv1": 1}, rank_pattern={"to_v": 3}, use_rslora=True),
        peft.LoraConfig(r=2, lora_alpha=5, use_dora=True),
        peft.LoKrConfig(r=1, alpha=3, decompose_both=True),
        peft.LoKrConfig(r=1, alpha=3, use_effective_conv2d=True),
        peft.LoHaConfig(r=2, alpha=3),
        peft.LoHaConfig(r=2, alpha=3, use_effective_conv2d=True),
    ],
    ids=["rslora", "dora", "lokr", "lokr-tucker", "loha", "loha-tucker"],
)
def test_each_kind_gives_what_peft_computes(folder, pipe, config):
    config.target_modules = {VALUE, CONV}
    model = peft.get_peft_model(pipe.unet, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_(0.1, 0.3)
    model.save_pretrained("adapter")
    assert_same(load(folder, "--lora", "adapter"), pipe)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dora_on_either_axis_blends_with_its_strength(folder, pipe, axis):
    keys = {}
    for layer in (VALUE, CONV):
        weight = weight_of(pipe.unet, layer)
        keys |= low_rank(flat(layer), moved := weight.clone(), alpha=1.0)
        lengths = moved.norm(2, [i for i in range(weight.ndim) if i != axis], keepdim=True)
        keys[f"{flat(layer)}.dora_scale"] = magnitude = torch.rand_like(lengths) + 0.5
        weight.lerp_(moved * magnitude / lengths, 0.6)
    save_file(keys, FILE)
    assert_same(load(folder, "--lora", f"{FILE}:0.6"), pipe)


def test_a_three_factor_convolution_and_a_norms_offsets(folder, pipe):
    weight, norm = weight_of(pipe.unet, CONV), pipe.unet.mid_block.resnets[0].norm1
    down, mid, up = torch.randn(2, weight.shape[1], 1, 1), torch.randn(2, 2, 3, 3), torch.randn(len(weight), 2, 1, 1)
    weight += torch.einsum("or,rshw,si->oihw", up.flatten(1), mid, down.flatten(1)) / 20
    keys = {f"{flat(CONV)}.lora_{role}.weight": value for role, value in {"down": down, "mid": mid, "up": up}.items()}
    for ending, tensor in (("w_norm", norm.weight), ("b_norm", norm.bias)):
        tensor += keys.setdefault(f"{flat('mid_block.resnets.0.norm1')}.{ending}", torch.randn(16))
    save_file(keys | {f"{flat(CONV)}.alpha": torch.tensor(0.1)}, FILE)
    assert_same(load(folder, "--lora", FILE), pipe)


def test_alphas_in_diffusers_header(folder, pipe):
    keys = low_rank(f"unet.{VALUE}", weight_of(pipe.unet, VALUE), PEFT, strength=3)
    keys |= low_rank(f"unet.{CONV}", weight_of(pipe.unet, CONV), PEFT, strength=0.5)
    config = {"unet.lora_alpha": 6, "unet.alpha_pattern": {"conv1": 1}, "text_encoder.lora_alpha": 9}
    save_file(keys, FILE, {"lora_adapter_metadata": json.dumps(config)})
    assert_same(load(folder, "--lora", FILE), pipe)


@pytest.mark.parametrize("family", ["sd15_inpaint"])
def test_an_inpainting_models_further_channels_are_left_alone(folder, pipe, family):
    save_file(low_rank(flat("conv_in"), pipe.unet.conv_in.weight[:, :4]), FILE)
    assert_same(load(folder, "--lora", FILE), pipe, family)


def test_a_patch_under_two_names_counts_once(folder, pipe):
    keys = low_rank(flat(VALUE), weight_of(pipe.unet, VALUE))
    again = {key.replace("mid_block_attentions_0", "middle_block_1"): value.clone() for key, value in keys.items()}
    save_file(keys | again, FILE)
    assert_same(load(folder, "--lora", FILE), pipe)
    save_file(keys | {key: 2 * value for key, value in again.items()}, FILE)
    assert "2 keys that the model cannot use" in refusal(folder, "--lora", FILE)


def test_an_id_with_one_file_of_weights(folder, pipe, monkeypatch):
    save_file(low_rank(flat(VALUE), weight_of(pipe.unet, VALUE)), FILE)
    monkeypatch.setattr("stepfold.cli.weights.adapter.list_repo_files", {"some/lora": ["README.md", FILE]}.get)
    monkeypatch.setattr("stepfold.cli.weights.adapter.hf_hub_download", lambda _, name: name)
    assert_same(load(folder, "--lora", "some/lora"), pipe)


@pytest.mark.parametrize(
    "name",
    [
        flat(VALUE).replace("blocks_0", "blocks_7"),
        "lora_te2_text_model_encoder_layers_0_mlp_fc1",
        "transformer.x",
        None,
    ],
)
def test_keys_with_no_layer_stop_the_run_unless_skipped(folder, pipe, name, capsys):
    more = low_rank(name, torch.zeros(16, 16)) if name else {f"{flat(CONV)}.oft_blocks": torch.ones(2)}
    save_file(low_rank(flat(VALUE), weight_of(pipe.unet, VALUE)) | more, FILE)
    message = refusal(folder, "--lora", FILE)
    assert FILE in message and all(key in message for key in more) and flat(VALUE) not in message
    assert_same(load(folder, "--lora", FILE, "--skip-unused"), pipe)
    assert min(more) in capsys.readouterr().err


def test_files_that_cannot_be_meant(folder, pipe):
    keys = low_rank(flat(VALUE), torch.zeros(16, 16))
    save_file({key: value for key, value in keys.items() if "up" not in key}, FILE)
    assert re.search(f"lacks 'up' for '{flat(VALUE)}'", refusal(folder, "--lora", FILE))
    save_file(low_rank(flat(VALUE), torch.zeros(16, 24)), FILE)
    assert "is 16 x 24, not 16 x 16" in refusal(folder, "--lora", FILE, "--skip-unused")
    Path("epochs").mkdir()
    for name in ("first", "last"):
        save_file(copy.deepcopy(keys), f"epochs/{name}.safetensors")
    assert "several files" in refusal(folder, "--lora", "epochs")


@pytest.mark.parametrize("family", ["hunyuan_dit"])
def test_a_layer_that_is_read_and_never_called(folder, pipe, family):
    layer = "time_extra_emb.pooler.v_proj"
    save_file(low_rank(f"transformer.{layer}", weight_of(pipe.transformer, layer), PEFT, alpha=20), FILE)
    assert_same(load(folder, "--lora", FILE), pipe, family)


@pytest.mark.parametrize("family", ["sd3"])
def test_sd3s_original_names_go_where_a_checkpoints_do(folder, pipe, family):
    shapes = {"attn.qkv": (48, 16), "attn.proj": (16, 16), "mlp.fc1": (64, 16), "mlp.fc2": (16, 64)}
    layers = {f"0.{side}_block.{name}": shape for side in ("x", "context") for name, shape in shapes.items()}
    for block, count in {"0.x": 6, "0.context": 6, "1.context": 2}.items():
        layers[f"{block}_block.adaLN_modulation.1"] = (16 * count, 16)
    changes, keys = {f"joint_blocks.{name}.weight": torch.zeros(shape) for name, shape in layers.items()}, {}
    for name, change in changes.items():
        keys |= low_rank(flat(name.removesuffix(".weight")), change)
    save_file(keys, FILE)

    class Sparse(dict):
        __getitem__ = pop = lambda self, key: self.get(key, torch.zeros(48, 16))

    for name, change in convert_sd3_transformer_checkpoint_to_diffusers(Sparse(changes)).items():
        if change.any():
            pipe.transformer.get_parameter(name).add_(change)
    assert_same(load(folder, "--lora", FILE), pipe, family)


@pytest.mark.parametrize("family", ["flux"])
def test_a_single_blocks_joined_layer_and_its_norm(folder, pipe, family):
    block, change = pipe.transformer.single_transformer_blocks[0], torch.zeros(168, 24)
    keys = low_rank(flat("single_blocks.0.linear1"), change)
    for layer, rows in zip(
        [*(block.attn.get_submodule(f"to_{x}") for x in "qkv"), block.proj_mlp],
        change.tensor_split([24, 48, 72]),
        strict=True,
    ):
        layer.weight += rows
    block.attn.norm_k.weight += keys.setdefault("diffusion_model.single_blocks.0.norm.key_norm.diff", torch.randn(12))
    save_file(keys, FILE)
    assert_same(load(folder, "--lora", FILE), pipe, family)


def test_a_dora_sets_the_lengths_that_an_earlier_lora_has_changed(folder, pipe):
    weight, magnitude = weight_of(pipe.unet, VALUE), torch.rand(16, 1) + 0.5
    save_file(low_rank(flat(VALUE), weight, alpha=9.0), "first.safetensors")
    save_file(low_rank(flat(VALUE), weight) | {f"{flat(VALUE)}.dora_scale": magnitude}, FILE)
    weight *= magnitude / weight.norm(2, 1, keepdim=True)
    assert_same(load(folder, "--lora", "first.safetensors", "--lora", FILE), pipe)


@pytest.mark.parametrize("family", ["flux"])
def test_a_control_lora_adds_input_channels_as_in_diffusers(folder, pipe):
    parts = {name: part for name, part in pipe.components.items() if part is not None}
    (control := diffusers.FluxControlPipeline(**parts)).save_pretrained("control")
    keys = low_rank("transformer.x_embedder", torch.zeros(24, 32), PEFT)
    keys["transformer.x_embedder.lora_B.bias"] = torch.randn(24)
    save_file(keys | {"transformer.transformer_blocks.0.attn.norm_added_k.weight": torch.rand(12)}, FILE)
    control.load_lora_weights(".", weight_name=FILE)
    call, edges = PIPELINES["flux"]()[1], torch.rand(1, 3, 32, 32)
    assert error(*(call(item, 0, control_image=edges) for item in (load("control", "--lora", FILE), control))) < 2e-5
    assert "is 24 x 32, not 24 x 16" in refusal(folder, "--lora", FILE)
