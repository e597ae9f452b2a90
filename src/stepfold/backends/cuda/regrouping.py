"""Move reshapes, joins and casts out from between operations that `fusion` could give to one kernel.

No value changes: each operation is done on the same numbers as before.
"""

import heapq
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cuda.formulas import NORMS, formula, is_plain
from stepfold.backends.cuda.joins import large_joins, take_apart
from stepfold.backends.cuda.rotary import RESHAPES
from stepfold.graph import Spec, arguments, aten, calls, emit, spec, substitute
from stepfold.passes.dependence import weights_only


def split_heads_before_norms(graph: Graph) -> int:
    """A norm over all heads, whose result is cut into heads for more work, becomes a norm over the last two axes."""
    count = 0
    for node in [node for node in graph.nodes if calls(node, *RESHAPES) and calls(node.args[0], *NORMS)]:
        norm, like = node.args[0], spec(node)
        found = formula(norm) if len(norm.users) == 1 and spec(norm).shape[:-1] == like.shape[:-2] else None
        if not (found and len(found.axes) == 1 and len(like.shape) > len(spec(norm).shape)):
            continue
        if not any(map(formula, node.users)):
            continue
        given = arguments(norm) | {"normalized_shape": like.shape[-2:]}
        for name, item in given.items():
            if isinstance(item, Node):
                shape = like.shape if name == "input" else like.shape[-2:]
                given[name] = emit(node, aten.reshape.default, item, shape, like=spec(item).reshaped(*shape))
        substitute(node, emit(node, norm.target, *given.values(), like=like))
        count += 1
    return count


def work_before_joins(graph: Graph) -> int:
    """Do the work that follows a `cat` on each of its pieces, if those come from such work too.

    The work must give one tensor of the same shape, and read nothing else as large: a rotary embedding, for instance.
    """
    count, slices, fixed = 0, _Slices(), weights_only(graph)
    for node in large_joins(graph):
        pieces, axis = take_apart(node)
        if not all(len(piece.users) == 1 and piece not in fixed and formula(piece) for piece in pieces):
            continue
        work = _work_on(node, axis)
        ends = [item for item in (node, *work) if any(user not in work for user in item.users)]
        if not work or ends != work[-1:]:
            continue
        (end,), back, start, done = ends, axis - len(spec(node).shape), 0, []
        for piece in pieces:
            twins, stop = {node: piece}, start + spec(piece).shape[axis]
            for item in work:
                for other in item.all_input_nodes:
                    twins[other] = twins.get(other) or slices.of(end, other, back, start, stop)
                with graph.inserting_before(end):
                    twins[item] = graph.node_copy(item, twins.__getitem__)
                twins[item].meta = {"spec": _cut(spec(item), back, stop - start)}
            done.append(twins[end])
            start = stop
        end.replace_all_uses_with(emit(end, aten.cat.default, done, axis, like=spec(end)))
        for item in reversed((node, *work)):
            graph.erase_node(item)
        count += 1
    return count


def repeat_widenings(graph: Graph) -> int:
    """Give each reader of `x.float()` a cast of its own. A kernel widens for nothing, and then stores only `x`."""
    count, fixed = 0, weights_only(graph)
    for node in [node for node in graph.nodes if calls(node, aten.to.dtype, aten._to_copy.default)]:
        if node in fixed or not formula(node) or not _widens(node):
            continue
        for user in [user for user in sorted(node.users)[1:] if formula(user)]:
            user.replace_input_with(node, emit(user, node.target, *node.args, like=spec(node), **node.kwargs))
            count += 1
    return count


def delay_joins(graph: Graph) -> int:
    """Put each `cat` just before its first reader, so that its pieces' kernels can wait for their siblings."""
    nodes = [node for node in large_joins(graph) if node.next not in node.users]
    for node in reversed(nodes):
        min(node.users).prepend(node)
    return len(nodes)


def _widens(node: Any) -> bool:
    return spec(node).dtype is torch.float32 and spec(node.args[0]).dtype.itemsize == 2


def _work_on(join: Node, axis: int) -> list[Node]:
    """Return, in order, the operations downstream of a `cat` that treat each place along its axis alone."""
    work, pending, like = dict.fromkeys([join]), sorted(join.users), spec(join)
    while pending:
        node = heapq.heappop(pending)
        found = formula(node) if node not in work and is_plain(node) else None
        if not found or axis in found.axes or calls(node, aten.expand_as.default):
            continue
        shape, others = spec(node).shape, [item for item in node.all_input_nodes if item not in work]
        fits = shape in (like.shape, (*like.shape[:-1], 1)) and shape[axis] == like.shape[axis]
        if fits and all(spec(item).numel < like.numel for item in others):
            work[node] = None
            for user in node.users:
                heapq.heappush(pending, user)
    return list(work)[1:]


def _cut(like: Spec, axis: int, length: int) -> Spec:
    shape = list(like.shape)
    shape[axis] = length
    return like.reshaped(*shape)


class _Slices:
    """Makes each slice of a table once, so that `fusion` sees which kernels read the same one."""

    def __init__(self) -> None:
        self._made: dict[tuple[Node, int, int, int], Node] = {}

    def of(self, before: Node, table: Node, axis: int, start: int, stop: int) -> Node:
        """`axis` counts from the end. A table that is broadcast along it stays whole."""
        like, key = spec(table), (table, axis, start, stop)
        if len(like.shape) < -axis or like.shape[axis] == 1:
            return table
        if key not in self._made or self._made[key] > before:
            self._made[key] = emit(before, aten.slice.Tensor, *key, like=_cut(like, axis, stop - start))
        return self._made[key]
