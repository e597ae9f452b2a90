"""Hand a graph to torch's own exporters and compilers."""

from collections.abc import Mapping
from importlib.metadata import version

import torch
from torch.fx import Graph

from stepfold.errors import StageError
from stepfold.exporting import export_function, tracing
from stepfold.graph import is_random, placeholders, spec, to_function
from stepfold.passes import Rewrites
from stepfold.passes.widen import widen

OPSET = 20


def to_program(graph: Graph, sizes: Mapping[str, int]) -> torch.export.ExportedProgram:
    """Export a graph, with every placeholder an input."""
    if any(map(is_random, graph.nodes)):
        raise StageError("it draws random numbers, and only the `torch` backend keeps torch's random stream")
    specs = [spec(node) for node in placeholders(graph)]
    with torch.inference_mode(False):
        examples = [torch.empty(item.at(sizes).shape, dtype=item.dtype, device=item.device) for item in specs]
    dynamic = [[i for i, size in enumerate(item.shape) if not isinstance(size, int)] for item in specs]
    return export_function(to_function(graph), examples, dynamic)


def lower_for_onnx(graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
    if device.type == "cpu":  # Neither runtime has half-precision kernels for it.
        rewrites.apply("widen", widen, graph)


def to_onnx(graph: Graph, sizes: Mapping[str, int]) -> bytes:
    """Return an ONNX model whose inputs are named as the placeholders are, weights included."""
    program = to_program(graph, sizes)
    names = [str(node.target) for node in placeholders(graph)]
    with tracing():
        # The optimiser takes `x + 1e-15` for `x`. The runtimes optimise as they load.
        exported = torch.onnx.export(program, input_names=names, opset_version=OPSET, optimize=False, verbose=False)
    assert exported is not None
    model = exported.model_proto
    for node in model.graph.node:  # Stack traces are most of the file.
        del node.metadata_props[:]
    return bytes(model.SerializeToString())


def onnx_versions() -> str:
    return f"torch {torch.__version__} onnxscript {version('onnxscript')} opset {OPSET}"
