"""Run neighbouring elementwise operations as one program over rows: RMS norms, rotary embeddings, gates, solver steps.

A group gives one result. Its operations have the same leading dimensions, and may sum or join along the last. Tensors
whose last dimension is probably not the innermost in memory, such as channels-last images, are left to ATen.
"""

import heapq
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels import rows as code
from stepfold.backends.cpu.kernels.attention import attend
from stepfold.backends.cpu.kernels.launch import bits
from stepfold.backends.cpu.kernels.layer_norm import layer_norm
from stepfold.backends.cpu.kernels.linear import linear
from stepfold.backends.cpu.kernels.narrow import narrow_linear
from stepfold.backends.cpu.kernels.rows import Instruction, Program, run_rows
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.lowering.layers import axis_order, is_plain
from stepfold.graph import arguments, aten, calls, emit, extract, is_tensor, is_view, spec, substitute, to_function
from stepfold.passes.dependence import fleeting, weights_only

# A node, a number, or a code and its operands. JOIN's are the pieces of a row.
Term = Any
JOIN = -1

_BINARY = {aten.add: code.ADD, aten.sub: code.SUB, aten.mul: code.MUL, aten.div: code.DIV}
_UNARY = {
    aten.sqrt.default: code.SQRT,
    aten.silu.default: code.SILU,
    aten.mish.default: code.MISH,
    aten.sigmoid.default: code.SIGMOID,
}
_GIVE_ROWS = (linear, narrow_linear, layer_norm, attend, aten.scaled_dot_product_attention.default)


def fuse_rows(graph: Graph, least: int) -> int:
    """A group needs `least` operations."""
    skipped, turned = weights_only(graph) | fleeting(graph), _turned(graph)
    terms = {node: term for node in graph.nodes if node not in skipped and (term := _term(node, turned)) is not None}
    programs: dict[Any, Program] = {}
    count = 0
    for root in reversed(list(terms)):
        if root not in terms or spec(root).shape[-1] == 1:
            continue
        group = _grow(root, terms)
        if len(group) >= least:
            writer = _Writer(root, group)
            key = tuple(writer.instructions), tuple(writer.registers), spec(root).shape[-1]
            ranked = key, len(spec(root).shape)
            if ranked not in programs:
                programs[ranked] = Program(*key, _original(root, writer.inputs))
            substitute(root, emit(root, run_rows, programs[ranked], *writer.inputs, like=spec(root)))
            for node in list(group)[1:]:
                graph.erase_node(node)
            count += len(group)
        for node in group:
            del terms[node]
    return count


def join_scatters(graph: Graph) -> int:
    """Code that fills a new tensor slice by slice has joined those slices."""
    count = 0
    for node in reversed(graph.find_nodes(op="call_function", target=aten.slice_scatter.default)):
        shape, base, pieces = spec(node).shape, node, []
        axis = arguments(node)["dim"] % len(shape)
        while calls(base, aten.slice_scatter.default) and isinstance(shape[axis], int):
            given = arguments(base)
            if given["dim"] % len(shape) != axis or given["step"] != 1 or not is_plain(given["src"]):
                break
            if any(isinstance(given[name], Node) for name in ("start", "end")):
                break
            pieces.append((*slice(given["start"], given["end"]).indices(shape[axis])[:2], given["src"]))
            base = given["self"]
        if pieces and is_plain(node):
            starts, stops, parts = zip(*sorted(pieces), strict=True)
            if (*starts, shape[axis]) == (0, *stops):
                substitute(node, emit(node, aten.cat.default, list(parts), axis, like=spec(node)))
                count += 1
    return count


def _turned(graph: Graph) -> set[Node]:
    """Guess which tensors have gaps along their last dimension. A wrong guess costs a copy, or a fusion."""
    turned = set[Node]()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if order := axis_order(node):
            moved = order[-1] != len(order) - 1 and spec(inputs[0]).shape[-1] != 1
            found = moved != (inputs[0] in turned)
        elif is_view(node) or calls(node, operator.getitem, aten.to.dtype, aten._to_copy.default):
            found = inputs[0] in turned
        elif not (inputs and is_tensor(node)) or node.target in _GIVE_ROWS:
            found = False
        elif calls(node, aten.cat.default) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            found = all(item in turned for item in inputs if is_tensor(item) and _is_whole(item, node))
            found &= not turned.isdisjoint(inputs)
        else:  # Whatever makes images may make them channels-last.
            found = len(spec(node).shape) >= 4 and spec(node).shape[-1] != 1
        if found:
            turned.add(node)
    return turned


def _is_whole(item: Node, reader: Node) -> bool:
    return calls(reader, aten.cat.default) or spec(item).shape == spec(reader).shape


def _term(node: Node, turned: set[Node]) -> Term:
    if node.op != "call_function" or not is_tensor(node) or not spec(node).shape or (term := _look_up(node)) is None:
        return None
    inputs = node.all_input_nodes
    return term if is_plain(node, *inputs) and not any(x in turned and _is_whole(x, node) for x in inputs) else None


