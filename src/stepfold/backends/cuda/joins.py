"""Spare a `cat` its copy."""

import math
import operator
from typing import Any

from torch.fx import Graph, Node

from stepfold.backends.cuda import fusion
from stepfold.backends.cuda.formulas import is_plain
from stepfold.backends.cuda.kernels.linear import activated_linear, placed_linear
from stepfold.backends.cuda.kernels.places import join, make_places
from stepfold.backends.cuda.kernels.rows import fused
from stepfold.backends.cuda.rotary import RESHAPES
from stepfold.graph import arguments, aten, calls, emit, placeholders, spec, substitute
from stepfold.passes.dependence import fleeting, is_stored, weights_only


def large_joins(graph: Graph) -> list[Node]:
    """Return the `cat`s that run at each step, on pieces of their own type and rank."""
    nodes = sorted(graph.find_nodes(op="call_function", target=aten.cat.default))
    fixed = weights_only(graph) | fleeting(graph) if nodes else set()
    nodes = [node for node in nodes if is_plain(node) and node not in fixed]
    return [node for node in nodes if spec(node).numel >= fusion.MIN_LONE_VALUES and _is_uniform(node)]


def take_apart(node: Node) -> tuple[list[Any], int]:
    """Return a `cat`'s pieces and its axis."""
    pieces, axis = arguments(node).values()
    return list(pieces), axis % len(spec(node).shape)


def cancel_splits(graph: Graph) -> int:
    """Replace a `cat` of all of a tensor's slices, in their order, by that tensor."""
    count = 0
    for node in large_joins(graph):
        pieces, axis = take_apart(node)
        if not all(calls(piece, aten.slice.Tensor) for piece in pieces):
            continue
        whole, places, start = pieces[0].args[0], range(spec(node).shape[axis]), 0
        for given in map(arguments, pieces):
            taken = places[given["start"] : given["end"] : given["step"]]
            alike = (
                given["self"] is whole and spec(whole) == spec(node) and given["dim"] % len(spec(node).shape) == axis
            )
            if not alike or taken != places[start : start + len(taken)]:
                break
            start += len(taken)
        else:
            substitute(node, whole)
            count += 1
    return count


def write_in_place(graph: Graph) -> int:
    """Have kernels write pieces that nothing else reads into the `cat`'s result, if at most one is left to copy."""
    inputs, count = [node for node in placeholders(graph) if not is_stored(node)], 0
    fixed = weights_only(graph)
    for node in large_joins(graph):
        (pieces, axis), like = take_apart(node), spec(node)
        writers = {i: _writer(piece, node) for i, piece in enumerate(pieces) if pieces.count(piece) == 1}
        found = {i: writer for i, writer in writers.items() if writer and writer not in fixed}
        if not (found and inputs) or len(found) < len(pieces) - 1:
            continue
        first, lengths = min(found.values()), [spec(piece).shape[axis] for piece in pieces]
        places = emit(first, make_places, like.shape, axis, lengths, like.dtype, like.device, *inputs, like=None)
        for i, writer in found.items():
            place = emit(writer, operator.getitem, places, i, like=None)
            if writer.target is fused:
                writer.update_kwarg("places", {**writer.kwargs.get("places", {}), pieces[i].args[1]: place})  # type: ignore[dict-item]
            elif writer.target is activated_linear:
                writer.update_kwarg("place", place)
            else:
                writer.args, writer.kwargs, writer.target = (*arguments(writer).values(), place), {}, placed_linear
        substitute(node, emit(node, join, places, pieces, like=like))
        count += 1
    return count


def _is_uniform(node: Node) -> bool:
    like = spec(node)
    pieces = [spec(piece) if is_plain(piece) else None for piece in arguments(node)["tensors"]]
    return all(
        piece and len(piece.shape) == len(like.shape) and piece.reshaped(*like.shape) == like for piece in pieces
    )


def _writer(piece: Any, node: Node) -> Node | None:
    """Return the kernel that could write a piece in place."""
    if calls(piece, operator.getitem) and calls(piece.args[0], fused):
        return piece.args[0] if len(piece.users) == 1 else None  # type: ignore[no-any-return]
    while len(piece.users) == 1 and calls(piece, *RESHAPES):
        piece = piece.args[0]
    if len(piece.users) > 1 or not calls(piece, activated_linear, aten.linear.default):
        return None
    if piece.target is aten.linear.default:
        _, weight, bias = arguments(piece).values()
        plain = len(spec(piece).shape) > 1 and len(spec(weight).shape) == 2
        has_gaps = math.prod(spec(node).shape[: take_apart(node)[1]]) > 1
        if has_gaps or not plain or (bias is not None and spec(bias).shape != spec(weight).shape[:1]):
            return None
    return piece  # type: ignore[no-any-return]
