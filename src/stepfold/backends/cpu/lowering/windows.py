"""Run a convolution as a linear layer on its windows, where that needs few copies or none.

That is so for patches, which do not overlap, and for short sequences. In a channels-last sequence the taps of a window
lie side by side, so the layer reads them where they are. The operations between such layers then keep that order too.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.backends.cpu.kernels.linear import pack
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.kernels.winograd import combine, toom_cook
from stepfold.backends.cpu.lowering.halves import as_stored
from stepfold.backends.cpu.lowering.layers import is_static, nodes_calling, permuted, shaped
from stepfold.backends.cpu.lowering.norms import measured
from stepfold.graph import arguments, aten, calls, emit, is_tensor, prune, spec, substitute
from stepfold.graph.cost import flops
from stepfold.passes import Rewrites
from stepfold.passes.dependence import weights_only
from stepfold.passes.frames import per_axis

# On longer sequences oneDNN's convolution is no longer bound by rearranging its weights.
_MAX_ROWS = 1024
# Tiles of two outputs, by the number of taps. Such a tile mixes no input into an output whose window lacks it.
_TILES = {3: toom_cook(0, 1, -1), 5: toom_cook(0, 1, -1, 1 / 2, -1 / 2, taps=5)}
# With fewer rows a layer waits for its weights, which tiles make larger. With fewer weights the transforms cost more.
_MIN_TILED_ROWS, _MIN_TILED_WEIGHTS = 32, 2**17
_TILED_SHARE = 0.8  # of the budget
_SWAP = (0, 2, 1)
_PATCHES = (aten.conv2d.default, aten.conv2d.padding, aten.conv3d.default, aten.conv3d.padding)


def patches_as_linear(graph: Graph, least: int) -> int:
    """Take the convolutions of `least` operations whose windows do not overlap, unless they are pointwise."""
    count = 0
    for node, given in _plain(graph, *_PATCHES):
        (outputs, _, *kernel), x = spec(given["weight"]).shape, given["input"]
        strides, axes = per_axis(given["stride"], len(kernel)), len(kernel)
        apart = all(size <= stride for size, stride in zip(kernel, strides, strict=True)) and max(strides) > 1
        if not apart or any(given["padding"]) or flops(node) < least:
            continue
        for axis, (size, stride) in enumerate(zip(kernel, strides, strict=True), 2):
            x = _unfolded(node, x, axis, size, stride)
        x = permuted(node, x, (0, *range(2, 2 + axes), 1, *range(2 + axes, 2 + 2 * axes)))
        result = _product(node, x, 1 + axes, given["weight"], outputs, given["bias"])
        substitute(node, permuted(node, result, (0, 1 + axes, *range(1, 1 + axes))))
        count += 1
    return count


def sequences_as_linear(graph: Graph, least: int, rewrites: Rewrites) -> int:
    """Together they need `least` operations. Transposed and Winograd convolutions need room for their weights."""
    found = _plain(graph, aten.conv1d.default, aten.conv_transpose1d.default)
    found = [pair for pair in found if spec(pair[0]).numel <= _MAX_ROWS * spec(pair[0]).shape[1]]
    if sum(flops(node) for node, _ in found) < least:
        return 0
    fixed, views, budget = weights_only(graph), set[Node](), rewrites.budget
    room, tiled = 0 if "winograd" in rewrites.skip else _TILED_SHARE * budget, set[Node]()
    for node, given in found:
        weight, x, stride, padding = given["weight"], node.args[0], given["stride"][0], given["padding"][0]
        nbytes = 0 if weight in tiled else spec(weight).nbytes * (1 + 1 / spec(weight).shape[2])
        if weight in fixed and nbytes <= room and _suits_tiles(node, given):
            result, room = _in_tiles(node, x, weight, given["bias"], padding), room - nbytes
            tiled.add(weight)
            rewrites.counts["winograd"] += 1
        elif node.target is aten.conv1d.default:
            windows = _windows(node, x, spec(weight).shape[2], stride, padding)
            result = _product(node, windows, 2, weight, spec(weight).shape[0], given["bias"])
        elif weight in fixed and spec(weight).nbytes <= budget // 4 and _spreads_evenly(given):
            result = _spread(node, x, weight, given["bias"], stride, padding)
        else:
            continue
        substitute(node, view := permuted(node, result, _SWAP))
        views.add(view)
    count = len(views)
    _keep_channels_last(graph, views)
    return count


def read_windows_in_place(graph: Graph) -> None:
    """A weight that is put in panels anyway may as well take the order of its windows. Others need those copied."""
    for packed in graph.find_nodes(op="call_function", target=pack):
        matrix, layers = packed.args[0], list(packed.users)
        if not all(calls(x, aten.reshape.default) for x in (matrix, *(layer.args[0] for layer in layers))):
            continue
        weight, shape = matrix.args[0], spec(matrix).shape
        windows = [layer.args[0].args[0] for layer in layers]
        taps = spec(weight).shape[1:]
        if len(taps) == 2 and all(calls(x, aten.unfold.default) and spec(x).shape[2:] == taps for x in windows):
            packed.update_arg(0, shaped(packed, aten.reshape.default, shape, _reordered(packed, weight, _SWAP), shape))
            for layer, x in zip(layers, windows, strict=True):
                rows = spec(layer.args[0]).shape
                layer.update_arg(0, shaped(layer, aten.reshape.default, rows, permuted(layer, x, (0, 1, 3, 2)), rows))
    prune(graph)


def _plain(graph: Graph, *targets: Any) -> list[tuple[Node, dict[str, Any]]]:
    found = []
    for node in sorted(node for target in targets for node in nodes_calling(graph, target)):
        given = arguments(node)
        given["padding"] = (0,) if given["padding"] == "valid" else given["padding"]
        batched = len(spec(node).shape) == len(spec(given["weight"]).shape)
        static = is_static(node, given["input"], given["weight"], given["bias"])
        if static and batched and {given["groups"], *given["dilation"]} == {1} and given["padding"] != "same":
            found.append((node, given))
    return found


def _unfolded(before: Node, x: Node, axis: int, size: int, stride: int) -> Node:
    shape = list(spec(x).shape)
    shape[axis] = (shape[axis] - size) // stride + 1
    return shaped(before, aten.unfold.default, (*shape, size), x, axis, size, stride)


def _windows(before: Node, x: Any, size: int, stride: int, padding: int) -> Node:
    """Return (batch, windows, channels, taps) of a (batch, channels, length) sequence."""
    (batch, channels, length), x = spec(x).shape, permuted(before, x, _SWAP)
    if padding:
        shape = batch, length + 2 * padding, channels
        x = shaped(before, aten.constant_pad_nd.default, shape, x, (0, 0, padding, padding))
    return _unfolded(before, x, 1, size, stride)


def _product(before: Node, windows: Node, leading: int, weight: Node, outputs: int, bias: Node | None) -> Node:
    rows, depth = spec(windows).shape[:leading], math.prod(spec(windows).shape[leading:])
    x = shaped(before, aten.reshape.default, (*rows, depth), windows, (*rows, depth))
    matrix = shaped(before, aten.reshape.default, (outputs, depth), weight, (outputs, depth))
    return shaped(before, aten.linear.default, (*rows, outputs), x, matrix, bias)


def _reordered(before: Node, weight: Node, order: tuple[int, ...]) -> Node:
    weight = permuted(before, weight, order)
    return emit(before, aten.clone.default, weight, memory_format=torch.contiguous_format, like=spec(weight))


def _suits_tiles(node: Node, given: dict[str, Any]) -> bool:
    (outputs, channels, taps), weight = spec(given["weight"]).shape, given["weight"]
    large = spec(node).numel >= _MIN_TILED_ROWS * outputs and outputs * channels >= _MIN_TILED_WEIGHTS
    plain = node.target is aten.conv1d.default and given["stride"][0] == 1 and as_stored(weight)[0] is weight
    return plain and large and taps in _TILES


def mix_taps(weight: Tensor, factors: tuple[float, ...]) -> Tensor:
    """Graph operation: one point of a transformed kernel."""
    return weight @ weight.new_tensor(factors)


def _in_tiles(node: Node, x: Any, weight: Node, bias: Node | None, padding: int) -> Node:
    """Winograd's convolution: a tile takes one product more than it has taps, in place of twice as many."""
    (outputs, channels, taps), (batch, _, length) = spec(weight).shape, spec(node).shape
    scheme, tiles = _TILES[taps], -(-length // 2)

    def scale(item: Node, factor: float) -> Node:
        return emit(node, aten.mul.Tensor, item, factor, like=spec(item))

    def add(item: Node, factor: float, total: Node) -> Node:
        term = item if abs(factor) == 1 else scale(item, abs(factor))
        return emit(node, aten.add.Tensor if factor > 0 else aten.sub.Tensor, total, term, like=spec(item))

    def mixed(matrix: Any, items: list[Node]) -> Node:
        """Return each row's sum of the items, side by side."""
        like = spec(items[0]).reshaped(batch, tiles, len(matrix) * spec(items[0]).shape[2])
        return emit(node, aten.cat.default, combine(matrix, items, scale, add), 2, like=like)

    whole, amounts = (batch, 2 * tiles + taps - 1, channels), (0, 0, padding, padding + length % 2)
    x, shape = shaped(node, aten.constant_pad_nd.default, whole, permuted(node, x, _SWAP), amounts), (batch, tiles)
    patch = [
        shaped(node, aten.slice.Tensor, (*shape, channels), x, 1, i, i + 2 * tiles - 1, 2) for i in range(taps + 1)
    ]
    points, products = mixed(scheme.inputs, patch), []
    for i, factors in enumerate(scheme.weights.tolist()):
        point = shaped(node, aten.slice.Tensor, (*shape, channels), points, 2, i * channels, (i + 1) * channels)
        matrix = shaped(node, mix_taps, (outputs, channels), weight, tuple(factors))
        # The point at 1 goes into both outputs as it is.
        products.append(shaped(node, aten.linear.default, (*shape, outputs), point, matrix, bias if i == 1 else None))
    rows = batch, 2 * tiles, outputs
    result = shaped(node, aten.reshape.default, rows, mixed(scheme.outputs, products), rows)
    return shaped(node, aten.slice.Tensor, (batch, length, outputs), result, 1, 0, length)


def _spreads_evenly(given: dict[str, Any]) -> bool:
    return (
        spec(given["weight"]).shape[2] % given["stride"][0] == 0 and given["output_padding"][0] <= given["padding"][0]
    )


def _spread(node: Node, x: Any, weight: Node, bias: Node | None, stride: int, start: int) -> Node:
    """A transposed convolution: each window of `taps / stride` inputs gives `stride` outputs in a row."""
    (channels, outputs, taps), (batch, _, length) = spec(weight).shape, spec(node).shape
    size = taps // stride
    windows = permuted(node, _windows(node, x, size, 1, size - 1), (0, 1, 3, 2))
    shape = channels, outputs, size, stride
    weight = shaped(node, aten.flip.default, shape, shaped(node, aten.reshape.default, shape, weight, shape), (2,))
    bias = bias and shaped(node, aten.repeat.default, (stride * outputs,), bias, (stride,))
    result = _product(node, windows, 2, _reordered(node, weight, (3, 1, 2, 0)), stride * outputs, bias)
    rows = batch, spec(windows).shape[1] * stride, outputs
    result = shaped(node, aten.reshape.default, rows, result, rows)
    return shaped(node, aten.slice.Tensor, (batch, length, outputs), result, 1, start, start + length)


def _keep_channels_last(graph: Graph, views: set[Node]) -> None:
    """Move each of the transposed `views` past the elementwise operations, joins and group norms that read it."""

    def swapped(item: Node) -> Node:
        return permuted(node, item, _SWAP) if spec(item).shape else item

    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        if views.isdisjoint(inputs) or not is_tensor(node) or not all(map(is_tensor, inputs)):
            continue
        if calls(node, aten.permute.default):
            substitute(node, permuted(node, *node.args))  # type: ignore[arg-type]
            continue
        if len(spec(node).shape) != 3:
            continue
        like, ranked = spec(node).reshaped(*(spec(node).shape[i] for i in _SWAP)), {len(spec(x).shape) for x in inputs}
        if calls(node, aten.group_norm.default) and is_static(*inputs) and like.shape[2] % LANES == 0:
            norm, shape = measured(node)[1], (like.shape[0], 1, like.shape[2])
            scale, shift = (shaped(node, aten.slice.Tensor, shape, norm, 1, i, i + 1) for i in range(2))
            result = emit(node, aten.addcmul.default, shift, swapped(inputs[0]), scale, like=like)
        elif calls(node, aten.cat.default) and ranked == {3}:
            pieces, axis = arguments(node).values()
            result = emit(node, aten.cat.default, list(map(swapped, pieces)), _SWAP[axis], like=like)
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()) and ranked <= {0, 3}:
            args, kwargs = map_arg((node.args, node.kwargs), swapped)
            result = emit(node, node.target, *args, like=like, **kwargs)  # type: ignore[arg-type]
        else:
            continue
        substitute(node, view := permuted(node, result, _SWAP))
        views.add(view)
