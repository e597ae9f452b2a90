"""Flux at its real widths, with one block of each kind or all of them, from a GGUF file of random weights or in fp8."""

import tempfile
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch

from benchmarks.workloads.flux import Flux


class PackedFlux(Flux):
    """The blocks' matrices are packed. The rest of the file is fp32."""

    kind: ClassVar[str]
    single_blocks = 1

    def create_transformer(self) -> Any:
        """Stand in until `build`, which would otherwise cast and perturb the packed bytes."""
        return diffusers.FluxTransformer2DModel(num_layers=0, num_single_layers=0, num_attention_heads=1)

    def build(self) -> Any:
        pipe = super().build()
        with torch.device("meta"):
            outline = super().create_transformer()
        pipe.transformer = self.packed(outline, self.settings.torch_dtype)
        return pipe.to(self.settings.device)

    @classmethod
    def packed(cls, outline: Any, dtype: torch.dtype) -> Any:
        """Return a transformer of the same shapes, from a file."""
        with tempfile.TemporaryDirectory() as folder:
            outline.save_config(folder)
            _write(outline, cls.kind, path := Path(folder, "flux.gguf"))
            packed = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
            return diffusers.FluxTransformer2DModel.from_single_file(
                str(path), config=folder, quantization_config=packed, dtype=dtype
            )


class FluxQ8(PackedFlux):
    name, kind = "flux-q8_0", "Q8_0"


class FluxQ4(PackedFlux):
    name, kind = "flux-q4_k", "Q4_K"


class FluxFp8(Flux):
    """diffusers' layerwise casting."""

    name = "flux-fp8"
    single_blocks = 1

    def build(self) -> Any:
        pipe = super().build()
        pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, self.settings.torch_dtype)
        torch.cuda.empty_cache()
        return pipe


def _write(outline: torch.nn.Module, kind: str, path: Path) -> None:
    import gguf

    writer, code, noise = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    size, nbytes = gguf.GGML_QUANT_SIZES[code]
    for name, tensor in outline.state_dict().items():
        spread = (3 * tensor.shape[-1]) ** -0.5  # as torch initialises a layer
        if tensor.ndim == 2 and "blocks" in name:
            blocks = noise.integers(256, size=(tensor.numel() // size, nbytes), dtype=np.uint8)
            _set_scales(blocks, kind, spread)
            writer.add_tensor(name, blocks.reshape(len(tensor), -1), raw_dtype=code)
        else:
            is_scale = tensor.ndim == 1 and name.endswith("weight")
            writer.add_tensor(name, is_scale + spread * noise.standard_normal(tensor.shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _set_scales(blocks: np.ndarray, kind: str, spread: float) -> None:
    """Give random blocks a mean of zero, and about this standard deviation."""
    header = np.array([spread / 74] if kind == "Q8_0" else [spread / 168, 7.5 * spread / 168], np.float16)
    blocks[:, : header.nbytes] = header.view(np.uint8)
    if kind == "Q4_K":  # Each run's two multipliers are equal.
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
