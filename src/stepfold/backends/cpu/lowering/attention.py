"""Run attention on the kernel: torch's operator, and the same written out as two products with a softmax between.

Causal attention stays on ATen, and so does the operator with a large mask that differs from query to query.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels.attention import attend, replacing
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.lowering.halves import may_pair
from stepfold.backends.cpu.lowering.layers import axis_order, is_plain, nodes_calling, permuted, shaped
from stepfold.graph import arguments, aten, calls, emit, is_random, is_tensor, spec, substitute, typical
from stepfold.graph.cost import flops

# With fewer, gathering the keys costs more than the kernel gains.
_MIN_QUERIES = 16
_MAX_MASK = 2**18


def lower_attention(graph: Graph, prune: bool, least: int) -> int:
    """Attention needs `least` operations."""
    count = 0
    for node in nodes_calling(graph, aten.scaled_dot_product_attention.default):
        given = arguments(node)
        tensors, mask = [given[name] for name in ("query", "key", "value")], given["attn_mask"]
        if given["is_causal"] or is_random(node) or flops(node) < least or not _fit(*tensors):
            continue
        if calls(mask, aten.expand.default):
            mask = mask.args[0]
        if mask is not None:
            like = spec(mask)
            large = like.shape[-2:-1] not in ((), (1,)) and like.numel > _MAX_MASK
            if None in like.shape or large or like.dtype not in (torch.bool, torch.float32):
                continue
        depth, width = (spec(item).shape[3] for item in tensors[1:])
        scale = depth**-0.5 if given["scale"] is None else given["scale"]
        pairs = may_pair(node) and depth % 2 == 0 and width >= LANES
        tensors[1:] = _ungrouped(node, *tensors[1:])
        substitute(node, emit(node, attend, *tensors, mask, scale, prune, like=spec(node), pairs=pairs))
        count += 1
    replacements: dict[Any, Node] = {}
    for node in nodes_calling(graph, aten.matmul.default):
        count += 2 * flops(node) >= least and _lower_written(node, replacements)
    return count


def _fit(*tensors: Any) -> bool:
    if not is_plain(*tensors):
        return False
    query, key, value = (spec(item).shape for item in tensors)
    if {len(query), len(key), len(value)} != {4} or key[:3] != value[:3] or key[0] != query[0]:
        return False
    return {type(query[1]), type(key[1])} == {int} and not query[1] % key[1] and typical(query[2]) >= _MIN_QUERIES


def _lower_written(node: Node, replacements: dict[Any, Node]) -> bool:
    """Match `softmax(masked(query @ key * scale)) @ value`, where nothing else reads the scores."""
    weights: Any
    weights, value = node.args
    if not calls(weights, aten.softmax.int, aten._softmax.default) or weights.args[1] not in (-1, 3):
        return False
    scores, chain, mask, fill = weights.args[0], [weights], None, None
    if calls(scores, aten.add.Tensor) and not scores.kwargs and all(map(is_tensor, scores.args)):
        chain.append(scores)
        scores, mask = sorted(scores.args, key=lambda item: not calls(_unscaled(item)[0], aten.matmul.default))
    elif calls(scores, aten.where.self):
        chain.append(scores)
        mask, scores, fill = scores.args
    elif calls(scores, aten.masked_fill.Scalar):
        chain.append(scores)
        scores, mask, fill = scores.args
    product, scale = _unscaled(scores)
    chain += (scores, product)
    if not calls(product, aten.matmul.default) or not is_plain(*chain, *product.args) or len(spec(product).shape) != 4:
        return False
    if (
        any(len(item.users) > 1 or spec(item) != spec(product) for item in chain)
        or len(spec(product.args[1]).shape) != 4
    ):
        return False
    added = fill if isinstance(fill, Node) else mask if fill is None else None
    if added is not None and (not is_tensor(added) or spec(added).dtype is not torch.float32):
        return False
    query, key = product.args[0], permuted(node, product.args[1], (0, 1, 3, 2))
    if not _fit(query, key, value):
        return False
    if fill is not None:
        if (mask, fill) not in replacements:
            replacements[mask, fill] = emit(node, replacing, mask, fill, like=_replaced(mask, fill, scores))
        mask = replacements[mask, fill]
    settings = {"replaces": fill is not None, "undefined": True}
    key, value = _ungrouped(node, key, value)  # type: ignore[arg-type]
    substitute(node, emit(node, attend, query, key, value, mask, scale, False, like=spec(node), **settings))
    return True


def _unscaled(scores: Any) -> tuple[Any, float]:
    if calls(scores, aten.mul.Tensor, aten.div.Tensor) and type(number := scores.args[1]) in (int, float) and number:
        return scores.args[0], number if scores.target is aten.mul.Tensor else 1 / number
    return scores, 1.0


def _replaced(mask: Any, fill: Any, scores: Node) -> Any:
    shapes = [(1,) * (4 - len(spec(x).shape)) + spec(x).shape for x in (mask, fill) if isinstance(x, Node)]
    return spec(scores).reshaped(*(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True)))


def _ungrouped(before: Node, key: Node, value: Node) -> tuple[Node, Node]:
    """Undo the repeating of heads, since the kernel shares them by itself."""
    found = [_before_repeating(before, item) for item in (key, value)]
    return (found[0], found[1]) if spec(found[0]).shape[1] == spec(found[1]).shape[1] else (key, value)


def _before_repeating(before: Node, node: Node) -> Node:
    joined: Any = node
    order = [0, 1, 2, 3]
    while own := axis_order(joined):
        joined, order = joined.args[0], [own[i] for i in order]
    if not calls(joined, aten.reshape.default, aten.flatten.using_ints) or not calls(
        joined.args[0], aten.expand.default
    ):
        return node
    axis, source = order[1], joined.args[0].args[0]
    narrow, wide = spec(source).shape, spec(joined.args[0]).shape
    if len(wide) != 5 or not all(isinstance(size, int) for size in wide[axis : axis + 2]):
        return node
    lead, rest = wide[: axis + 1], wide[axis + 2 :]
    if narrow != (*lead, 1, *rest) or spec(joined).shape != (*lead[:-1], math.prod(wide[axis : axis + 2]), *rest):
        return node
    return permuted(before, shaped(before, aten.select.int, (*lead, *rest), source, axis + 1, 0), order)
