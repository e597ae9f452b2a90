"""What the runtimes do not tell of an ONNX file, or will not read: the types inside it, and data behind links."""

import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import onnx
import torch
from torch import Tensor

from stepfold.backends.onnx_file import DTYPES, INLINE_BYTES
from stepfold.errors import UsageError


class Linked(NamedTuple):
    """A model that takes its larger weights as inputs, and those weights, mapped from their files."""

    model: onnx.ModelProto
    constants: dict[str, Tensor]


def inner_types(path: Path) -> set[torch.dtype]:
    """Return the types of the weights and casts that the outputs depend on."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    needed, numbers = {item.name for item in model.graph.output}, set[int]()
    # Nodes are in order, so each is met after all that read it.
    for node in reversed([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        if model.functions or not needed.isdisjoint(node.output):
            for inner in all_nodes([node]):
                needed.update(inner.input)
                numbers |= {item.i for item in inner.attribute if (inner.op_type, item.name) == ("Cast", "to")}
            numbers |= {tensor.data_type for tensor in _tensors([node])}
    numbers |= {tensor.data_type for tensor in model.graph.initializer if tensor.name in needed}
    return {DTYPES[number] for number in numbers if number in DTYPES}


def read_linked(path: Path) -> Linked | None:
    """Read a model whose external data is behind links, as in a download cache. Return None for any other."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    graph, inner = model.graph, [*model.graph.node, *(node for function in model.functions for node in function.node)]
    tensors = [*((item, True) for item in graph.initializer), *((item, False) for item in _tensors(inner))]
    places = [(item, top, {x.key: x.value for x in item.external_data}) for item, top in tensors if item.data_location]
    files = {place["location"]: path.parent / place["location"] for _, _, place in places}
    for name in files:  # As in a manifest, the name is judged and not where it leads.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise UsageError(f"{path} names {name!r} for its data, which is not in its folder; export it again")
    folder = path.parent.resolve()
    if all(file.resolve() == folder / name and file.stat().st_nlink == 1 for name, file in files.items()):
        return None
    maps, constants = {name: _map(file) for name, file in files.items()}, {}
    for item, top, place in places:
        data, dtype = maps[place["location"]][int(place.get("offset", 0)) :], DTYPES.get(item.data_type)
        size = int(place.get("length", torch.Size(item.dims).numel() * dtype.itemsize if dtype else len(data)))
        if len(data) < size:
            raise OSError(f"external data {place['location']} ends before `{item.name}` does")
        if top and dtype and size > INLINE_BYTES:
            aligned = int(place.get("offset", 0)) % dtype.itemsize == 0
            buffer = data[:size] if aligned else bytearray(data[:size])
            constants[item.name] = torch.frombuffer(buffer, dtype=dtype).view(tuple(item.dims))
        else:
            item.raw_data, item.data_location = bytes(data[:size]), onnx.TensorProto.DEFAULT
            item.ClearField("external_data")
    declared = {item.name for item in graph.input}
    for i in reversed([i for i, item in enumerate(graph.initializer) if item.name in constants]):
        if (item := graph.initializer[i]).name not in declared:
            graph.input.append(onnx.helper.make_tensor_value_info(item.name, item.data_type, item.dims))
        del graph.initializer[i]
    return Linked(model, constants)


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if path.stat().st_size else b"")


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield these nodes, and those of their branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(inner for graph in (attribute.g, *attribute.graphs) for inner in graph.node)


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in all_nodes(nodes) for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        yield from (tensor for graph in (attribute.g, *attribute.graphs) for tensor in graph.initializer)
