"""Find the layers of a pipeline that a name in a LoRA file stands for."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfold.cli.weights.adapter import Patch, split_key

_DENOISER = "lora_unet|lora_transformer|lycoris|unet|transformer|model_diffusion_model|diffusion_model"
_ENCODERS = {
    "text_encoder": "lora_te|lora_te1|te|te1|text_encoders_clip_l_transformer",
    "text_encoder_2": "lora_te2|te2|text_encoders_clip_g_transformer",
    "text_encoder_3": "lora_te3|te3|text_encoders_t5xxl_transformer",
    "text_conditioner": "lora_unet_llm_adapter",
}
# Where versions of the libraries differ, once dots are underscores.
_RESPELLINGS = {
    r"(?<![a-z])(base_model_model|text_model|processor|orig_mod)_+": "",
    r"self_attn_to_(q|k|v|out)$": r"self_attn_\1_proj",
    r"to_out_0$": "to_out",
    r"all_(x_embedder|final_layer)_2-1": r"\1",
}

_QKV, _ADDED = ["to_q", "to_k", "to_v"], ["add_q_proj", "add_k_proj", "add_v_proj"]
_JOINT, _DOUBLE, _SINGLE = r"joint_blocks_(\d+)_", r"double_blocks_(\d+)_", r"single_blocks_(\d+)_"
# What diffusers' converters lack: SD 3's original names, some of Flux's, and Anima's as kohya's scripts write them.
# Rows go to a block's layers in this order.
_ORIGINALS = {
    _JOINT + "x_block_(attn2?)_qkv": [rf"\2_{name}" for name in _QKV],
    _JOINT + "x_block_(attn2?)_proj": [r"\2_to_out"],
    _JOINT + "x_block_mlp_fc1": ["ff_net_0_proj"],
    _JOINT + "x_block_mlp_fc2": ["ff_net_2"],
    _JOINT + "x_block_adaLN_modulation_1": ["norm1_linear"],
    _JOINT + "context_block_attn_qkv": [f"attn_{name}" for name in _ADDED],
    _JOINT + "context_block_attn_proj": ["attn_to_add_out"],
    _JOINT + "context_block_mlp_fc1": ["ff_context_net_0_proj"],
    _JOINT + "context_block_mlp_fc2": ["ff_context_net_2"],
    _JOINT + "context_block_adaLN_modulation_1": ["norm1_context_linear"],
    _DOUBLE + "img_attn_norm_(q|k)(?:uery|ey)_norm": [r"attn_norm_\2"],
    _DOUBLE + "txt_attn_norm_(q|k)(?:uery|ey)_norm": [r"attn_norm_added_\2"],
    _SINGLE + "norm_(q|k)(?:uery|ey)_norm": [r"attn_norm_\2"],
    _SINGLE + "linear1": [*(f"attn_{name}" for name in _QKV), "proj_mlp"],
    r"blocks_(\d+)_self_attn_([qkv])_proj": [r"attn1_to_\2"],
    r"blocks_(\d+)_cross_attn_([qkv])_proj": [r"attn2_to_\2"],
    r"blocks_(\d+)_self_attn_output_proj": ["attn1_to_out"],
    r"blocks_(\d+)_cross_attn_output_proj": ["attn2_to_out"],
    r"blocks_(\d+)_mlp_layer1": ["ff_net_0_proj"],
    r"blocks_(\d+)_mlp_layer2": ["ff_net_2"],
    r"blocks_(\d+)_adaln_modulation_self_attn_([12])": [r"norm1_linear_\2"],
    r"blocks_(\d+)_adaln_modulation_cross_attn_([12])": [r"norm2_linear_\2"],
    r"blocks_(\d+)_adaln_modulation_mlp_([12])": [r"norm3_linear_\2"],
}


class Layer(NamedTuple):
    part: str
    name: str
    module: Any
    takes_peft: (
        bool  # A LoRA may be added to what it returns. torch's attention reads the weights instead of calling it.
    )

    @property
    def shape(self) -> torch.Size:
        """A quantised layer's weight has the shape of its bytes."""
        is_linear = isinstance(self.module, nn.Linear)
        return (
            torch.Size([self.module.out_features, self.module.in_features]) if is_linear else self.module.weight.shape
        )


class Place(NamedTuple):
    layer: Layer
    rows: Tensor | slice  # of the patch. One layer of the original model may be several here, as query, key and value.


