"""Write a random Flux with one block of each kind, in the files that people load it from."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from torch import Tensor

FP8 = torch.float8_e4m3fn
CONTEXT, POOLED = 512, 768
# Each kind's file. `scaled` has its products in full precision, and `quantised` rounds their inputs to fp8 too.
FILES = {kind: f"{kind}.safetensors" for kind in ("dense", "fp8", "scaled", "quantised", "int8")} | {"gguf": "q.gguf"}


def layers(width: int) -> Iterator[tuple[str, int, int]]:
    """Yield each linear layer's name, rows and columns."""
    yield from (("img_in", width, 64), ("txt_in", width, CONTEXT), ("final_layer.linear", 64, width))
    yield "final_layer.adaLN_modulation.1", 2 * width, width
    for name, columns in (("time_in", 256), ("guidance_in", 256), ("vector_in", POOLED)):
        yield from ((f"{name}.in_layer", width, columns), (f"{name}.out_layer", width, width))
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    blocks = {f"double_blocks.0.{side}_{name}": shape for side in ("img", "txt") for name, shape in double.items()}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    blocks |= {f"single_blocks.0.{name}": shape for name, shape in single.items()}
    yield from ((name, rows * width, columns * width) for name, (rows, columns) in blocks.items())


def write(models: Path, kinds: Iterable[str], width: int = 256) -> None:
    """Fill ComfyUI's folder of models. It gets the LoRA `flux` too."""
    generator, weights, lora = torch.Generator().manual_seed(0), dict[str, Tensor](), dict[str, Tensor]()
    for name, rows, columns in layers(width):
        weights[f"{name}.weight"] = torch.normal(0, 0.6 * columns**-0.5, (rows, columns), generator=generator)
        weights[f"{name}.bias"] = torch.normal(0, 0.02, (rows,), generator=generator)
        for factor, shape in (("up", (rows, 16)), ("down", (16, columns))) if "blocks" in name else ():
            spread = 0.3 * shape[1] ** -0.5
            lora[f"diffusion_model.{name}.lora_{factor}.weight"] = torch.normal(0, spread, shape, generator=generator)
    for attention in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        weights |= {f"{attention}.norm.{name}_norm.weight": torch.ones(128) for name in ("query", "key")}
    for folder in ("loras", "diffusion_models"):
        (models / folder).mkdir(parents=True, exist_ok=True)
    save_file(lora, models / "loras/flux.safetensors")
    for kind in kinds:
        path = models / "diffusion_models" / FILES[kind]
        if kind == "gguf":
            _write_gguf(weights, path)
        elif kind in ("dense", "fp8"):
            save_file({name: item.to(FP8 if kind == "fp8" else torch.bfloat16) for name, item in weights.items()}, path)
        else:
            _write_scaled(weights, path, kind)


def _is_large(name: str, weight: Tensor) -> bool:
    return weight.ndim == 2 and "blocks" in name


def _write_scaled(weights: dict[str, Tensor], path: Path, kind: str) -> None:
    tensors, described = dict(weights), {}
    for name in [name.removesuffix(".weight") for name, weight in weights.items() if _is_large(name, weight)]:
        weight = weights[f"{name}.weight"]
        scale = tensors[f"{name}.weight_scale"] = weight.abs().max() / (127 if kind == "int8" else 448)
        tensors[f"{name}.weight"] = (
            (weight / scale).round().to(torch.int8) if kind == "int8" else (weight / scale).to(FP8)
        )
        format = "int8_tensorwise" if kind == "int8" else "float8_e4m3fn"
        described[name] = {"format": format, "full_precision_matrix_mult": kind == "scaled"}
        if kind == "quantised":
            tensors[f"{name}.input_scale"] = torch.tensor(0.05)
    save_file(tensors, path, {"_quantization_metadata": json.dumps({"layers": described})})


def _write_gguf(weights: dict[str, Tensor], path: Path) -> None:
    writer, types = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType
    for name, weight in weights.items():
        wide = types.F16 if weight.ndim == 2 else types.F32
        kind = (types.Q4_0 if "mlp" in name else types.Q8_0) if _is_large(name, weight) else wide
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
