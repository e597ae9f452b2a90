"""Remove operations that change no value, and compute each distinct value once.

Graphs are functional and promise no strides, so a copy is its source and a view is a reshape. Arithmetic goes only if
it is exactly the identity: `x * 1` does, `x + 1e-15` does not.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, calls, emit, has_effect, is_tensor, spec, substitute

# Each is the identity if its result has the shape and type of its first argument.
_COPIES = {
    *(aten.contiguous, aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy, aten.to, aten._to_copy, aten.type_as),
    *(aten.reshape, aten.expand, aten.expand_as, aten.squeeze, aten.flatten, aten.repeat),
}
_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_SPLITS = (aten.chunk, aten.split, aten.split_with_sizes, aten.unbind)
_READ_STRIDES = (aten.view_as_complex.default, aten.view.dtype)


def remove_identities(graph: Graph) -> int:
    removed = 0
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten.view_as.default:
            node.target = aten.reshape_as.default
        elif node.target is aten.type_as.default or node.target is aten.to.other:
            # Only the other tensor's type matters. Reading it would tie this node to what that one depends on.
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": spec(node).dtype, "device": spec(node).device}
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target in _READ_STRIDES:
            node.update_arg(0, emit(node, aten.contiguous.default, node.args[0], like=spec(node.args[0])))
        elif is_identity(node):
            substitute(node, node.args[0])
            removed += 1
        elif source := _before_reshapes(node) or _only_piece(node):
            substitute(node, source)
            removed += 1
    return removed


def _before_reshapes(node: Any) -> Node | None:
    """Return the tensor that some reshapes in a row have come back to. An edit of a view leaves these."""
    source = node
    while calls(source, aten.reshape.default, aten.flatten.using_ints):
        source = source.args[0]
        if spec(source) == spec(node) and None not in spec(node).shape:
            return source
    return None


def _only_piece(node: Any) -> Node | None:
    """Return the tensor that is joined only with empty ones, as by a new key-value cache, or is split into one."""
    pieces = node.args[0] if node.target is aten.cat.default else ()
    if node.target is operator.getitem and getattr(node.args[0].target, "overloadpacket", None) in _SPLITS:
        pieces = node.args[0].args[:1]
    pieces = [item for item in pieces if 0 not in spec(item).shape]
    return pieces[0] if len(pieces) == 1 and spec(pieces[0]) == spec(node) and None not in spec(node).shape else None


def is_identity(node: Node) -> bool:
    first: Any = node.args[0] if node.args else None
    if not (is_tensor(node) and is_tensor(first) and spec(node) == spec(first)) or None in spec(node).shape:
        return False
    family = getattr(node.target, "overloadpacket", None)
    if family in _DROPOUTS:
        return not (arguments(node)["train"] and arguments(node)["p"])
    if node.target in (aten.mul.Tensor, aten.div.Tensor):
        return bool(node.args[1] == 1)
    return family in _COPIES or node.target is aten.repeat_interleave.self_int


def merge_duplicates(graph: Graph) -> int:
    seen: dict[Any, Node] = {}
    merged = 0
    for node in list(graph.nodes):
        if node.op == "call_function" and not has_effect(node):
            # By text, so that 1, 1.0 and True, or 0.0 and -0.0, stay apart.
            first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if first is not node:
                substitute(node, first)
                merged += 1
    return merged


def cosines_as_sines(graph: Graph) -> int:
    """Write cos x as 1 - 2 sin²(x/2) in fp64, for which ONNX Runtime 1.26 has only a sine. FLUX's RoPE needs it."""
    cosines = graph.find_nodes(op="call_function", target=aten.cos.default)
    doubles = [node for node in cosines if spec(node.all_input_nodes[0]).dtype is torch.float64]
    for node in doubles:
        step = partial(emit, node, like=spec(node))
        sine = step(aten.sin.default, step(aten.mul.Tensor, node.args[0], 0.5))
        substitute(node, step(aten.add.Tensor, step(aten.mul.Tensor, step(aten.mul.Tensor, sine, sine), -2.0), 1.0))
    return len(doubles)


def splits_as_slices(graph: Graph) -> int:
    """ONNX writes a split as a sequence of tensors, which TensorRT lacks and other runtimes copy."""
    changed = 0
    for node in [node for node in graph.nodes if getattr(node.target, "overloadpacket", None) in _SPLITS]:
        given, family = arguments(node), node.target.overloadpacket
        whole, axis = given["self"], given["dim"]
        length = spec(whole).shape[axis]
        sizes = given.get("split_sizes", given.get("split_size", given.get("chunks", 1)))
        if not all(
            isinstance(size, int) for size in (length, *(sizes if isinstance(sizes, (list, tuple)) else [sizes]))
        ):
            continue
        for piece in list(node.users):
            index = piece.args[1]
            if family is aten.unbind:
                substitute(piece, emit(piece, aten.select.int, whole, axis, index, like=spec(piece)))
                continue
            step = -(-length // sizes) if family is aten.chunk else sizes
            start = index * step if isinstance(step, int) else sum(step[:index])
            stop = start + spec(piece).shape[axis]
            substitute(piece, emit(piece, aten.slice.Tensor, whole, axis, start, stop, like=spec(piece)))
        changed += 1
    return changed
