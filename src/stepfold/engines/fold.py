"""The weights part: what a graph computes from weights alone is computed when they change, and shared by value."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.backends.base import Engine, bind_constants
from stepfold.base.tensors import aliases, text_digest
from stepfold.base.torch_private import without_autocast, without_subclasses
from stepfold.graph import TRANSIENT, ancestors, duplicate, is_tensor, placeholders, source, spec, to_function
from stepfold.passes.dependence import frontier, is_computed, weights_only

# Engines for other sizes, other parts and other stages find the same value here while any engine holds it.
_computed: "WeakValueDictionary[str, Tensor]" = WeakValueDictionary()


@dataclass(frozen=True)
class Weight:
    tensor: Tensor
    digest: Hashable


class Folded:
    """A graph whose weights-only work has been replaced by constants, as far as the budget goes."""

    def __init__(self, graph: Graph, weights: Mapping[str, Weight], budget: float) -> None:
        self._weights = weights
        self._keys: dict[Node, str] = {}
        fixed = weights_only(graph)
        remade = ancestors(node for node in fixed if node.meta.get(TRANSIENT))
        inside = {node for node in fixed if not (node in remade and is_computed(node))}
        while True:
            nodes = frontier(inside, [node for node in graph.nodes if node not in inside])
            over = _over_budget(nodes, budget)
            if not over:
                break
            inside -= over
        for node in sorted(fixed):
            self._keys[node] = self._key(node)
        self._nodes = nodes
        self.graph = duplicate(graph, {node: f"constant_{i}" for i, node in enumerate(nodes)})
        self.identity = [self._keys[node] for node in nodes]  # stands for the constants' values
        # The memory that the constants take beyond the weights, by value.
        self.sizes = {self._keys[node]: spec(node).nbytes for node in nodes if is_computed(node)}
        self._held = [_computed.get(key) for key in self.sizes]

    def constants(self) -> dict[str, Tensor]:
        """Compute the constants one at a time, so that only one's intermediate values are alive."""
        wanted = {str(node.target) for node in placeholders(self.graph) if source(node) == "constant"}
        names = {f"constant_{i}": node for i, node in enumerate(self._nodes)}
        with without_autocast(), without_subclasses():  # The graph has its casts written out.
            return {name: self._value(node) for name, node in names.items() if name in wanted}

    def on_torch(self) -> Engine:
        """Return the graph as a function of its inputs, on torch's own operations."""
        return bind_constants(to_function(self.graph), self.graph, self.constants())

    def _key(self, node: Node) -> str:
        if node.op == "placeholder":
            return text_digest(self._weights[str(node.target)].digest)
        target: Any = node.target
        name = target.name() if hasattr(target, "overloadpacket") else target.__qualname__
        # What an operation gives can depend on torch's default type.
        return text_digest(
            name, is_tensor(node) and spec(node).dtype, map_arg((node.args, node.kwargs), self._keys.__getitem__)
        )

    def _value(self, wanted: Node) -> Tensor:
        tensor = _computed.get(self._keys[wanted])
        if tensor is not None:
            return tensor
        values: dict[Node, Any] = {}
        leaves = []
        for node in sorted(ancestors([wanted])):
            if node.op == "placeholder":
                values[node] = self._weights[str(node.target)].tensor
                leaves.append(values[node])
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                function: Callable[..., Any] = node.target  # type: ignore[assignment]
                values[node] = function(*args, **kwargs)
        # A view of a weight follows that weight's edits, so it is no use to another module with equal weights.
        if not aliases(values[wanted], leaves):
            _computed[self._keys[wanted]] = values[wanted]
        return values[wanted]


def _over_budget(nodes: list[Node], budget: float) -> set[Node]:
    """Return the constants that do not fit. Small ones go first: they save the most calls for their size."""
    over = set()
    for node in sorted(filter(is_computed, nodes), key=lambda node: spec(node).nbytes):
        budget -= spec(node).nbytes
        if budget < 0:
            over.add(node)
    return over
