"""Join the weights that a checkpoint stores in fp8 with their scales."""

import json
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from stepfold.cli.sources import Source
from stepfold.cli.weights.packed import Packed
from stepfold.errors import UsageError

SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")  # Each is a factor, whatever its name says.
# These say how to round activations, or only that there are scales. Activations stay wide.
_NOTES = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
_NARROW = (torch.float8_e4m3fn, torch.float8_e5m2)
_EMBEDDING = re.compile(r"\b(shared|embed_tokens)\.")
_BLOCK = 128
_REMEDY = "give its GGUF, fp8, fp16 or bf16 file, or a quantised diffusers folder"


def apply_scales(state: dict[str, Tensor], header: Mapping[str, str], source: Source, dtype: torch.dtype) -> None:
    formats = {key: json.loads(bytes(value.tolist())) for key, value in state.items() if key.endswith(".comfy_quant")}
    formats |= json.loads(header.get("_quantization_metadata", "{}")).get("layers", {})
    for layer, entry in formats.items():
        if not (name := entry if isinstance(entry, str) else entry["format"]).startswith("float8_"):
            raise UsageError(f"{source} is quantised to {name!r} (in {layer!r}), which cannot be read; {_REMEDY}")
    for key, tensor in state.items():
        if key.endswith(".weight") and not tensor.is_floating_point():
            raise UsageError(f"{source} is quantised to {tensor.dtype} (in {key!r}), which cannot be read; {_REMEDY}")
    for key in list(state):
        layer, _, ending = key.rpartition(".")
        if ending in _NOTES:
            del state[key]
        elif ending in SCALES and (name := f"{layer}.weight") in state:
            if (weight := _scaled(state[name], state.pop(key), dtype)) is None:
                raise UsageError(f"{source} has a scale that does not fit its weight ({key!r}); {_REMEDY}")
            state[name] = weight
    # Scaling stretches a weight over all of fp8's range. Only T5's embedding is that large by itself.
    for key, tensor in state.items():
        if tensor.dtype in _NARROW and tensor.numel() and not _EMBEDDING.search(key):
            largest = (tensor.view(torch.uint8) & 127).max().view(tensor.dtype).item()
            if largest >= torch.finfo(tensor.dtype).max / 2:
                raise UsageError(f"{source} lacks the scale of its fp8 weight {key!r}; download it again")
        if tensor.dtype in _NARROW and tensor.ndim == 2:
            state[key] = Packed(tensor.view(torch.int8), tensor.dtype, tensor.shape[1], dtype)


def _scaled(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Take a scale for the whole weight, for each of its rows or columns, or for each block."""
    if not scale.is_floating_point():
        return None
    if scale.numel() == 1 or (scale.numel() == len(scale) == len(weight)):
        scale = scale.reshape(-1, *[1] * (weight.ndim - 1))
    if scale.ndim != weight.ndim:
        return None
    scale, stays_packed = scale.float(), weight.dtype in _NARROW and weight.ndim == 2
    for axis, (blocks, side) in enumerate(zip(scale.shape, weight.shape, strict=True)):
        block = _BLOCK if blocks == -(-side // _BLOCK) else side // blocks
        if block * blocks < side:
            return None
        if stays_packed and axis == 1:
            return Packed(weight.view(torch.int8), weight.dtype, side, dtype, scale, block if blocks > 1 else 1)
        scale = scale.repeat_interleave(block, axis).narrow(axis, 0, side)
    return (weight.float() * scale).to(dtype)
