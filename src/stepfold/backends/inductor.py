"""The `inductor` backend: torch.compile's code generator. The weights stay inputs, shared with torch."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor import CompiledArtifact, cpp_builder, exc, standalone_compile
from torch.fx import Graph

from stepfold.backends.base import Engine, bind_constants
from stepfold.backends.reexport import to_program
from stepfold.errors import UnavailableError, require
from stepfold.exporting import tracing
from stepfold.graph import placeholders
from stepfold.machine import describe
from stepfold.passes import Rewrites

SPECIALISES = False
COPIES_WEIGHTS = False


def probe(device: torch.device) -> str:
    if device.type != "cpu":
        require("triton")
    else:
        try:
            cpp_builder.get_cpp_compiler()
        except exc.InvalidCxxCompiler as error:
            raise UnavailableError("the inductor backend needs a C++ compiler; install g++, or set CXX") from error
    return f"torch {torch.__version__} on {describe(device)}"


def lower(graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
    """Inductor does its own fusion."""


def build(graph: Graph, sizes: Mapping[str, int]) -> bytes:
    module = to_program(graph, sizes).graph_module
    examples = [node.meta["val"] for node in placeholders(module.graph)]
    with tracing(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "compiled")
        standalone_compile(module, examples, dynamic_shapes="from_graph").save(path=str(path), format="binary")
        return path.read_bytes()


def load(graph: Graph, artifact: bytes, constants: Mapping[str, Tensor], device: torch.device, copy: bool) -> Engine:
    with tracing(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "compiled")
        path.write_bytes(artifact)
        compiled = CompiledArtifact.load(path=str(path), format="binary")
    # Compiled code assumes the strides that it was traced with.
    bound = bind_constants(compiled, graph, {name: tensor.contiguous() for name, tensor in constants.items()})
    return lambda *inputs: bound(*(tensor.contiguous() for tensor in inputs))
