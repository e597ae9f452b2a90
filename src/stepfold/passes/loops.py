"""Find the steps of a loop in a flat graph, and keep one copy of them as a body that is called many times.

The layer that is used most often marks where steps begin. The steps are laid side by side, so that the operations at
one position form a *column*, and each column goes to one of two places:

- It stays in the outer graph if it reads only weights and the schedule, where it is folded, or if it gives the same
  value in several steps, where it is computed once.
- Otherwise it joins a body. A body ends where the steps differ, and those that go on alike start another.

A body stands for nodes with the same operations, arguments and wiring, so no value changes. The outer graph has each
distinct value once.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.graph import Spec, add_placeholder, ancestors, aten, emit, has_effect, is_opaque, is_tensor, prune, spec
from stepfold.graph.bodies import Body, bundle
from stepfold.graph.cost import flops
from stepfold.graph.loans import borrowed
from stepfold.passes.dependence import weights_only

# A body must have this many operations, and spare the graph this many, to be worth a call.
_MIN_LENGTH, _MIN_SAVING = 3, 24
_SCALING = {
    getattr(family, kind): family.Tensor
    for family in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div)
    for kind in ("Tensor", "Scalar")
}

Column = tuple[Node, ...]  # a node of each step


@dataclass(eq=False)
class _Block:
    """Columns that become one body."""

    columns: dict[Column, None] = field(default_factory=dict)
    steps: dict[Node, int] = field(default_factory=dict)  # which step each node belongs to

    def add(self, column: Column) -> None:
        self.columns[column] = None
        self.steps.update(zip(column, range(len(column)), strict=True))

    def touches(self, column: Column) -> bool:
        """Tell whether any step's node is one of that same step's in the block."""
        return any(map(operator.eq, map(self.steps.get, column), range(len(column))))

    def escapes(self, column: Column) -> bool:
        return any(self.steps.get(user) != i for i, node in enumerate(column) for user in node.users)

    def trim(self) -> None:
        """Only tensors leave a body, so it cannot end between an operation with several results and their uses."""
        while any(not is_tensor(column[0]) and self.escapes(column) for column in self.columns):
            for node in self.columns.popitem()[0]:
                del self.steps[node]


def roll(graph: Graph) -> Graph:
    """Take over a graph, and return one with the same placeholders and results."""
    if graph.find_nodes(op="call_function", target=borrowed):  # Loans are taken in the order of the whole call.
        return graph
    return _Roller(graph).outer()


class _Roller:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._fixed = graph, weights_only(graph)
        self._forms: dict[Node, str] = {}  # a node's arguments, without the nodes among them
        self._inputs: dict[Node, list[Node]] = {}
        self._first: dict[Node, Node] = {}  # the earliest node with the same value
        self._values: dict[Hashable, Node] = {}
        for node in graph.nodes:
            self._number(node)
        self._nodes = [node for node in graph.nodes if node.op == "call_function" and node not in self._fixed]
        self._layers: set[int] = set()
        self._kinds = self._classify()
        self._blocks: list[_Block] = []
        while starts := self._find_starts():
            self._align(list(zip(starts, [*starts[1:], len(self._nodes)], strict=True)))

    def _number(self, node: Node) -> None:
        inputs = self._inputs[node] = []
        form = self._forms[node] = repr(map_arg((node.args, node.kwargs), lambda item: inputs.append(item) or ...))  # type: ignore[func-returns-value, arg-type, return-value]
        key = node.target, form, *map(self._first.__getitem__, inputs)
        self._first[node] = self._values.setdefault(key, node)

    def _classify(self) -> list[int]:
        """Give equal numbers to the operations that could share a column. Layers must have the same weights."""
        numbers: dict[Hashable, int] = {}
        kinds = []
        for node in self._nodes:
            is_layer = node.target is not aten.scaled_dot_product_attention.default and flops(node)
            weights = [self._first[item] for item in self._inputs[node][:3] if item in self._fixed] if is_layer else []
            kinds.append(numbers.setdefault((node.target, node.meta.get("spec"), *weights), len(numbers)))
            self._layers.update(kinds[-1:] if weights else ())
        return kinds

    def _find_starts(self) -> list[int]:
        """Return the places of the first among the layers whose repeats are the most in all."""
        counts = Counter(filter(self._layers.__contains__, self._kinds))
        repeats = Counter[int]()
        for count in counts.values():
            repeats[count] += count - 1
        if not +repeats:
            return []
        best = repeats.most_common(1)[0][0]
        first = next(kind for kind, count in counts.items() if count == best)
        return [i for i, kind in enumerate(self._kinds) if kind == first]

    def _align(self, spans: list[tuple[int, int]]) -> None:
        """Lay spans of the operations side by side for as long as they agree, then those that still do."""
        kinds, pending = self._kinds, [spans]
        while pending:
            groups = defaultdict[int, list[tuple[int, int]]](list)
            for start, stop in pending.pop():
                if start < stop:
                    groups[kinds[start]].append((start, stop))
            for group in (group for group in groups.values() if len(group) > 1):
                rows = zip(*(kinds[start:stop] for start, stop in group), strict=False)
                length = next((i for i, row in enumerate(rows) if len(set(row)) > 1), None)
                length = length or min(stop - start for start, stop in group)
                self._gather(zip(*(self._nodes[start : start + length] for start, _ in group), strict=True))
                for start, _ in group:  # They are taken, and match nothing any more.
                    kinds[start : start + length] = range(~start, ~start - length, -1)
                pending.append([(start + length, stop) for start, stop in group])

    def _gather(self, columns: Iterator[Column]) -> None:
        block = _Block()
        for column in columns:
            alike = self._make_alike(column) and not (has_effect(column[0]) or is_opaque(column[0]))
            reads = self._reads(column) if alike else []
            if not alike:
                parts = (
                    item for i, node in enumerate(column) for item in self._inputs[node] if block.steps.get(item) == i
                )
                block = self._close(block) if any(True for _ in parts) else block
                continue
            if any(item not in block.columns and block.touches(item) for item in reads):
                block = self._close(block)
            outside = [item for item in reads if item not in block.columns]
            if not all(is_tensor(item[0]) and len({*map(spec, item)}) == 1 for item in outside):
                block = self._close(block) if len(outside) < len(reads) else block
            elif len(outside) < len(reads) or 2 * len({*map(self._first.__getitem__, column)}) > len(column):
                block.add(column)
        self._close(block)

    def _reads(self, column: Column) -> list[Column]:
        return list(zip(*map(self._inputs.__getitem__, column), strict=True))

    def _make_alike(self, column: Column) -> bool:
        """Tell whether the nodes have the same arguments. A factor or a term that differs becomes a tensor."""
        if len({*map(self._forms.__getitem__, column)}) == 1:
            return True
        like = column[0].meta.get("spec")
        if column[0].target not in _SCALING or not (like and like.shape and like.dtype.is_floating_point):
            return False
        if any(node.kwargs or len(node.args) != 2 or type(node.args[1]) not in (int, float) for node in column):
            return False
        # Half kernels read a Python number in single precision.
        scalar = Spec((), torch.promote_types(like.dtype, torch.float32), like.device)
        if any(spec(node.all_input_nodes[0]).dtype != like.dtype for node in column):
            return False
        for node in column:
            number = emit(
                node, aten.full.default, [], node.args[1], dtype=scalar.dtype, device=like.device, like=scalar
            )
            node.target, node.args = _SCALING[node.target], (node.args[0], number)
            self._number(number)
            self._fixed.add(number)
            self._inputs[node] = [*self._inputs[node], number]
        return True

    def _close(self, block: _Block) -> _Block:
        block.trim()
        length = len(block.columns)
        if length >= _MIN_LENGTH and len(block.steps) - length >= _MIN_SAVING:
            self._blocks.append(block)
        return _Block()

    def outer(self) -> Graph:
        graph, twins, made = Graph(), dict[Node, Node](), dict[Node, Node]()
        inside = {node for block in self._blocks for node in block.steps}
        calls: dict[Node, tuple[_Call, int]] = {}
        for block in self._blocks:
            call = self._outline(block)
            calls |= {node: (call, i) for i, node in enumerate(next(reversed(block.columns)))}
        for node in self._graph.nodes:
            if node in calls:
                calls[node][0].emit(graph, calls[node][1], twins)
            elif node not in inside:
                if (first := self._first[node]) not in made:
                    made[first] = graph.node_copy(node, twins.__getitem__)
                twins[node] = made[first]
        prune(graph)
        return graph

    def _outline(self, block: _Block) -> "_Call":
        graph, inner, copies = Graph(), dict[Column, Node](), dict[Node, Node]()
        reads = [item for column in block.columns for item in self._reads(column) if item not in block.columns]
        values = {item: tuple(map(self._first.__getitem__, item)) for item in reads}
        constants = {value[0] for value in values.values() if value[0] in self._fixed and len({*value}) == 1}
        # The body computes these for itself, so that its backend sees them for what they are.
        needed = sorted(ancestors(constants))
        weights = [node for node in needed if node.op == "placeholder"]
        copies |= {node: add_placeholder(graph, str(node.target), spec(node)) for node in weights}
        given: dict[Column, Column] = {}
        for item, value in values.items():
            if value not in given and not (value[0] in constants and len({*value}) == 1):
                name = f"{'value' if len({*value}) == 1 else 'input'}_{len(given)}"
                given[value], inner[value] = item, add_placeholder(graph, name, spec(item[0]))
        for node in needed:
            copies[node] = copies.get(node) or graph.node_copy(node, copies.__getitem__)
        found = {item: inner.get(value) or copies[value[0]] for item, value in values.items()}
        for column in block.columns:
            arguments = map(found.__getitem__, self._reads(column))
            found[column] = graph.node_copy(column[0], lambda _, arguments=arguments: next(arguments))  # type: ignore[misc]
        gives = list(filter(block.escapes, block.columns))
        graph.output(tuple(map(found.__getitem__, gives)))
        return _Call(Body(graph), weights, list(given.values()), gives)


@dataclass
class _Call:
    """How each step calls a body."""

    body: Body
    weights: Sequence[Node]
    reads: Sequence[Column]
    gives: Sequence[Column]
    bundled: Any = None

    def emit(self, graph: Graph, step: int, twins: dict[Node, Node]) -> None:
        self.bundled = self.bundled or graph.call_function(bundle, tuple(map(twins.__getitem__, self.weights)))
        call = graph.call_function(self.body, (self.bundled, *(twins[column[step]] for column in self.reads)))
        for i, column in enumerate(self.gives):
            twins[column[step]] = graph.call_function(operator.getitem, (call, i))
            twins[column[step]].meta["spec"] = spec(column[step])
