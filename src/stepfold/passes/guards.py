"""Let a graph run to its end whatever its guards say, with no size or branch that depends on values.

The guards become one more result, which the host reads after the run. Past a guard that has failed, the graph meets
values that the original never would, so every index is clamped, and being in range is a guard too: a GPU does not
survive an index out of range.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.graph import (
    Spec,
    ancestors,
    arguments,
    aten,
    calls,
    emit,
    has_effect,
    is_tensor,
    literal,
    prune,
    results,
    spec,
    substitute,
)
from stepfold.graph.guards import UNNUMBERED, guard
from stepfold.passes.dependence import weights_only

_ALONG_AN_AXIS = (
    *(aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce),
    *(aten.index_add, aten.index_copy, aten.index_fill),
)


def fold_pinned(graph: Graph) -> None:
    """Compute beforehand what follows from an input that a guard allows one value, such as a grid's sizes.

    The guards themselves go on reading the input, so that the first one to fail is the one where the code would part.
    """
    guards, fixed, known = graph.find_nodes(op="call_function", target=guard), weights_only(graph), dict[Node, Node]()
    for claim in (node.args[0] for node in guards):
        if calls(claim, aten.all.default) and calls(claim.args[0], aten.eq.Tensor):
            seen, value = claim.args[0].args
            if seen.op == "placeholder" and calls(value, literal) and not spec(seen).dtype.is_floating_point:
                known |= {seen: value} if spec(seen) == spec(value) else {}
    if not known:
        return
    start, guarding = next(node for node in graph.nodes if node.op != "placeholder"), ancestors(guards)
    known = {seen: emit(start, literal, *value.args, like=spec(value)) for seen, value in known.items()}
    for node in list(graph.nodes):
        if known.keys().isdisjoint(inputs := node.all_input_nodes) or node.op == "output":
            continue
        if node not in guarding:
            for item in filter(known.__contains__, inputs):
                node.replace_input_with(item, known[item])
        elif not has_effect(node) and all(item in known or item in fixed for item in inputs):
            with graph.inserting_before(node):
                known[node] = graph.node_copy(node, lambda item: known.get(item, item))
    prune(graph)


def defer_guards(graph: Graph) -> tuple[int, ...]:
    """If there are guards, append a vector of bools to the results, and return the number of the guard behind each."""
    fixed = weights_only(graph)
    for node in [node for node in graph.nodes if getattr(node.target, "overloadpacket", None) is aten._assert_async]:
        if (claim := node.args[0]) not in fixed:
            emit(
                node,
                guard,
                emit(node, aten.all.default, claim, like=Spec((), torch.bool, spec(claim).device)),
                UNNUMBERED,
                like=None,
            )
        graph.erase_node(node)
    guarded = bool(graph.find_nodes(op="call_function", target=guard))
    for node in list(graph.nodes):
        family = getattr(node.target, "overloadpacket", None)
        if node in fixed:
            continue
        if family is aten.nonzero_static:
            _find_by_counting(node)
        elif family is aten.index_put and any(item and spec(item).dtype is torch.bool for item in node.args[1]):
            _fill_by_choosing(node)
        elif node.target is aten.masked_fill.Tensor:  # On a GPU it reads the value on the host.
            _choose(node, *node.args[1:])
        elif guarded and family is aten.masked_scatter:
            _scatter_by_counting(node)
        elif guarded:
            _clamp_indices(node, family, fixed)
    guards, output = sorted(graph.find_nodes(op="call_function", target=guard)), graph.output_node()
    if guards:
        devices = [spec(node.args[0]).device for node in guards]
        like = Spec((), torch.bool, next((item for item in devices if item.type != "cpu"), devices[0]))
        flags = [emit(output, aten._to_copy.default, node.args[0], device=like.device, like=like) for node in guards]
        output.args = ((*results(graph), emit(output, aten.stack.default, flags, like=like.reshaped(len(flags)))),)
    numbers = tuple(node.args[1] for node in guards)
    for node in guards:
        graph.erase_node(node)
    prune(graph)
    return numbers


def _writer(node: Node, dtype: torch.dtype, *shape: int) -> Callable[..., Node]:
    """Return a function that inserts operations with results of one kind."""
    return partial(emit, node, like=Spec(shape, dtype, spec(node).device))


def _ranks(node: Node, mask: Node) -> tuple[Node, Node]:
    """Return a mask as a vector, and how many of its elements up to each are true."""
    count = spec(mask).numel
    flags = _writer(node, torch.bool, count)
    flat = flags(
        aten._to_copy.default,
        _writer(node, spec(mask).dtype, count)(aten.reshape.default, mask, [count]),
        dtype=torch.bool,
    )
    return flat, _writer(node, torch.int64, count)(aten.cumsum.default, flat, 0, dtype=torch.int64)


def _find_by_counting(node: Any) -> None:
    """Each true element writes its place at its rank. The others, and any too many, write to spare ends."""
    shape, (size, rank), device = spec(node.args[0]).shape, spec(node).shape, spec(node).device
    count = math.prod(shape)
    room = max(size + 2, count)  # TensorRT scatters no more values than there are places.
    each, table, found = (_writer(node, torch.int64, length) for length in (count, room, size))
    flat, ranks = _ranks(node, node.args[0])
    targets = each(
        aten.clamp.default,
        each(aten.mul.Tensor, ranks, each(aten._to_copy.default, flat, dtype=torch.int64)),
        0,
        size + 1,
    )
    zeros = table(aten.zeros.default, [room], dtype=torch.int64, device=device)
    written = table(aten.scatter.src, zeros, 0, targets, each(aten.arange.default, count, device=device))
    places, axes = found(aten.slice.Tensor, written, 0, 1, size + 1), list[Node]()
    for length in reversed(shape[1:]):
        axes.append(found(aten.remainder.Scalar, places, length))
        places = found(aten.div.Tensor_mode, places, length, rounding_mode="floor")
    if rank:
        substitute(node, emit(node, aten.stack.default, [places, *reversed(axes)], 1, like=spec(node)))


def _fill_by_choosing(node: Any) -> None:
    """The recorder leaves a mask among the indices only if it is alone there, and one value is written."""
    indices, value = node.args[1:3]
    like, mask = spec(node), indices[-1]
    shape = (*spec(mask).shape, *[1] * (len(like.shape) - len(indices) + 1 - len(spec(mask).shape)))
    mask = emit(node, aten.reshape.default, mask, list(shape), like=spec(mask).reshaped(*shape))
    mask = _writer(node, torch.bool, *shape)(aten._to_copy.default, mask, device=like.device)
    _choose(node, mask, emit(node, aten.reshape.default, value, [], like=spec(value).reshaped()))


def _choose(node: Node, mask: Node, value: Node) -> None:
    like = spec(node)
    value = _writer(node, like.dtype)(aten._to_copy.default, value, dtype=like.dtype, device=like.device)
    substitute(node, emit(node, aten.where.self, mask, value, node.args[0], like=like))


def _scatter_by_counting(node: Any) -> None:
    whole, mask, source = node.args
    like, supply = spec(node), spec(source).numel
    if not (like.numel and supply):
        return
    # A mask that is broadcast along the last axes takes whole rows.
    lengths, rows = (1,) * (len(like.shape) - len(spec(mask).shape)) + spec(mask).shape, list(like.shape)
    while mask.target is aten.expand.default and len(spec(mask.args[0]).shape) == len(rows):
        mask, lengths = mask.args[0], spec(mask.args[0]).shape
    width = rows[-1] if rows and lengths[-1] == 1 and supply % rows[-1] == 0 else 1
    rows[-1:] = [rows[-1] // width] if rows else []
    mask = _writer(node, torch.bool, *rows)(aten.expand.default, mask, rows)
    each = _writer(node, torch.int64, math.prod(rows))
    places = each(aten.clamp.default, each(aten.sub.Tensor, _ranks(node, mask)[1], 1), 0, None)
    table = _writer(node, like.dtype, supply // width, width)(aten.reshape.default, source, [supply // width, width])
    places = _within(node, places, 0, supply // width)
    taken = _writer(node, like.dtype, math.prod(rows), width)(aten.index_select.default, table, 0, places)
    taken = emit(node, aten.reshape.default, taken, list(like.shape), like=like)
    substitute(node, emit(node, aten.where.self, mask, taken, whole, like=like))


def _clamp_indices(node: Any, family: Any, fixed: set[Node]) -> None:
    def within(index: Any, length: int, wraps: bool = False) -> Any:
        safe = not is_tensor(index) or index in fixed or not (length and spec(index).numel)
        return index if safe else _within(node, index, -length * wraps, length)

    if family is aten.embedding:
        node.update_arg(1, within(node.args[1], spec(node.args[0]).shape[0]))
    elif family in _ALONG_AN_AXIS:
        length = (spec(node.args[0]).shape or [1])[arguments(node)["dim"]]
        node.update_arg(2, within(node.args[2], length, family is aten.index_fill))
    elif family in (aten.index, aten.index_put):
        node.update_arg(1, [within(*pair, True) for pair in zip(node.args[1], spec(node.args[0]).shape, strict=False)])
    elif family is aten.take:
        node.update_arg(1, within(node.args[1], spec(node.args[0]).numel, True))


def _within(node: Node, index: Node, start: int, stop: int) -> Node:
    like = spec(index)
    clamped = emit(node, aten.clamp.default, index, start, stop - 1, like=like)
    same = emit(node, aten.eq.Tensor, clamped, index, like=Spec(like.shape, torch.bool, like.device))
    emit(node, guard, emit(node, aten.all.default, same, like=Spec((), torch.bool, like.device)), UNNUMBERED, like=None)
    return clamped
