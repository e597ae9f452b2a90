"""Move a low-rank patch off a weight that is made again at every call, so that the weight can stay as it is stored.

Matches `linear(x, W + s B A)`, where W is packed or borrowed, and makes it `linear(x, W) + (s x Aᵀ) Bᵀ`. The patch may
go through casts, may cover only some outputs, and may be one of several. It is left alone if anything on the way is
rounded more coarsely than the layer's own type, as when a library quantises the patched weight again.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, calls, cast, emit, is_tensor, spec, substitute
from stepfold.passes.dependence import fleeting

_PRODUCTS = (aten.mm.default, aten.matmul.default)


class _Patch(NamedTuple):
    up: Node
    down: Node
    factors: list[Any]
    first: int = 0  # output


def detach_patches(graph: Graph) -> int:
    if not any(graph.find_nodes(op="call_function", target=target) for target in _PRODUCTS):
        return 0
    count, remade = 0, fleeting(graph)
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        x, weight, bias = arguments(node).values()
        patches, dtype = list[_Patch](), spec(node).dtype
        while len(spec(weight).shape) == 2 and (found := _last_patch(weight, dtype)):
            weight = found[0]
            patches.append(found[1])
        if not patches or weight not in remade or spec(x).dtype is not dtype or spec(weight).device != spec(x).device:
            continue
        total = emit(node, aten.linear.default, x, cast(node, weight, dtype), bias, like=spec(node))
        for patch in reversed(patches):
            total = emit(node, aten.add.Tensor, total, _branch(node, x, patch), like=spec(node))
        substitute(node, total)
        count += len(patches)
    return count


def _last_patch(weight: Node, dtype: torch.dtype) -> tuple[Node, _Patch] | None:
    """Return the weight as it was before its last patch, and that patch."""
    total = _uncast(weight, dtype)
    if calls(total, aten.slice_scatter.default):
        whole, part, axis, start, end, step = arguments(total).values()
        if (found := _last_patch(part, dtype)) and calls(found[0], aten.slice.Tensor):
            same = tuple(arguments(found[0]).values()) == (whole, axis, start, end, step)
            if same and (axis, step) == (0, 1) and (start or 0) >= 0:
                return whole, found[1]._replace(first=found[1].first + (start or 0))
    elif calls(total, aten.add.Tensor) and _is_fine(total, dtype) and all(map(is_tensor, total.args)):
        (before, change), factors = total.args, [*total.kwargs.values()]
        while calls(change := _uncast(change, dtype), aten.mul.Tensor) and _is_fine(change, dtype):
            orders = [pair for pair in (change.args, change.args[::-1]) if _is_number(pair[1])]
            if not orders:
                return None
            change, factor = orders[0]
            factors.append(factor)
        fits = calls(change, *_PRODUCTS) and spec(change).shape == spec(before).shape == spec(total).shape
        fits = fits and all(len(spec(item).shape) == 2 for item in change.args)
        if fits and _is_fine(change, dtype) and spec(change).device == spec(total).device:
            return before, _Patch(change.args[0], change.args[1], factors)
    return None


def _uncast(node: Any, dtype: torch.dtype) -> Any:
    casts = (aten.to, aten._to_copy)
    while getattr(node.target, "overloadpacket", None) in casts and _is_fine(node, dtype):
        if spec(node).device != spec(node.args[0]).device:
            break
        node = node.args[0]
    return node


def _is_fine(node: Node, dtype: torch.dtype) -> bool:
    """Tell whether a node rounds no more than a type does."""
    return spec(node).dtype.is_floating_point and torch.finfo(spec(node).dtype).eps <= torch.finfo(dtype).eps


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (is_tensor(value) and spec(value).shape == ())


def _branch(node: Node, x: Node, patch: _Patch) -> Node:
    like, (rows, rank), up = spec(node), spec(patch.up).shape, patch.up
    for factor in patch.factors:
        up = emit(node, aten.mul.Tensor, up, factor, like=spec(up))
    if rows != (outputs := like.shape[-1]):
        padding = 0, 0, patch.first, outputs - patch.first - rows
        up = emit(node, aten.constant_pad_nd.default, up, padding, like=spec(up).reshaped(outputs, rank))
    down = cast(node, patch.down, like.dtype)
    narrow = emit(node, aten.linear.default, x, down, like=like.reshaped(*like.shape[:-1], rank))
    return emit(node, aten.linear.default, narrow, cast(node, up, like.dtype), like=like)