def _look_up(node: Node) -> Term:
    target: Any = node.target
    family, x, rank = (
        getattr(target, "overloadpacket", None),
        node.args[0] if node.args else None,
        len(spec(node).shape),
    )
    if family in _BINARY or family is aten.rsub:
        if len(node.args) != 2 or node.kwargs or not all(isinstance(item, Node | int | float) for item in node.args):
            return None
        return (code.SUB, *node.args[::-1]) if family is aten.rsub else (_BINARY[family], *node.args)
    if target in _UNARY:
        return _UNARY[target], x
    match str(target).removeprefix("aten."):
        case "neg.default":
            return code.MUL, x, -1
        case "rsqrt.default":
            return code.DIV, 1, (code.SQRT, x)
        case "relu.default":
            return code.MAX, x, 0
        case "pow.Tensor_Scalar" if node.args[1] == 2:
            return code.MUL, x, x
        case "gelu.default":
            return code.GELU_TANH if arguments(node)["approximate"] == "tanh" else code.GELU, x
        case "addcmul.default" if arguments(node)["value"] == 1:
            return code.ADD, x, (code.MUL, *node.args[1:3])
        case "clamp.default":
            low, high = arguments(node)["min"], arguments(node)["max"]
            x = x if low is None else (code.MAX, x, low)
            return (x if high is None else (code.MIN, x, high)) if low == low and high == high else None
        case "mean.dim" | "sum.dim_IntList":
            given, width = arguments(node), spec(x).shape[-1:]  # type: ignore[arg-type]
            if given["keepdim"] and [axis % rank for axis in given["dim"] or ()] == [rank - 1] and width != (1,):
                return (code.DIV, (code.SUM, x), *width) if family is aten.mean else (code.SUM, x)
        case "rms_norm.default":
            _, shape, weight, epsilon = arguments(node).values()
            if len(shape) == 1 and shape[0] != 1:
                mean = code.DIV, (code.SUM, (code.MUL, x, x)), shape[0]
                root = code.SQRT, (code.ADD, mean, torch.finfo(torch.float32).eps if epsilon is None else epsilon)
                x = code.MUL, x, (code.DIV, 1, root)
                return x if weight is None else (code.MUL, x, weight)
        case "cat.default" if arguments(node)["dim"] % rank == rank - 1:
            return JOIN, *x  # type: ignore[misc]
    return None


def _grow(root: Node, terms: dict[Node, Term]) -> dict[Node, Term]:
    """Take in, latest first, each operation that only the group reads."""
    group, pending = {}, [_Latest(root)]
    while pending:
        node = heapq.heappop(pending).node
        inside = node is root or (node in terms and all(user in group for user in node.users))
        if node not in group and inside and spec(node).shape[:-1] == spec(root).shape[:-1]:
            group[node] = terms[node]
            for item in node.all_input_nodes:
                heapq.heappush(pending, _Latest(item))
    return group


class _Latest:
    def __init__(self, node: Node) -> None:
        self.node = node

    def __lt__(self, other: "_Latest") -> bool:
        return self.node > other.node


def _original(root: Node, inputs: list[Node]) -> Callable[..., Sequence[Tensor]]:
    graph = extract([root], {node: f"input_{i}" for i, node in enumerate(inputs)}, order=inputs)
    function = cache(lambda: to_function(graph))
    return lambda *tensors: function()(*tensors)


class _Writer:
    """Turns a group into instructions."""

    def __init__(self, root: Node, group: dict[Node, Term]) -> None:
        self.inputs = list(dict.fromkeys(x for node in group for x in node.all_input_nodes if x not in group))
        self.instructions: list[Instruction] = []
        self.registers: list[int] = []
        self._group = group
        self._found = {node: (i, self._width(node)) for i, node in enumerate(self.inputs) if self._width(node) > 1}
        for node in reversed(list(group)[1:]):  # In order, so that a long chain needs no deep recursion.
            if not calls(next(iter(node.users)), aten.cat.default):
                self._value(node)
        self._write(group[root], len(self.inputs), 0)

    def _width(self, term: Term) -> int:
        if isinstance(term, Node):
            return int((1, *spec(term).shape)[-1])
        if not isinstance(term, tuple) or term[0] == code.SUM:
            return 1
        return (sum if term[0] == JOIN else max)(map(self._width, term[1:]))  # type: ignore[no-any-return,operator]

    def _register(self, width: int) -> int:
        self.registers.append(width)
        return len(self.inputs) + len(self.registers)

    def _value(self, term: Term) -> tuple[int, int]:
        """Return the place that holds a term, and its step along a row."""
        if not isinstance(term, Node | tuple):
            self.instructions.append(Instruction(code.NUMBER, 1, place := self._register(0), 0, bits(term)))
            return place, 0
        if isinstance(term, Node) and term in self._found:
            place, width = self._found[term]
            return place, int(width > 1)
        place = self._register(width := self._width(term))
        if isinstance(term, Node) and term not in self._group:
            self.instructions.append(Instruction(code.SPREAD, 1, place, 0, self.inputs.index(term)))
        else:
            self._write(self._group[term] if isinstance(term, Node) else term, place, 0)
        if isinstance(term, Node):
            self._found[term] = place, width
        return place, int(width > 1)

    def _write(self, term: Term, place: int, column: int) -> None:
        operation, *operands = term
        width = self._width(operands[0] if operation == code.SUM else term)
        if operation != JOIN:
            values = [item for operand in operands for item in self._value(operand)]
            self.instructions.append(Instruction(operation, LANES if width == 1 else width, place, column, *values))
            return
        for piece in operands:
            size = self._width(piece)
            if piece in self._group and piece not in self._found and len(piece.users) == 1 and size > 1:
                self._write(self._group[piece], place, column)
            else:
                count = LANES if width == 1 else size
                self.instructions.append(Instruction(code.COPY, count, place, column, *self._value(piece)))
            column += size
