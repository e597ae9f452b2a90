"""Recognise the quarter turn in a rotary embedding, which code spells out as slices, a negation and a join."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, calls, emit, spec, substitute

_RESHAPES = (aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)


def turn_pairs(x: Tensor, distance: int) -> Tensor:
    """Graph operation: turn each pair (a, b) of values this far apart along the last axis into (-b, a)."""
    a, b = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
    return torch.stack((-b, a), -2).flatten(-3)


def find_turns(graph: Graph) -> int:
    """Splits must already be slices."""
    count = 0
    for node in [node for node in graph.nodes if calls(node, aten.cat.default, aten.stack.default)]:
        pieces, axis = arguments(node).values()
        if len(pieces) != 2 or not calls(pieces[0], aten.neg.default) or axis not in (-1, len(spec(node).shape) - 1):
            continue
        first, second = _half(pieces[1], 0), _half(pieces[0].args[0], 1)
        if first is None or first != second:
            continue
        x, distance = first
        joined = list(node.users) if node.target is aten.stack.default else [node]
        expected = 1 if node.target is aten.stack.default else spec(x).shape[-1] // 2
        if distance != expected or not all(item is node or calls(item, *_RESHAPES) for item in joined):
            continue
        for item in joined:
            if spec(item) == spec(x):
                substitute(item, emit(item, turn_pairs, x, distance, like=spec(x)))
                count += 1
    return count


def _half(node: Any, index: int) -> tuple[Node, int] | None:
    """If a node is the first or second of each pair along a tensor's last axis, return that and the distance."""
    if not calls(node, aten.slice.Tensor, aten.select.int):
        return None
    given = arguments(node)
    whole = given["self"]
    shape = spec(whole).shape
    axis = given["dim"] % len(shape) - len(shape)
    if None in shape:
        return None
    if node.target is aten.slice.Tensor:
        half, taken = shape[-1] // 2, range(shape[-1])[given["start"] : given["end"] : given["step"]]
        fits = axis == -1 and shape[-1] == 2 * half and taken == range(index * half, (index + 1) * half)
        return (whole, half) if fits else None
    if axis < -2 or shape[axis] != 2 or given["index"] != index or not calls(whole, *_RESHAPES):
        return None
    x = whole.args[0]
    return (x, 1 if axis == -1 else shape[-1]) if spec(x).shape[:-1] == shape[:-2] else None
