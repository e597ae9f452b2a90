"""Read a GGUF file's tensors, as ComfyUI-GGUF's tools, stable-diffusion.cpp and llama.cpp write them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepfold.cli.sources import Source, open_gguf
from stepfold.cli.weights.packed import Packed
from stepfold.errors import UsageError, require

# llama.cpp changes the numbers of other families, or puts part of the model in a second file.
_ENCODERS = ("t5", "t5encoder", "qwen3")
_MOST_BLOCKS = 128


def read_gguf(source: Source, dtype: torch.dtype) -> tuple[dict[str, Tensor], str | None]:
    """Return the tensors, and the architecture that the file names."""
    reader, state = open_gguf(source), {}
    for tensor in reader.tensors:
        # The quantiser wants whole blocks in a row, so some weights are stored in another shape.
        stated = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = stated.contents() if stated else tensor.shape.tolist()[::-1]
        # A copy, since stepfold would hash NumPy's memory at every call.
        data, form = torch.tensor(tensor.data), tensor.tensor_type
        if form.name == "BF16":
            data = data.view(torch.bfloat16)
        elif data.dtype is torch.uint8:
            data = _packed(data, form, shape, dtype, source)
        state[tensor.name] = data if [*data.shape] == shape else data.reshape(shape)
    architecture = reader.get_field("general.architecture")
    return state, architecture and architecture.contents()


def _packed(data: Tensor, form: Any, shape: list[int], dtype: torch.dtype, source: Source) -> Tensor:
    from diffusers.quantizers.gguf.utils import GGML_QUANT_SIZES, SUPPORTED_GGUF_QUANT_TYPES

    if form not in SUPPORTED_GGUF_QUANT_TYPES:
        remedy = "give a file of Q8_0, Q5, Q4, IQ4 or a K type such as Q4_K_M"
        raise UsageError(f"{source} is quantised to {form.name}, which cannot be read; {remedy}")
    block, size = GGML_QUANT_SIZES[form]
    if len(shape) == 2 and shape[1] % block == 0:
        return Packed(data.reshape(shape[0], shape[1] // block * size), form, shape[1], dtype)
    return Packed(data.reshape(-1, size), form, block, dtype).widened(torch.float32)


def restore_axes(tensor: Tensor, shape: torch.Size) -> Tensor:
    """ggml has four axes, and does not tell those of length 1 from none."""
    found, wanted = ([side for side in sides if side != 1] for sides in (tensor.shape, shape))
    is_joined = len(shape) > 4 and tensor.numel() == shape.numel() and tensor.shape[-2:] == shape[-2:]
    return tensor.reshape(shape) if tensor.shape != shape and (found == wanted or is_joined) else tensor


def encoder_names(source: Source, architecture: str | None, wanted: Iterable[str]) -> dict[str, str]:
    """Return a text encoder's own names for its weights, by llama.cpp's."""
    if architecture not in _ENCODERS:
        remedy = "only those of T5, UMT5 and Qwen3 can be read, so give its .safetensors file"
        raise UsageError(f"{source} is a GGUF file of {architecture!r}; {remedy}")
    gguf, names = require("gguf"), dict[str, str]()
    family = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(family, _MOST_BLOCKS)
    for key in [*wanted, "lm_head.weight"]:
        for spelling in (key, f"model.{key}"):
            if name := table.get_name(spelling, (".weight", ".bias")):
                names.setdefault(name, key)
    return names
