"""GGUF and fp8 files stay packed and mean what they hold. Parts come from files of their own."""

from pathlib import Path

import diffusers
import gguf
import pytest
import torch
from commands import model, on_engines, original, same, stage_rows, stepfold
from model_files import assert_equal, load, refusal, renamed, tune, unpack_all, write_gguf
from more_pipelines import PIPELINES
from safetensors.torch import save_file

from stepfold.cli.weights.adapter import Patch
from stepfold.cli.weights.folder import bitsandbytes_anywhere
from stepfold.cli.weights.packed import Packed
from stepfold.cli.weights.placement import Layers
from stepfold.errors import UnavailableError

FP8, CAT = torch.float8_e4m3fn, {"prompt": "cat", "num_inference_steps": 2}
WAN = {
    r"condition_embedder.(time|text)_embedder.linear_(\d)": lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "norm2": "norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "net.0.proj": "0",
    "net.2": "2",
}
SD3 = {
    "pos_embed.pos_embed": "pos_embed",
    "pos_embed.proj": "x_embedder.proj",
    "transformer_blocks": "joint_blocks",
    r"time_text_embed.(\w+)_embedder.linear_(\d)": lambda m: (
        f"{'y' if m[1] == 'text' else 't'}_embedder.mlp.{2 * int(m[2]) - 2}"
    ),
    "attn.to_out.0": "x_block.attn.proj",
    "attn.to_add_out": "context_block.attn.proj",
    "attn.to_": "x_block.attn.",
    r"attn.add_(.)_proj": r"context_block.attn.\1",
    r"ff\.": "x_block.mlp.",
    "ff_context": "context_block.mlp",
    "net.0.proj": "fc1",
    "net.2": "fc2",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
ANIMA = {
    "time_embed.t_embedder": "t_embedder.1",
    "time_embed.norm": "t_embedding_norm",
    "transformer_": "",
    r"norm([123]).linear_": lambda m: f"adaln_modulation_{('self_attn', 'cross_attn', 'mlp')[int(m[1]) - 1]}.",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "output_proj",
    r"to_(.)": r"\1_proj",
    r"norm_([qk])\.": r"\1_norm.",
    "ff.net.0.proj": "mlp.layer1",
    "ff.net.2": "mlp.layer2",
    "patch_embed.proj": "x_embedder.proj.1",
    "norm_out.linear_": "final_layer.adaln_modulation.",
    "proj_out": "final_layer.linear",
}
WAN_VAE = {
    "^quant_conv": "conv1",
    "^post_quant_conv": "conv2",
    r"(resnets.\d|down_blocks.\d+).conv(\d)": lambda m: f"{m[1]}.residual.{4 * int(m[2]) - 2}",
    r"\.norm(\d)": lambda m: f".residual.{3 * int(m[1]) - 3}",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "conv_shortcut": "shortcut",
    r"mid_block.resnets.(\d)": lambda m: f"middle.{2 * int(m[1])}",
    "mid_block.attentions.0": "middle.1",
    r"up_blocks.(\d).(resnets|upsamplers).(\d)": lambda m: (
        f"upsamples.{4 * int(m[1]) + (int(m[3]) if m[2] == 'resnets' else 3)}"
    ),
    "down_blocks": "downsamples",
}


def rebuilt(part, **config):
    return type(part).from_config(part.config, **config).eval()


@pytest.fixture
def family():
    return "sd3"


@pytest.fixture
def weights(pipe):
    """Save an SD 3 that is wide enough for GGUF as `base`, and return weights under its original, joined names."""
    pipe.transformer = rebuilt(pipe.transformer, attention_head_dim=32, caption_projection_dim=64)
    pipe.save_pretrained("base")
    tune(pipe.transformer)
    weights = renamed(pipe.transformer, "", SD3)
    for key in [key for key in weights if ".attn.q." in key]:
        weights[key.replace(".q.", ".qkv.")] = torch.cat([weights.pop(key.replace(".q.", f".{x}.")) for x in "qkv"])
    return weights


def write_fp8(path, weights, scaled=True):
    """Return the numbers that the file stands for."""
    stored, meant = dict(weights), dict(weights)
    for key, weight in weights.items():
        scale = weight.abs().amax(1, keepdim=True) / 448 if scaled and weight.ndim == 2 else None
        if scale is not None:
            stored |= {key: (weight / scale).to(FP8), key.replace(".weight", ".weight_scale"): scale}
            meant[key] = stored[key].float() * scale
        elif not scaled:
            stored[key], meant[key] = weight.to(FP8), weight.to(FP8).float()
    save_file(stored, path)
    return meant


def write(form, weights):
    """Write a packed file, and what it means as wide.safetensors."""
    path = "packed.safetensors" if "fp8" in form else "packed.gguf"
    meant = write_fp8(path, weights, "scaled" in form) if "fp8" in form else write_gguf(path, weights, form, "sd3")
    save_file(meant, "wide.safetensors")
    return path


def write_lora(**more):
    keys = {"lora_A.weight": torch.randn(2, 64), "lora_B.weight": torch.randn(192, 2), "diff_b": torch.randn(192)}
    keys = {f"joint_blocks.0.x_block.attn.qkv.{key}": value / 4 for key, value in (more or keys).items()}
    save_file(keys, "lora.safetensors")


def size_of(part):
    return sum(tensor.nbytes for tensor in part.parameters())


@pytest.mark.parametrize("form", ["Q8_0", "Q4_0", "Q5_1", "fp8", "scaled fp8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_joined_and_swapped_layers_stay_packed(weights, form, dtype):
    packed, wide = (
        load(path, "--base", "base", "--dtype", dtype) for path in (write(form, weights), "wide.safetensors")
    )
    assert packed.transformer.dtype == getattr(torch, dtype)
    assert unpack_all(packed) >= sum(type(layer) is torch.nn.Linear for layer in wide.transformer.modules()) - 2
    assert_equal(packed, wide, 0 if "fp8" in form else 1e-3 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize(
    ("form", "more"),
    [
        ("Q8_0", ""),
        ("scaled fp8", ""),
        ("Q8_0", "--offload sequential"),
        ("fp8", "--offload block"),
        pytest.param("Q4_0", "--offload block", marks=pytest.mark.slow),
        pytest.param("Q4_0", "--offload model", marks=pytest.mark.slow),
        pytest.param("scaled fp8", "--offload sequential", marks=pytest.mark.slow),
        pytest.param("scaled fp8", "--offload model", marks=pytest.mark.slow),
    ],
)
def test_a_packed_file_with_a_lora_runs_on_engines(weights, capsys, form, more):
    write_lora()
    stepfold(f"generate {write(form, weights)} --base base --lora lora.safetensors --prompt cat --steps 2 {more}")
    printed = capsys.readouterr()
    assert same(
        "seed-0.png", original(load("wide.safetensors", "--base", "base", "--lora", "lora.safetensors"), 0, **CAT)
    )
    assert "packed layer" not in printed.err and on_engines(printed.out)


@pytest.mark.parametrize("form", ["Q8_0", "scaled fp8"])
def test_only_the_layers_whose_whole_weights_change_are_widened(weights, capsys, form):
    write_lora(lokr_w1=torch.randn(4, 4), lokr_w2=torch.randn(48, 16))
    paths = write(form, weights), "wide.safetensors"
    packed, wide = (load(path, "--base", "base", "--lora", "lora.safetensors") for path in paths)
    assert "3 packed layers take --dtype's memory" in capsys.readouterr().err
    assert size_of(packed.transformer) < 0.6 * size_of(wide.transformer) and unpack_all(packed)
    assert_equal(packed, wide, 1e-3)


def test_another_backend_gets_ordinary_weights(weights):
    assert not unpack_all(load(write("fp8", weights), "--base", "base", "--backend", "onnxruntime"))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_converter_does_gives_the_same_numbers(seed):
    torch.manual_seed(seed)
    rows = 2 * int(torch.randint(2, 9, ()))
    one = Packed(torch.randn(rows, 6).to(FP8).view(torch.int8), FP8, 6, torch.float32, torch.rand(rows, 2), 4)
    other = Packed(one.rows, FP8, 6, torch.float32)
    changes = {
        True: [lambda x, _: torch.cat(x.chunk(2)[::-1]), lambda x, _: x[1::2], lambda x, _: x.split([1, rows - 1])[1]],
        False: [lambda x, y: torch.cat([x, y]), lambda x, _: x.chunk(2, 1)[1], lambda x, _: x[:, 1:], lambda x, _: x.T],
    }
    for stays, listed in changes.items():
        for change in listed:
            result = change(one, other)
            assert isinstance(result, Packed) == stays and torch.equal(result, change(one.widened(), other.widened()))


@pytest.mark.parametrize("family", ["wan_video"])
def test_wans_two_denoisers_with_k_types_lost_axes_and_loras(pipe, capsys):
    first, second = (rebuilt(pipe.transformer, ffn_dim=256, attention_head_dim=16) for _ in range(2))
    parts = {"transformer": first, "transformer_2": second, "boundary_ratio": 0.9}
    (pipe := diffusers.WanPipeline(**pipe.components | parts)).save_pretrained("base")
    for path, part, form in (("high.gguf", first, "Q4_K"), ("low.gguf", second, "Q8_0")):
        weights = renamed(part, "model.diffusion_model.", WAN)
        stored = {key: value.flatten(0, 1) if value.ndim in (3, 5) else value for key, value in weights.items()}
        for parameter, value in zip(part.state_dict().values(), write_gguf(path, stored, form).values(), strict=True):
            parameter.copy_(value.reshape(parameter.shape))
    loaded = load("high.gguf", "--base", "base", "--low-noise", "low.gguf")
    assert loaded.transformer.blocks[0].ffn.net[2].weight.quant_type.name == "Q4_K" and unpack_all(loaded) > 20
    assert_equal(loaded, pipe, 1e-3)

    save_file(
        {f"diffusion_model.blocks.0.self_attn.q.lora_{x}.weight": torch.ones(32, 32) for x in "AB"}, "a.safetensors"
    )
    loaded = load("high.gguf", "--base", "base", "--low-noise-lora", "a.safetensors")
    assert [hasattr(part, "peft_config") for part in (loaded.transformer, loaded.transformer_2)] == [False, True]
    assert "--low-noise replaces" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["sd15"])
def test_weights_that_were_stored_in_another_shape(folder, pipe):
    pipe.unet.load_state_dict(write_gguf("unet.gguf", pipe.unet.state_dict(), architecture="sd1", fold=True))
    loaded = load("unet.gguf", "--base", folder)
    assert unpack_all(loaded)
    assert_equal(loaded, pipe, 1e-3)


def test_a_lora_of_anima_as_kohyas_scripts_name_it():
    pipe, _ = PIPELINES["anima"]()
    layers, found = Layers(pipe), 0
    for part, prefix, renames in (("transformer", "", ANIMA), ("text_conditioner", "llm_adapter.", {})):
        module = getattr(pipe, part)
        for (key, weight), name in zip(module.state_dict().items(), renamed(module, prefix, renames), strict=True):
            if weight.ndim == 2 and "blocks" in key:
                patch = Patch("lora_unet_" + name.removesuffix(".weight").replace(".", "_"))
                ((layer, _),) = layers.find(patch, len(weight))
                found += (layer.part, f"{layer.name}.weight") == (part, key)
    assert found == 2 * 16 + 10


def test_a_gguf_file_that_cannot_be_meant(weights, saved):
    content = Path(write("Q8_0", weights)).read_bytes()
    for length in (0, 3, 20, 500, len(content) // 2, len(content) - 40):
        Path("cut.gguf").write_bytes(content[:length])
        assert "download it again" in refusal("cut.gguf", "--base", "base")
    assert "says that it is a 'sd3' model" in refusal("packed.gguf", "--base", saved("wan_video"))
    assert "LoRA's .safetensors" in refusal("base", "--lora", "packed.gguf")
    assert "no such file" in refusal("absent.gguf")
    write_gguf("new.gguf", {"layers.0.weight": torch.ones(4, 32)})
    assert "cannot be guessed; give --base" in refusal("new.gguf")
    assert "no second denoiser" in refusal("base", "--low-noise", "packed.gguf")
    assert "holds no part" in refusal("base", "--vae", "packed.gguf")
    write_gguf("rare.gguf", weights, "MXFP4")
    assert "quantised to MXFP4" in refusal("rare.gguf", "--base", "base")
    write_gguf(
        "chat.gguf", {"token_embd.weight": torch.ones(4, 32), "output_norm.weight": torch.ones(32)}, "Q8_0", "llama"
    )
    assert "is a language model" in refusal("chat.gguf")
    assert "T5, UMT5 and Qwen3" in refusal("base", "--text-encoder", "chat.gguf")


@pytest.mark.parametrize("form", ["Q8_0", "fp8"])
def test_a_t5_from_its_own_file_stays_packed(folder, pipe, form):
    tune(encoder := pipe.text_encoder_3)
    weights = {key: value.clone() for key, value in encoder.state_dict().items() if "embed_tokens" not in key}
    if form == "fp8":
        meant = write_fp8(path := "t5.safetensors", weights, scaled=False)
    else:
        table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 1)
        named = {table.get_name(key, [".weight"]): value for key, value in weights.items()}
        meant = write_gguf(path := "t5.gguf", named, architecture="t5encoder")
    encoder.load_state_dict(dict(zip(weights, meant.values(), strict=True)), strict=False)
    loaded, words = load(folder, "--text-encoder", path), torch.tensor([[4, 9, 7]])
    torch.testing.assert_close(loaded.text_encoder_3(words)[0], encoder(words)[0], rtol=0, atol=5e-3)
    assert unpack_all(loaded) >= 6


@pytest.mark.parametrize("family", ["anima"])
@pytest.mark.parametrize("prefix", ["net.", "model.diffusion_model."])
def test_animas_three_files(tmp_path, monkeypatch, capsys, family, prefix):
    monkeypatch.chdir(tmp_path)
    pipe, _ = PIPELINES[family]()
    pipe.update_components(vae=rebuilt(pipe.vae, num_res_blocks=2, dim_mult=[1, 2, 4, 4]))
    pipe.save_pretrained("base")
    for path in Path("base").glob("*/*.safetensors"):
        path.unlink()
    save_file(
        renamed(pipe.transformer, prefix, ANIMA) | renamed(pipe.text_conditioner, f"{prefix}llm_adapter.", {}),
        "anima.safetensors",
    )
    save_file(renamed(pipe.text_encoder, "model.", {}), "qwen.safetensors")
    save_file(renamed(pipe.vae, "", WAN_VAE), "vae.safetensors")
    words = "anima.safetensors --text-encoder qwen.safetensors --vae vae.safetensors"
    assert "is not a whole model" in refusal("anima.safetensors", "--base", "base")
    if prefix == "net.":
        stepfold(f"generate {words} --base base --prompt cat --steps 2 --width 32 --height 32")
        assert on_engines(capsys.readouterr().out) and same("seed-0.png", original(pipe, 0, **CAT, width=32, height=32))
    else:
        monkeypatch.setattr("stepfold.cli.weights.checkpoint._ANIMA", "base")
        assert_equal(load(*words.split()), pipe)


@pytest.mark.parametrize(
    "library", ["nf4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torchao", "quanto"))]
)
def test_a_quantised_folder_loads_or_names_its_library(weights, monkeypatch, capsys, library):
    if library == "torchao":
        config = diffusers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    elif library == "quanto":
        config = diffusers.QuantoConfig("int8")
    else:
        narrow = ["text_embedder", "context_embedder", "proj_out"]  # for its kernel on processors with bf16
        config = diffusers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=narrow
        )
    with bitsandbytes_anywhere():
        part = diffusers.SD3Transformer2DModel.from_pretrained(
            "base/transformer", quantization_config=config, dtype=torch.float32
        )
    (pipe := diffusers.DiffusionPipeline.from_pretrained("base", transformer=part)).save_pretrained("model")
    stepfold("generate model --prompt cat --steps 2")
    assert same("seed-0.png", original(pipe, 0, **CAT)) and stage_rows(capsys.readouterr().out)["transformer"][1]
    write_lora()
    assert not same("seed-0.png", model("model --lora lora.safetensors --offload model").make("cat", 0).pictures[0])
    monkeypatch.setattr("stepfold.cli.weights.folder.find_spec", lambda _: None)
    with pytest.raises(UnavailableError, match=f"pip install (bitsandbytes|.*{library})"):
        load("model")
