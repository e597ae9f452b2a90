"""Widen the weights that a checkpoint stores in fp8 beside their scales."""

import json
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from stepfold.cli.sources import Source
from stepfold.errors import UsageError

SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")  # Each is a factor, whatever its name says.
# These say how to round activations, or only that there are scales. Wide weights need neither.
_NOTES = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
_NARROW = (torch.float8_e4m3fn, torch.float8_e5m2)
_EMBEDDING = re.compile(r"\b(shared|embed_tokens)\.")
_BLOCK = 128
_REMEDY = "give its fp8, fp16 or bf16 file"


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
            if (scale := _spread(state.pop(key), state[name].shape)) is None:
                raise UsageError(f"{source} has a scale that does not fit its weight ({key!r}); {_REMEDY}")
            state[name] = (state[name].float() * scale).to(dtype)
    # Scaling stretches a weight over all of fp8's range. Only T5's embedding is that large by itself.
    for key, tensor in state.items():
        if tensor.dtype in _NARROW and tensor.numel() and not _EMBEDDING.search(key):
            largest = (tensor.view(torch.uint8) & 127).max().view(tensor.dtype).item()
            if largest >= torch.finfo(tensor.dtype).max / 2:
                raise UsageError(f"{source} lacks the scale of its fp8 weight {key!r}; download it again")


def _spread(scale: Tensor, shape: torch.Size) -> Tensor | None:
    """Take a scale for the whole weight, for each of its rows or columns, or for each block."""
    if not scale.is_floating_point():
        return None
    if scale.numel() == 1 or (scale.numel() == len(scale) == shape[0]):
        return scale.float().reshape(-1, *[1] * (len(shape) - 1))
    if scale.ndim != len(shape):
        return None
    scale = scale.float()
    for axis, (blocks, side) in enumerate(zip(scale.shape, shape, strict=True)):
        block = _BLOCK if blocks == -(-side // _BLOCK) else side // blocks
        if block * blocks < side:
            return None
        scale = scale.repeat_interleave(block, axis).narrow(axis, 0, side)
    return scale
