"""Read a LoRA file, or one of its relatives, as a patch for each layer that it names."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from diffusers.models.model_loading_utils import load_state_dict
from huggingface_hub import hf_hub_download, list_repo_files
from peft.utils.other import get_pattern_key
from torch import Tensor

from stepfold.cli.sources import WEIGHT_SUFFIXES, Source
from stepfold.cli.weights.ledger import Ledger
from stepfold.errors import UsageError

# How the trainers spell each tensor of a patch, after the layer's name.
_ENDINGS = {
    "down": r"\.lora_A(\.\w+)?\.weight|\.lora_A|(\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)down\.weight",
    "up": r"\.lora_B(\.\w+)?\.weight|\.lora_B|(\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)up\.weight",
    "up_bias": r"\.lora_B(\.\w+)?\.bias",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.alpha",
    "magnitude": r"\.dora_scale|\.magnitude|\.lora_magnitude_vector(\.\w+)*",
    "diff": r"\.diff|\.w_norm",
    "whole": r"\.set_weight|(?<=_norm)\.scale|(?:(?<=\.norm_[qk])|(?<=\.norm_added_[qk]))\.weight",
    "diff_bias": r"\.diff_b|\.b_norm",
    "lycoris": r"\.(lokr|hada)_(w[12](_[ab])?|t[12])",
}
_KEY = re.compile("(?P<layer>.+?)(?:" + "|".join(f"(?P<{role}>{text})" for role, text in _ENDINGS.items()) + ")")
_PEFT_CONFIG, _HEADER_CONFIG = "adapter_config.json", "lora_adapter_metadata"
_USUAL_NAMES = ("pytorch_lora_weights", "adapter_model")


@dataclass
class Patch:
    """LoRA: up @ down. LoKr: kron(w1, w2). LoHa: w1 * w2. Each w may itself be a product."""

    layer: str  # as the file names it
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by role
    keys: dict[str, str] = field(default_factory=dict)  # likewise
    stated_scale: float = 1.0  # by a config, for a patch with no alpha of its own

    @property
    def is_low_rank(self) -> bool:
        """Tell whether its change of the weight is a plain LoRA."""
        return self.tensors.keys() - {"alpha", "diff_bias", "up_bias"} == {"up", "down"}

    @property
    def rank(self) -> int | None:
        """A LoKr of two whole matrices has none."""
        roles = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
        return next((len(self.tensors[role]) for role in roles if role in self.tensors), None)

    @property
    def scale(self) -> float:
        return self.tensors["alpha"].item() / self.rank if self.rank and "alpha" in self.tensors else self.stated_scale

    def delta(self, device: str | torch.device) -> Tensor | None:
        """Return the change of the layer's weight, or with `whole` its new value. A KeyError names a missing role."""
        found = {role: tensor.to(device, torch.float32) for role, tensor in self.tensors.items()}

        def factor(family: str, number: int) -> Tensor:
            if (name := f"{family}_w{number}") in found:
                return found[name]
            if (core := found.get(f"{family}_t{number}")) is not None:  # Tucker's form, for convolutions
                return torch.einsum("ij...,io,jc->oc...", core, found[f"{name}_a"], found[f"{name}_b"]).flatten(1)
            return found[f"{name}_a"] @ found[f"{name}_b"].flatten(1)

        terms = [found[role].reshape(len(found[role]), -1) for role in ("diff", "whole") if role in found]
        if found.keys() & {"up", "down", "mid"}:
            down = found["down"]
            if "mid" in found:
                down = torch.einsum("ij...,jc->ic...", found["mid"], down.flatten(1))
            terms.append(self.scale * found["up"].flatten(1) @ down.flatten(1))
        if any(role.startswith("lokr") for role in found):
            terms.append(self.scale * torch.kron(*(factor("lokr", i).flatten(1).contiguous() for i in (1, 2))))
        if any(role.startswith("hada") for role in found):
            terms.append(self.scale * factor("hada", 1).flatten(1) * factor("hada", 2).flatten(1))
        return sum(terms[1:], terms[0]) if terms else None

    def bias(self) -> Tensor | None:
        factors = {"diff_bias": 1.0, "up_bias": self.scale}
        terms = [factor * self.tensors[role].float() for role, factor in factors.items() if role in self.tensors]
        return sum(terms[1:], terms[0]) if terms else None


