"""Fuse the linear layers that read one tensor (query, key and value, for instance) into a single wider product.

Only layers whose weights and biases read nothing but weights take part, and only as far as the joined weights fit the
budget. The results are slices of the joint one.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, emit, spec, substitute
from stepfold.passes.dependence import weights_only


def fuse_projections(graph: Graph, budget: int, max_rows: float, apart: Collection[Node] = ()) -> int:
    """Layers with more than `max_rows` rows are left alone, and so are those that are to stay `apart`."""
    fixed = weights_only(graph)
    siblings: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        given = arguments(node)
        weight, bias = given["weight"], given["bias"]
        if node in fixed or node in apart or weight not in fixed or len(spec(weight).shape) != 2:
            continue
        outputs = spec(weight).shape[0]
        if (bias is None or (bias in fixed and spec(bias).shape == (outputs,))) and spec(
            node
        ).numel <= max_rows * outputs:
            siblings[given["input"], bias is None].append(node)
    fused = 0
    joined: dict[tuple[Node, ...], Node] = {}  # The steps of a loop share their joined weights.
    for layers in siblings.values():
        weights = tuple(arguments(layer)["weight"] for layer in layers)
        size = 0 if weights in joined else sum(spec(weight).nbytes for weight in weights)
        if len(layers) > 1 and size <= budget:
            budget -= size
            _fuse(layers, joined)
            fused += len(layers)
    return fused


def _fuse(layers: list[Any], joined: dict[tuple[Node, ...], Node]) -> None:
    first = layers[0]
    widths = [spec(layer).shape[-1] for layer in layers]

    def join(name: str) -> Node | None:
        pieces = tuple(arguments(layer)[name] for layer in layers)
        if pieces[0] is None:
            return None
        if pieces not in joined:
            for piece in pieces:
                _move_before(piece, first)
            like = spec(pieces[0]).reshaped(sum(widths), *spec(pieces[0]).shape[1:])
            joined[pieces] = emit(first, aten.cat.default, list(pieces), like=like)
        _move_before(joined[pieces], first)
        return joined[pieces]

    like = spec(first).reshaped(*spec(first).shape[:-1], sum(widths))
    joint = emit(first, aten.linear.default, first.args[0], join("weight"), join("bias"), like=like)
    start = 0
    for layer, width in zip(layers, widths, strict=True):
        substitute(layer, emit(layer, aten.slice.Tensor, joint, -1, start, start + width, like=spec(layer)))
        start += width


def _move_before(node: Node, anchor: Node) -> None:
    if node > anchor:
        for item in node.all_input_nodes:
            _move_before(item, anchor)
        anchor.prepend(node)
