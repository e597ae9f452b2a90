"""Run linear layers on the product kernel, from weights in panels or from the layer's own, in whatever type it has."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels.decoding import Encoding
from stepfold.backends.cpu.kernels.linear import (
    BLOCK_ROWS,
    linear,
    pack,
    pack_once,
    pack_pairs,
    pack_small,
    suits_strassen,
    to_pairs,
)
from stepfold.backends.cpu.kernels.reader import FLOATS
from stepfold.backends.cpu.kernels.simd import LANES, PANEL
from stepfold.backends.cpu.lowering.halves import as_stored, is_widening
from stepfold.backends.cpu.lowering.layers import (
    BYTE,
    Form,
    Layer,
    dense,
    is_plain,
    is_static,
    nodes_calling,
    padded,
    round_up,
    trimmed,
)
from stepfold.backends.cpu.replay.choice import LARGEST_BYTES
from stepfold.graph import arguments, aten, calls, emit, source, spec, substitute
from stepfold.graph.cost import flops
from stepfold.graph.packed import unpack
from stepfold.passes.dependence import weights_only

# With few rows a layer's time goes to reading its weights, as if it had this many.
_MIN_ROWS = 8
# Of the eighth that it saves, the sums take some back.
_STRASSEN_GAIN = 0.07
# With more inputs the sums of rows leave the cache, and on weights that are read in place nothing is left of the gain.
_STRASSEN_DEPTH = 4096
_MAX_REPACKED = 2**14


def lower_linears(graph: Graph, layers: list[Layer], strassen: bool, least: int) -> int:
    """A layer needs `least` operations."""
    fixed, count = weights_only(graph), 0
    paired: dict[Node, Node] = {}
    for node in nodes_calling(graph, aten.linear.default):
        x, matrix, bias = arguments(node).values()
        if not is_plain(node, x, bias) or not is_static(matrix) or len(spec(matrix).shape) != 2:
            continue
        (outputs, inputs), keeps = spec(matrix).shape, matrix in fixed
        weight, pairs = as_stored(matrix)
        way, place = _encoding(weight, pairs and inputs % (2 * LANES) == 0)
        small = max(flops(node), 2 * _MIN_ROWS * outputs * inputs) < least and not place
        if small or (bias and spec(bias).shape != (outputs,)):
            continue
        width = round_up(outputs)
        forms = list(_forms(way, spec(x).numel // inputs, inputs, width, keeps and not place, strassen))
        if not forms:
            continue
        if way.pairs and x not in paired:
            paired[x] = _rounded(node, x)
        operands = paired[x] if way.pairs else x, weight.args[0] if place else weight
        like = spec(node).reshaped(*spec(node).shape[:-1], width)
        kernel = emit(node, linear, *operands, dense(node, padded(node, bias, [width])), width, like=like, **place)
        layers.append(Layer(kernel, forms))
        substitute(node, trimmed(node, kernel, -1))
        count += 1
    return count


def _rounded(before: Node, x: Any) -> Node:
    """Round an input to bfloat16 as early as can be: before its pieces are joined, or before it was widened."""
    like = replace(spec(x), dtype=torch.bfloat16)
    if is_widening(x) and spec(x.args[0]) == like:
        return x.args[0]  # type: ignore[no-any-return]
    pieces = x.args[0] if calls(x, aten.cat.default) and len(x.users) == 1 else ()
    if pieces and is_plain(*pieces) and not any(spec(piece).shape[-1] % 2 for piece in pieces):
        return emit(before, x.target, [_rounded(before, item) for item in pieces], *x.args[1:], like=like, **x.kwargs)
    return emit(before, to_pairs, x, like=like)


def _encoding(weight: Any, pairs: bool) -> tuple[Encoding, dict[str, Any]]:
    """Say how the kernel is to read a weight, and if it stays packed, with which further arguments."""
    if calls(weight, unpack):
        _, scale, kind, shape, compute, dtype = weight.args
        way = Encoding(kind, compute, dtype, scale is not None, pairs)
        if compute in FLOATS and shape[1] // (spec(scale).shape[1] if scale else 1) % way.span == 0:
            return way, {"packing": (kind, tuple(shape), compute, dtype), "scale": scale}
    return Encoding(None, spec(weight).dtype, spec(weight).dtype, False, pairs), {}


def _forms(way: Encoding, rows: int, inputs: int, width: int, keeps: bool, strassen: bool) -> Iterator[Form]:
    """Only a weight that may be kept can be put in panels."""

    def with_strassen(form: Form, suits: bool) -> Iterator[Form]:
        yield form
        if strassen and suits and not way.pairs:
            gain = _STRASSEN_GAIN * rows * inputs * width / LANES
            yield replace(form, cost=form.cost - gain, settings={"halve": True}, labels=("strassen",))

    if keeps:
        form = Form(0, {}, (), (pack_pairs if way.pairs else pack,), (-(-width // PANEL), inputs >> way.pairs, PANEL))
        yield from with_strassen(form, suits_strassen(rows, inputs, width))
    if way.dtype in FLOATS and inputs % way.span == 0:
        form = Form(-(-rows // BLOCK_ROWS[False]) * width * inputs * way.dtype.itemsize * BYTE, {})
        yield from with_strassen(form, suits_strassen(rows, inputs, width, way.span) and inputs <= _STRASSEN_DEPTH)


def lower_single_products(graph: Graph, replayed: bool) -> int:
    """Take products with one matrix that is no weight, such as one gathered by an id.

    A large one that an earlier part gives serves many steps, and is packed once. In a replay a small one is packed each
    time, since there it would keep its identity while it changed.
    """
    count, fixed = 0, weights_only(graph)
    for node in (*nodes_calling(graph, aten.bmm.default), *nodes_calling(graph, aten.matmul.default)):
        x, matrix = node.args
        if matrix in fixed or not is_static(x, matrix) or len(spec(matrix).shape) < 2:
            continue
        (inputs, outputs), kept = spec(matrix).shape[-2:], spec(matrix).nbytes > LARGEST_BYTES
        given = matrix.op == "placeholder" and source(matrix) == "value"
        if not (given if kept else replayed and spec(matrix).numel <= _MAX_REPACKED):
            continue
        if spec(matrix).numel == inputs * outputs and spec(node).shape == (*spec(x).shape[:-1], outputs):
            width, like = round_up(outputs), spec(matrix).reshaped(-(-outputs // PANEL), inputs, PANEL)
            packed = emit(node, pack_once if kept else pack_small, matrix, like=like)
            kernel = emit(node, linear, x, packed, None, width, like=spec(node).reshaped(*spec(x).shape[:-1], width))
            substitute(node, trimmed(node, kernel, -1))
            count += 1
    return count
