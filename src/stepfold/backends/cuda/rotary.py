"""Write each spelling of a rotary embedding as `x * cos + turn_pairs(x) * sin`, which `fusion` can take.

Code spells out the quarter turn as slices, a negation and a join; or computes each pair's two results apart; or
multiplies complex numbers. The products and sums stay the same, in the same types.
"""

from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stepfold.graph import Spec, arguments, aten, calls, cast, emit, is_tensor, spec, substitute

RESHAPES = (aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)

_Rotation = tuple[Node, Node, Node, torch.dtype]  # what is rotated, its two tables, and the type of the arithmetic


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
        if distance != expected or not all(item is node or calls(item, *RESHAPES) for item in joined):
            continue
        for item in joined:
            if spec(item) == spec(x):
                substitute(item, emit(item, turn_pairs, x, distance, like=spec(x)))
                count += 1
    return count


def find_rotations(graph: Graph) -> int:
    """Find rotations of neighbouring pairs whose tables have one angle for each pair."""
    tables, count = _Tables(), 0
    for node in list(graph.nodes):
        if not (is_tensor(node) and spec(node).static and (found := _as_complex(node, tables) or _apart(node))):
            continue
        x, cos, sin, dtype = found
        like = replace(spec(x), dtype=dtype)
        if any(spec(table).shape[-1:] != (like.shape[-1] // 2,) for table in (cos, sin)):
            continue
        turned = emit(node, turn_pairs, x, 1, like=spec(x))
        first = emit(node, aten.mul.Tensor, x, tables.doubled(node, cos), like=like)
        second = emit(node, aten.mul.Tensor, turned, tables.doubled(node, sin), like=like)
        result = cast(node, emit(node, aten.add.Tensor, first, second, like=like), spec(node).dtype)
        if spec(result) != spec(node):
            for user in [user for user in node.users if calls(user, *RESHAPES) and spec(user) == spec(result)]:
                user.replace_all_uses_with(result)
            result = emit(node, aten.reshape.default, result, spec(node).shape, like=spec(node))
        node.replace_all_uses_with(result)
        count += 1
    return count


class _Tables:
    """Every layer reads the same tables, so each is rearranged once."""

    def __init__(self) -> None:
        self._made: dict[tuple[Node, Any], Node] = {}

    def doubled(self, before: Node, table: Node) -> Node:
        like = spec(table).reshaped(*spec(table).shape[:-1], 2 * spec(table).shape[-1])
        return self._once(before, like, aten.repeat_interleave.self_int, table, 2, -1)

    def parts(self, before: Node, table: Node) -> list[Node]:
        like = replace(spec(table), dtype=torch.float32)
        return [self._once(before, like, part, table) for part in (aten.real.default, aten.imag.default)]

    def _once(self, before: Node, like: Spec, target: Any, table: Node, *args: int) -> Node:
        if (table, target) not in self._made:
            self._made[table, target] = emit(before, target, table, *args, like=like)
        return self._made[table, target]


def _as_complex(node: Any, tables: _Tables) -> _Rotation | None:
    if not (calls(node, aten.view_as_real.default) and calls(both := node.args[0], aten.mul.Tensor)):
        return None
    if not all(is_tensor(item) and spec(item).dtype is torch.complex64 for item in both.args):
        return None
    for numbers, table in (both.args, both.args[::-1]):
        if calls(numbers, aten.view_as_complex.default) and spec(numbers) == spec(both):
            pairs = numbers.args[0].args[0] if calls(numbers.args[0], aten.contiguous.default) else numbers.args[0]
            if calls(pairs, *RESHAPES) and spec(pairs.args[0]).shape[:-1] == spec(pairs).shape[:-2]:
                cos, sin = tables.parts(node, table)
                return pairs.args[0], cos, sin, torch.float32
    return None


def _apart(node: Node) -> _Rotation | None:
    """Match `a * cos - b * sin` interleaved with `a * sin + b * cos`, in any order of factors and terms."""
    pieces = _interleaved(node)
    if not pieces or any(spec(item).dtype != spec(node).dtype for item in pieces):
        return None
    even, odd = map(_before_cast, pieces)
    if not (calls(even, aten.sub.Tensor) and calls(odd, aten.add.Tensor)) or even.kwargs or odd.kwargs:
        return None
    terms = *even.args, *odd.args
    if not all(calls(term, aten.mul.Tensor) and spec(term) == spec(even) for term in terms):
        return None
    for (a, cos), (b, sin) in product(*((term.args, term.args[::-1]) for term in even.args)):
        half = _half(a, 0)
        if half and half == _half(b, 1) and half[1] == 1 and spec(a).shape == spec(even).shape:
            crossed = {frozenset(term.args) for term in odd.args} == {frozenset((a, sin)), frozenset((b, cos))}
            if crossed and is_tensor(cos) and is_tensor(sin):
                return half[0], cos, sin, spec(even).dtype
    return None


def _interleaved(node: Any) -> tuple[Node, Node] | None:
    """Return the even and the odd places of a tensor that is made of nothing else."""
    last = len(spec(node).shape) - 1
    if calls(node, aten.stack.default):
        pieces, axis = arguments(node).values()
        return tuple(pieces) if len(pieces) == 2 and axis in (-1, last) else None
    if not (calls(node, aten.slice_scatter.default) and calls(node.args[0], aten.slice_scatter.default)):
        return None
    places = range(spec(node).shape[-1])
    written = {
        places[given["start"] : given["end"] : given["step"]]: given["src"]
        for given in map(arguments, (node.args[0], node))
        if given["dim"] in (-1, last)
    }
    return (written[places[::2]], written[places[1::2]]) if written.keys() == {places[::2], places[1::2]} else None


def _before_cast(node: Any) -> Any:
    return node.args[0] if calls(node, aten._to_copy.default, aten.to.dtype) else node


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
        distances = {range(index * half, (index + 1) * half): half, range(index, 2 * half, 2): 1}
        return (whole, distances[taken]) if axis == -1 and shape[-1] == 2 * half and taken in distances else None
    if axis < -2 or shape[axis] != 2 or given["index"] != index or not calls(whole, *RESHAPES):
        return None
    x = whole.args[0]
    return (x, 1 if axis == -1 else shape[-1]) if spec(x).shape[:-1] == shape[:-2] else None
