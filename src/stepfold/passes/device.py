"""Rewrites for GPUs."""

from dataclasses import replace

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from stepfold.graph import arguments, aten, emit, is_random, is_tensor, results, source, spec, substitute
from stepfold.passes.video_input import join_inputs

_LAYOUTS = (aten.conv2d.default, 4, torch.channels_last), (aten.conv3d.default, 5, torch.channels_last_3d)
# ATen accumulates these in single precision. Exported, they become chains of half-precision operations.
_REDUCTIONS = (
    *(aten.layer_norm, aten.group_norm, aten.instance_norm, aten.rms_norm, aten.softmax, aten.log_softmax),
    *(aten.mean, aten.sum, aten.var, aten.std, aten.linalg_vector_norm, aten.cumsum),
)


def move_to_device(graph: Graph, device: torch.device) -> int:
    """Do on the device what the stage did on the host, such as arithmetic on a timestep: a CUDA graph has no host.

    The engine must then be given its inputs on the device. Graphs that return host tensors or draw from the host's
    random stream are left alone.
    """
    hosted = [node for node in graph.nodes if is_tensor(node) and spec(node).device.type == "cpu"]
    if any(is_random(node) or node in results(graph) for node in hosted):
        return 0
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in hosted:
        like = replace(spec(node), device=device)
        if node.op == "placeholder" and source(node) == "weight":
            moved = emit(body, aten._to_copy.default, node, device=device, like=like)
            node.replace_all_uses_with(moved, lambda user, moved=moved: user is not moved)
            continue
        node.meta["spec"] = like
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda x: device if type(x) is torch.device else x
        )
        schema = getattr(node.target, "_schema", None)
        if schema and any(item.name == "device" and item.kwarg_only for item in schema.arguments):
            node.update_kwarg("device", device)
    return len(hosted)


def is_on(graph: Graph, device: torch.device) -> bool:
    """Tell whether all that a graph computes is on one device."""
    return all(spec(node).device == device for node in graph.nodes if is_tensor(node) and node.op != "placeholder")


def channels_last(graph: Graph) -> int:
    """Give cuDNN its own layout. One convolution's result keeps it, so the conversions after the first cost nothing."""
    join_inputs(graph)
    count = 0
    for target, rank, layout in _LAYOUTS:
        for node in graph.find_nodes(op="call_function", target=target):
            # ATen has its own kernel for a depthwise 3-D convolution, in the standard layout.
            if len(spec(node).shape) != rank or (rank == 5 and arguments(node)["groups"] != 1):
                continue
            for i, item in enumerate(node.args[:2]):
                # A clone, unlike `contiguous`, is known to take memory, so a weight's is kept only within the budget.
                function = aten.clone.default if i and set(spec(item).shape[2:]) != {1} else aten.contiguous.default
                node.update_arg(i, emit(node, function, item, memory_format=layout, like=spec(item)))
            count += 1
    return count


def widen_reductions(graph: Graph, attention: bool) -> int:
    """Keep fp32 where fp16 overflows: in sums of many values or of squares, and if asked, in attention's scores."""
    families = (*_REDUCTIONS, *[aten.scaled_dot_product_attention] * attention)
    count = 0
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) not in families or not _is_half(node) or "dtype" in node.kwargs:
            continue
        wide = emit(node, node.target, *node.args, like=replace(spec(node), dtype=torch.float32), **node.kwargs)
        for item in filter(_is_half, wide.all_input_nodes):
            like = replace(spec(item), dtype=torch.float32)
            wide.replace_input_with(item, emit(wide, aten._to_copy.default, item, dtype=torch.float32, like=like))
        substitute(node, emit(node, aten._to_copy.default, wide, dtype=torch.float16, like=spec(node)))
        count += 1
    return count


def count_half_attention(graph: Graph) -> int:
    return sum(map(_is_half, graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)))


def _is_half(node: Node) -> bool:
    return is_tensor(node) and spec(node).dtype is torch.float16
