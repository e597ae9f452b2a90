"""Write tiny models as other programs name their weights, and load files as the command does."""

import re

import gguf
import numpy as np
import pytest
import torch

from stepfold.cli.loading import load_pipeline
from stepfold.cli.parser import make_parser
from stepfold.cli.recipe import Recipe
from stepfold.cli.weights.packed import unpack
from stepfold.errors import UsageError

CLIP = {"^(text_model.)?(?!text_projection)": "text_model."}


def original_layout(pipe):
    """Return the tiny model's weights under the names that Stable Diffusion's own checkpoints use."""
    blocks = {
        r"down_blocks.(\d).resnets.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.0",
        "down_blocks.0.attentions.0": "input_blocks.1.1",
        "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
        r"up_blocks.(\d).resnets.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0",
        r"up_blocks.1.attentions.(\d)": lambda m: f"output_blocks.{2 + int(m[1])}.1",
        "up_blocks.0.upsamplers.0": "output_blocks.1.1",
        r"mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        "mid_block.attentions.0": "middle_block.1",
        r"time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    }
    unet = blocks | {"^conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "^conv_out": "out.2"}
    layers = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
    unet |= {rf"(?<!transformer_blocks.0)\.{name}": f".{new}" for name, new in layers.items()}
    unet |= {r"add_embedding.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"}
    unet |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
    vae = {
        r"down_blocks.(\d).resnets": r"down.\1.block",
        "down_blocks.0.downsamplers.0": "down.0.downsample",
        r"up_blocks.(\d).resnets": lambda m: f"up.{1 - int(m[1])}.block",
        "up_blocks.0.upsamplers.0": "up.1.upsample",
        r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        "mid_block.attentions.0": "mid.attn_1",
    }
    vae |= {"group_norm": "norm", "to_out.0": "proj_out", "to_([qkv])": r"\1", "conv_norm_out": "norm_out"}
    weights = renamed(pipe.unet, "model.diffusion_model.", unet) | renamed(pipe.vae, "first_stage_model.", vae)
    if not hasattr(pipe, "text_encoder_2"):
        return weights | renamed(pipe.text_encoder, "cond_stage_model.transformer.", CLIP)
    weights |= renamed(pipe.text_encoder, "conditioner.embedders.0.transformer.", CLIP)
    return weights | open_clip(pipe.text_encoder_2, "conditioner.embedders.1.model.")


def renamed(module, prefix, renames):
    weights = {}
    for key, value in module.state_dict().items():
        for pattern, new in renames.items():
            key = re.sub(pattern, new, key)
        weights[prefix + key] = value.clone()
    return weights


def open_clip(encoder, prefix):
    names = {"^text_model.": "", "encoder.layers": "transformer.resblocks", "final_layer_norm": "ln_final"}
    names |= {"layer_norm": "ln_", "fc1": "c_fc", "fc2": "c_proj", "self_attn": "attn"}
    names |= {"embeddings.token": "token", "embeddings.position_embedding.weight": "positional_embedding"}
    weights = renamed(encoder, prefix, names)
    for key in [key for key in weights if ".q_proj." in key]:
        joined = torch.cat([weights.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"])
        weights[key.replace("q_proj.", "in_proj_")] = joined
    weights[prefix + "text_projection"] = weights.pop(prefix + "text_projection.weight").T.contiguous()
    return weights | {prefix + "logit_scale": torch.tensor(4.6)}


def write_gguf(path, weights, form="Q8_0", architecture="wan", fold=False):
    """Quantise what can be, and return the numbers that the file stands for. `fold` stores all in rows of 256."""
    writer, meant = gguf.GGUFWriter(path, architecture), {}
    for key, weight in weights.items():
        values, kind = weight.float().numpy(), gguf.GGMLQuantizationType[form]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        if fold and values.ndim > 1 and values.size % 256 == 0:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(values.shape))
            values = values.reshape(-1, 256)
        if values.ndim != 2 or values.shape[1] % block:
            kind = gguf.GGMLQuantizationType[("F32", "BF16", "F16")[min(values.ndim, 3) - 1]]
        if kind.name == "Q4_K":  # The package cannot write it. Any bytes will do, after two small scales.
            data = np.random.default_rng(0).integers(0, 256, (values.size // block, size), np.uint8)
            data[:, :4] = np.float16([2**-12, 2**-9]).view(np.uint8)
            data = data.reshape(len(values), -1)
        else:
            data = gguf.quantize(values, kind)
        writer.add_tensor(key, data, raw_dtype=kind)
        meant[key] = torch.tensor(gguf.dequantize(data, kind)).reshape(weight.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def modules(pipe):
    return {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}


def tune(*parts):
    for part in parts:
        for parameter in part.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


def assert_equal(loaded, pipe, within=0):
    assert modules(loaded).keys() == modules(pipe).keys()
    for name, part in modules(pipe).items():
        torch.testing.assert_close(modules(loaded)[name].state_dict(), part.state_dict(), rtol=within, atol=within)
        assert not modules(loaded)[name].training


def unpack_all(pipe):
    """Return how many layers were packed."""
    return sum(unpack(layer) for part in modules(pipe).values() for layer in part.modules())


def load(*words):
    """Return the pipeline that the command would run."""
    return load_pipeline(Recipe.parse(make_parser().parse_args(["generate", *map(str, words)])))


def refusal(*words):
    with pytest.raises(UsageError) as caught:
        load(*words)
    assert "\n" not in str(caught.value)
    return str(caught.value)