@dataclass
class Adapter:
    ledger: Ledger
    patches: list[Patch]
    shapes: dict[str, tuple[int, int | None]]  # each layer's outputs and, unless only its bias changes, its inputs
    unknown: list[str]  # keys

    @classmethod
    def read(cls, ledger: Ledger) -> "Adapter":
        path, config = _locate(ledger.source)
        state = load_state_dict(str(path))
        config = json.loads(state.metadata.get(_HEADER_CONFIG, "{}")) or config
        patches, unknown, shapes = dict[str, Patch](), list[str](), dict[str, tuple[int, int | None]]()
        for key, tensor in state.items():
            if not (match := _KEY.fullmatch(key)):
                unknown.append(key)
                continue
            role = next(role for role in _ENDINGS if match[role])
            role = match[role][1:] if role == "lycoris" else role
            patch = patches.setdefault(match["layer"], Patch(match["layer"]))
            if role in patch.keys:
                unknown.append(key)
            else:
                patch.tensors[role], patch.keys[role] = torch.as_tensor(tensor), key
        for layer, patch in patches.items():
            patch.stated_scale = _stated_scale(config, patch)
            try:
                delta, bias = patch.delta("meta"), patch.bias()
            except KeyError as error:
                raise UsageError(f"{ledger.source} lacks {error} for {layer!r}; download it again") from error
            if delta is not None:
                shapes[layer] = len(delta), delta.shape[1]
            elif bias is not None and "magnitude" not in patch.tensors:
                shapes[layer] = len(bias), None
            else:
                unknown += patch.keys.values()
        return cls(ledger, [patches[layer] for layer in shapes], shapes, unknown)


def _stated_scale(config: dict[str, Any], patch: Patch) -> float:
    """Read a peft config. diffusers puts a part's name before each of its settings."""
    part, _, layer = patch.layer.partition(".")
    settings = {key.removeprefix(f"{part}."): value for key, value in config.items()}

    def setting(patterns: str, usual: float) -> float:
        values = settings.get(patterns) or {}
        return float(values.get(get_pattern_key([*values], layer.removeprefix("model.")), usual))

    rank = patch.rank or setting("rank_pattern", settings.get("r", 1))
    alpha = setting("alpha_pattern", settings.get("lora_alpha", settings.get("alpha", rank)))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _locate(source: Source) -> tuple[Path, dict[str, Any]]:
    """Return the file of weights, and the config that peft wrote beside it, if any."""
    folder = source.path and (source.path.parent if source.is_file else source.path)
    names = sorted(path.name for path in folder.iterdir()) if folder else list_repo_files(source.name)

    def fetch(name: str) -> Path:
        return folder / name if folder else Path(hf_hub_download(source.name, name))

    files = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    files = [name for name in files if name.endswith(".safetensors")] or files
    files = [name for name in files if name.rpartition(".")[0] in _USUAL_NAMES] or files
    if source.path and source.is_file:
        files = [source.path.name]
    if len(files) != 1:
        held = f"several files of weights ({', '.join(map(repr, files[:3]))})" if files else "no file of weights"
        raise UsageError(f"{source} has {held}; give the path of the one to use")
    has_config = _PEFT_CONFIG in names and files[0].startswith("adapter_model.")
    return fetch(files[0]), json.loads(fetch(_PEFT_CONFIG).read_bytes()) if has_config else {}


def split_key(key: str) -> tuple[str, bool]:
    """Return the layer that a LoRA's key names, and whether the key is its up matrix."""
    match = _KEY.fullmatch(key)
    return (match["layer"], bool(match["up"])) if match else (key, False)
