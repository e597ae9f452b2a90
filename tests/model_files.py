"""Write tiny models as other programs name their weights, and load files as the command does."""

import re

import pytest
import torch

from stepfold.cli.loading import load_pipeline
from stepfold.cli.parser import make_parser
from stepfold.cli.recipe import Recipe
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


def load(*words):
    """Return the pipeline that the command would run."""
    return load_pipeline(Recipe.parse(make_parser().parse_args(["generate", *map(str, words)])))


def refusal(*words):
    with pytest.raises(UsageError) as caught:
        load(*words)
    assert "\n" not in str(caught.value)
    return str(caught.value)