class Layers:
    """Made before any LoRA is added, since that renames the layers."""

    def __init__(self, pipe: Any, only: str | None = None) -> None:
        """With `only`, that part is taken for the denoiser, and there is no other."""
        self._pipe, self._named = pipe, dict[str, Layer]()
        parts = {name: part for name, part in pipe.components.items() if isinstance(part, nn.Module)}
        parts = {only: parts[only]} if only else parts
        prefixes = {name: [name, *_ENCODERS.get(name, name).split("|")] for name in parts}
        prefixes[only or ("unet" if "unet" in parts else "transformer")] = [*_DENOISER.split("|"), ""]
        for name, part in parts.items():
            if name != "text_encoder_3" and "T5" in type(part).__name__:  # Trainers call T5 the third in any model.
                prefixes[name] += _ENCODERS["text_encoder_3"].split("|")
            for path, module in part.named_modules():
                if isinstance(getattr(module, "weight", None), Tensor):
                    layer, flat = Layer(name, path, module, _takes_peft(part, path)), _flatten(path)
                    self._named |= {f"{start}_{flat}".lstrip("_"): layer for start in prefixes[name]}

    def find(self, patch: Patch, rows: int) -> list[Place]:
        """Return places that take every row of the patch, or none."""
        if layer := self._named.get(_flatten(patch.layer)):
            return [Place(layer, slice(None))]
        core = re.sub(rf"^(base_model\.model|model\.diffusion_model|{_DENOISER})[._]", "", patch.layer)
        if places := self._listed(_flatten(core), rows):
            return places
        for converted in self._conversions(patch, core, rows):
            ups = {name: value for key, value in converted.items() for name, is_up in [split_key(key)] if is_up}
            layers = [self._named.get(_flatten(name)) for name in ups]
            taken = [value.flatten().long() - 1 for value in ups.values()]
            if taken and all(layers) and torch.equal(torch.cat(taken).sort().values, torch.arange(rows)):
                return [Place(layer, part) for layer, part in zip(layers, taken, strict=True) if layer]
        return []

    def _listed(self, core: str, rows: int) -> list[Place]:
        block = "single_" * core.startswith("single") + r"transformer_blocks_\1_"
        for pattern, names in _ORIGINALS.items():
            if match := re.fullmatch(pattern, core):
                layers = list(filter(None, (self._named.get(match.expand(block + name)) for name in names)))
                if sum(sizes := [layer.shape[0] for layer in layers]) == rows:
                    # In SD 3's last block this layer gives only a shift and a scale, which diffusers has swapped.
                    is_swapped = "adaLN" in core and rows == 2 * layers[0].shape[1]
                    return list(map(Place, layers, torch.arange(rows).roll(is_swapped * rows // 2).split(sizes)))
        return []

    def _conversions(self, patch: Patch, core: str, rows: int) -> Iterator[dict[str, Tensor]]:
        """Ask diffusers to convert a LoRA of this one layer, whose up matrix holds the numbers of its rows."""
        core = re.sub(r"(output_blocks.\d+.)1(.conv)$", r"\g<1>2\2", core)  # The converter knows upsamplers only as 2.
        kohya = [f"lora_unet_{core.replace('.', '_')}.lora_{side}.weight" for side in ("up", "down")]
        spellings = [
            [patch.keys.get(side, f"{patch.layer}.lora_{side}.weight") for side in ("up", "down")],
            [f"diffusion_model.{core}.lora_{side}.weight" for side in "BA"],
            kohya,
        ]
        unet = {"unet_config": self._pipe.unet.config} if hasattr(self._pipe, "unet") else {}
        for up, down in spellings if hasattr(self._pipe, "lora_state_dict") else ():
            probe = {up: torch.arange(1.0, rows + 1)[:, None], down: torch.ones(1, 1)}
            if up.endswith(".lora_up.weight"):
                probe[up.replace("lora_up.weight", "alpha")] = torch.tensor(1.0)
            with contextlib.suppress(Exception):  # That is how converters answer a name that they do not know.
                result = self._pipe.lora_state_dict(probe, **unet)
                yield result[0] if isinstance(result, tuple) else result


def reads_its_layers(module: nn.Module) -> bool:
    """Tell whether a module hands its layers' weights to torch's attention, and never calls them."""
    return "multi_head_attention_forward" in getattr(getattr(module.forward, "__code__", None), "co_names", ())


def _takes_peft(part: nn.Module, path: str) -> bool:
    is_read = reads_its_layers(part.get_submodule(path.rpartition(".")[0]))
    return isinstance(part.get_submodule(path), nn.Linear | nn.Conv2d) and not is_read


def _flatten(name: str) -> str:
    name = name.replace(".", "_")
    for pattern, replacement in _RESPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
