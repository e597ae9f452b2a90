"""Run 3x3 convolutions on the tiled kernel, taking in what comes before them, and 1x1 convolutions as linear layers.

From the inside out, a convolution absorbs zero padding, a twofold nearest upsampling, SiLU, and a group norm's scale
and shift. Grouped, dilated and other convolutions are left alone.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels import group_norm
from stepfold.backends.cpu.kernels.convolution import convolve, schedule
from stepfold.backends.cpu.kernels.reader import FLOATS
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.kernels.tiles import store_halves, store_kernels, stored_shape
from stepfold.backends.cpu.kernels.winograd import SCHEMES, Scheme
from stepfold.backends.cpu.lowering.halves import as_stored
from stepfold.backends.cpu.lowering.layers import (
    BYTE,
    MIN_FLOPS,
    Form,
    Layer,
    dense,
    is_static,
    nodes_calling,
    padded,
    permuted,
    round_up,
    trimmed,
)
from stepfold.graph import HALF_KERNELS, arguments, aten, calls, emit, spec, substitute
from stepfold.graph.cost import flops
from stepfold.passes.dependence import fleeting, weights_only
from stepfold.passes.frames import doubles, per_axis, without_zero_padding

# Kernels up to this size stay in the last-level cache from one block of tiles to the next.
CACHED_BYTES = 8 * 2**20


def pointwise_as_linear(graph: Graph) -> int:
    count = 0
    for node, given in chain(candidates(graph, (1, 1)), candidates(graph, (1, 1, 1))):
        if set(given["stride"]) == {1} and not any(given["padding"]):
            rank = len(spec(node).shape)
            weight, x = given["weight"], permuted(node, given["input"], (0, *range(2, rank), 1))
            like = spec(weight).reshaped(*spec(weight).shape[:2])
            matrix = emit(node, aten.reshape.default, weight, like.shape, like=like)
            like = spec(x).reshaped(*spec(x).shape[:-1], like.shape[0])
            result = emit(node, aten.linear.default, x, matrix, given["bias"], like=like)
            substitute(node, permuted(node, result, (0, rank - 1, *range(1, rank - 1))))
            count += 1
    return count


def lower_convolutions(graph: Graph, layers: list[Layer], skip: Collection[str]) -> int:
    count = 0
    for node, given in candidates(graph, (3, 3)):
        stride, other_stride = given["stride"]
        if stride != other_stride:
            continue
        x: Any
        x, (left, _, top, _) = without_zero_padding(given["input"], 2)
        padding = (top + given["padding"][0], left + given["padding"][1])
        upsamples = (stride, *padding) == (1, 1, 1) and doubles(x) and not {"upsample", "winograd"}.intersection(skip)
        x = x.args[0] if upsamples else x
        activate = calls(x, aten.silu.default) and len(x.users) == 1
        x = x.args[0] if activate else x
        x, norm = x.args if calls(x, group_norm.apply) and len(x.users) == 1 else (x, None)

        batch, outputs, rows, columns = spec(node).shape
        shape, channels = (batch, round_up(outputs), rows, columns), round_up(spec(x).shape[1])
        weight, bias = operands(node, given)
        settings = {"stride": stride, "padding": padding, "norm": norm, "activate": activate}
        x, like = padded(node, x, (batch, channels)), spec(node).reshaped(*shape)
        kernel = emit(node, convolve, x, weight, bias, shape, like=like, **settings)
        fast = stride == 1 and "winograd" not in skip
        schemes = [scheme for scheme in SCHEMES if scheme.upsamples == upsamples and (fast or scheme.tile == 1)]
        stored = (4, 2) if node.meta.get(HALF_KERNELS) else (4,)
        itemsizes = (0, *stored) if given["storable"] else (0,)
        layers.append(Layer(kernel, list(_forms(schemes, shape, channels, activate, itemsizes))))
        substitute(node, trimmed(node, kernel, 1))
        count += 1
    return count


def operands(node: Node, given: dict[str, Any]) -> tuple[Node, Node | None]:
    """Return a convolution's weight and bias, with whole vectors of channels. A half weight is read as it is."""
    sizes, narrow = list(map(round_up, spec(given["weight"]).shape[:2])), as_stored(given["weight"])[0]
    weight = padded(node, narrow if spec(narrow).dtype in FLOATS else given["weight"], sizes)
    return weight, dense(node, padded(node, given["bias"], sizes[:1]))


def estimate(
    scheme: Scheme, shape: tuple[int, ...], channels: int, activate: bool, stored: bool, itemsize: int = 4
) -> float:
    """Predict a convolution's time, in vector multiply-adds. `benchmarks.costs tiles` tests it."""
    batch, outputs, rows, columns = shape
    tiles, points = batch * -(-rows // scheme.tile) * -(-columns // scheme.tile), scheme.points
    blocks, shares = schedule(tiles, points, outputs, stored, torch.get_num_threads())
    kernels = channels * outputs / LANES
    products = 1.05 * points * tiles * kernels
    reading = shares * tiles * channels / LANES * (scheme.patch**2 * (16 if activate else 4) + 8 * points)
    writing = tiles * outputs / LANES * (6 * points + 4 * scheme.tile**2)
    if not stored:
        return 1.1 * products + reading + writing + blocks * kernels * (190 + 2 * points)
    nbytes = itemsize * points * channels * outputs
    fetching = BYTE * nbytes * (1 if nbytes <= CACHED_BYTES else blocks)
    return max(products, fetching) + 0.2 * min(products, fetching) + reading + writing


def _forms(
    schemes: list[Scheme], shape: tuple[int, ...], channels: int, activate: bool, itemsizes: Sequence[int]
) -> Iterator[Form]:
    """`itemsizes` are those that transformed kernels may be stored with, and 0 for not storing them."""
    for scheme in schemes:
        index, labels = SCHEMES.index(scheme), ("winograd",) * (scheme.tile > 1) + ("upsample",) * scheme.upsamples
        *layout, width = stored_shape(shape[1], channels, index)
        for size in itemsizes:
            cost = estimate(scheme, shape, channels, activate, bool(size), size)
            settings = {"index": index, "stored": bool(size)} | ({"halves": True} if size == 2 else {})
            prepare = {0: (), 2: (store_halves, index), 4: (store_kernels, index)}[size]
            yield Form(cost, settings, labels, prepare, (*layout, width * size // 4))


def candidates(graph: Graph, *sizes: tuple[int, ...]) -> Iterator[tuple[Node, dict[str, Any]]]:
    """Yield the plain convolutions whose kernels have one of these sizes, with their arguments.

    `storable` says whether the weight may be kept in another form.
    """
    axes = len(sizes[0])
    nodes = nodes_calling(graph, aten.conv2d.default if axes == 2 else aten.conv3d.default)
    fixed, passing = (weights_only(graph), fleeting(graph)) if nodes else ((), ())
    for node in sorted(nodes):
        given = arguments(node)
        given |= {name: per_axis(given[name], axes) for name in ("stride", "padding", "dilation")}
        if (
            is_static(node, given["input"], given["weight"], given["bias"])
            and (given["weight"] in fixed or given["weight"] in passing)
            and len(spec(node).shape) == 2 + axes
            and spec(given["weight"]).shape[2:] in sizes
            and {given["groups"], *given["dilation"]} == {1}
            and flops(node) >= MIN_FLOPS
        ):
            yield node, given | {"storable": given["weight"] in fixed}
