"""Put weights into an ONNX model that takes them as inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import torch
from torch import Tensor

from stepfold.base.tensors import memory

# Runtimes read shapes and axes from small constants before they load external data.
INLINE_BYTES = 256
# One protobuf message holds at most 2 GiB.
MAX_INLINE_MODEL = 1900 * 2**20
_PAGE = 4096

DTYPES = {
    getattr(onnx.TensorProto, name): getattr(torch, dtype)
    for name, dtype in {"FLOAT": "float32", "DOUBLE": "float64"}.items()
} | {
    getattr(onnx.TensorProto, name.upper()): getattr(torch, name)
    for name in "float16 bfloat16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128".split()
}
TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def make_initializers(
    model: onnx.ModelProto, tensors: Mapping[str, Tensor], inline: float
) -> Iterator[tuple[onnx.TensorProto, Tensor]]:
    """Turn the named inputs into initializers. Yield those above `inline` bytes, whose data the caller must place."""
    remaining = [item for item in model.graph.input if item.name not in tensors]
    model.graph.ClearField("input")
    model.graph.input.extend(remaining)
    for name, tensor in tensors.items():
        dense = tensor.contiguous().cpu()
        entry = model.graph.initializer.add(name=name, data_type=TYPE_NUMBERS[dense.dtype], dims=dense.shape)
        if dense.nbytes <= inline:
            entry.raw_data = bytes(memory(dense))
        else:
            entry.data_location = onnx.TensorProto.EXTERNAL
            yield entry, dense


@dataclass
class Data:
    """A file of weights, and where each begins. Models that share it give equal names to equal weights."""

    path: Path
    offsets: dict[str, int] = field(default_factory=dict)

    @classmethod
    def beside(cls, model: Path) -> "Data":
        return cls(model.with_name(model.name + ".data"))


def write_model(model: onnx.ModelProto, tensors: Mapping[str, Tensor], path: Path, shared: Data | None = None) -> None:
    """Write one file, or for a model too large for that, the file and `<its name>.data` beside it."""
    data = shared or Data.beside(path)
    fits = not shared and sum(tensor.nbytes for tensor in tensors.values()) <= MAX_INLINE_MODEL
    for entry, tensor in make_initializers(model, tensors, float("inf") if fits else INLINE_BYTES):
        if entry.name not in data.offsets:
            with data.path.open("ab") as file:
                file.write(bytes(-file.tell() % _PAGE))
                data.offsets[entry.name] = file.tell()
                file.write(memory(tensor))
        place = {"location": data.path.name, "offset": data.offsets[entry.name], "length": tensor.nbytes}
        for key, value in place.items():
            entry.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
