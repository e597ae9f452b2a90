"""Hand a graph to torch's own exporters and compilers."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

import torch
from onnxscript import optimizer
from torch.fx import Graph

from stepfold.backends.onnx_types import BF16_OPSET, widen_bf16
from stepfold.backends.profiles import Profile
from stepfold.backends.tracing import export_function, export_onnx, tracing
from stepfold.errors import StageError
from stepfold.graph import is_random, is_tensor, placeholders, spec, to_function
from stepfold.passes import Rewrites
from stepfold.passes.batch_norm import open_batch_norms
from stepfold.passes.device import count_half_attention, widen_reductions
from stepfold.passes.masks import zero_hidden_rows
from stepfold.passes.simplify import cosines_as_sines, splits_as_slices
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
        rewrites.apply("cosines_as_sines", cosines_as_sines, graph)
        rewrites.apply("splits_as_slices", splits_as_slices, graph)
        rewrites.apply("hidden_rows", zero_hidden_rows, graph)
    else:
        lower_for_gpu(graph, rewrites)


def lower_for_gpu(graph: Graph, rewrites: Rewrites) -> None:
    rewrites.apply("open_batch_norms", open_batch_norms, graph)
    rewrites.apply("splits_as_slices", splits_as_slices, graph)
    rewrites.apply("hidden_rows", zero_hidden_rows, graph)
    rewrites.apply("widen_reductions", widen_reductions, graph, "half_attention" in rewrites.skip)
    rewrites.apply("half_attention", count_half_attention, graph)


def shape_ranges(graph: Graph, profile: Profile) -> dict[str, tuple[tuple[int, ...], ...]]:
    """Return the least, usual and largest shape of each dynamic placeholder."""
    ends = (profile.least, profile.usual, profile.most)
    dynamic = [node for node in placeholders(graph) if not spec(node).static]
    return {str(node.target): tuple(spec(node).at(sizes).shape for sizes in ends) for node in dynamic}


def to_onnx(
    graph: Graph, sizes: Mapping[str, int], renamed: Mapping[str, str] | None = None, outputs: Sequence[str] = ()
) -> bytes:
    """Return an ONNX model whose inputs are the placeholders, weights included, under their own or new names."""
    program = to_program(graph, sizes)
    names = [(renamed or {}).get(str(node.target), str(node.target)) for node in placeholders(graph)]
    has_bf16 = any(spec(node).dtype is torch.bfloat16 for node in graph.nodes if is_tensor(node))
    opset = BF16_OPSET if has_bf16 else OPSET
    with tracing():
        # The full optimiser takes `x + 1e-15` for `x`. The runtimes optimise as they load.
        exported = export_onnx(program, input_names=names, opset_version=opset, optimize=False)
        # TensorRT wants axes and shapes as constants. The weights are inputs, so none of them is folded.
        # Without inferred types, casts that do nothing remain, and keep the runtimes from fusing across them.
        optimizer.fold_constants(exported.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(exported.model)
        widen_bf16(exported.model)
    model = exported.model_proto
    # Stack traces are most of the file, and they name the machine's folders.
    for item in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        del item.metadata_props[:]
    taken = {*names, *(name for node in model.graph.node for name in node.output)}
    # Each result gets a name and a node of its own, even one that repeats another or is an input.
    for i, result in enumerate(model.graph.output):
        name = outputs[i] if outputs else f"result_{i}"
        name = f"out_{name}" if name in taken else name
        model.graph.node.add(op_type="Identity", name=f"give {name}", input=[result.name], output=[name])
        result.name = name
    return bytes(model.SerializeToString())


def onnx_versions() -> str:
    return f"torch {torch.__version__} onnxscript {version('onnxscript')} opset {OPSET}"
