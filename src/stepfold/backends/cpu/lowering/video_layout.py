"""Keep a video's channels innermost through the shuffles between its convolutions.

ATen's reshapes, stacks and repeats copy into the standard layout, and the next kernel would have to copy again. So the
channels are followed back from each kernel, and those copies go straight into the layout that it wants.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels import layout
from stepfold.backends.cpu.kernels.convolution import convolve
from stepfold.backends.cpu.kernels.group_norm import channels_last
from stepfold.backends.cpu.kernels.linear import linear
from stepfold.backends.cpu.kernels.pixel_norm import normalise
from stepfold.backends.cpu.kernels.video import convolve_frames
from stepfold.backends.cpu.lowering.layers import is_static
from stepfold.backends.cpu.lowering.video_norms import RESHAPES
from stepfold.graph import arguments, aten, calls, emit, spec, substitute
from stepfold.passes.frames import repetition

_KEEP_LAYOUT = (aten.slice.Tensor, aten.cat.default, aten.constant_pad_nd.default)


def keep_channels_last(graph: Graph) -> int:
    if not any(calls(node, convolve_frames, normalise) for node in graph.nodes):
        return 0
    wanted: dict[Node, int] = {}
    count = 0
    for node in reversed(list(graph.nodes)):
        sources, axis = _kernel_inputs(node)
        if not sources and node in wanted and is_static(node, *node.all_input_nodes):
            if copy := _copy_in_place_of(node, wanted[node]):
                sources, axis = copy.all_input_nodes, _before_copy(copy)
                substitute(node, copy if spec(copy) == spec(node) else _reshaped(node, copy))
                count += 1
            else:
                sources, axis = _passed_on(node, wanted[node])
        for item in filter(None, sources):
            wanted.setdefault(item, axis)
    return count


def _kernel_inputs(node: Any) -> tuple[list[Any], int]:
    """Return what a kernel reads, and which dimension it wants innermost."""
    if calls(node, convolve, convolve_frames, channels_last):
        return [*(node.args[0] if node.target is convolve_frames else node.args[:1]), node.kwargs.get("addend")], 1
    if calls(node, normalise, layout.innermost):
        return [node.args[0]], node.args[1]
    return [node.args[0]] if calls(node, linear) and len(spec(node).shape) == 5 else [], 4


def _passed_on(node: Any, axis: int) -> tuple[list[Any], int]:
    """Return the tensors from which a node takes its layout, and the channels' place in them."""
    shape = spec(node).shape
    if calls(node, aten.permute.default):
        return [node.args[0]], node.args[1][axis] % len(shape)
    if calls(node, aten.select.int):
        return [node.args[0]], axis + (arguments(node)["dim"] % (len(shape) + 1) <= axis)
    if calls(node, *RESHAPES) and (place := _place(node.args[0], node, axis)) is not None:
        return [node.args[0]], place
    keeps = calls(node, *_KEEP_LAYOUT) or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return [item for item in node.all_input_nodes if keeps and len(spec(item).shape) == len(shape)], axis


def _place(x: Node, reshaped: Node, axis: int) -> int | None:
    """Return the dimension of `x` that a reshape turns into this one, alone or followed by others."""
    sizes, shape = spec(x).shape, spec(reshaped).shape
    starts = [i for i in range(len(sizes)) if math.prod(sizes[:i]) == math.prod(shape[:axis])]
    return next((i for i in starts if sizes[i] % shape[axis] == 0), None)


def _copy_in_place_of(node: Any, axis: int) -> Node | None:
    """If ATen would copy here, return a copy of the same values that has the channels innermost."""
    if calls(node, aten.stack.default) and arguments(node)["dim"] % len(spec(node).shape) != axis:
        dim = arguments(node)["dim"] % len(spec(node).shape)
        return emit(node, layout.stack, node.args[0], dim, axis, like=spec(node))
    if not calls(node, aten.expand.default) and (copies := repetition(node)):
        return emit(node, layout.repeat, *copies, axis, like=spec(node))
    x = node
    while calls(x, *RESHAPES):
        x = x.args[0]
    if x is not node and calls(x, aten.permute.default) and len(spec(x).shape) > 5:  # channels become pixels
        place = _place(x, node, axis)
        if place is not None and spec(x).shape[place] == spec(node).shape[axis]:
            return emit(node, layout.innermost, x, place, like=spec(x))
    return None


def _before_copy(copy: Any) -> int:
    axis: int = copy.args[-1]
    return axis - (copy.target is layout.stack and copy.args[1] < axis)


def _reshaped(node: Node, x: Node) -> Node:
    return emit(node, aten.reshape.default, x, spec(node).shape, like=spec(node))
