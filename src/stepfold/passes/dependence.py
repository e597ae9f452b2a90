"""Label each node with the roles of the inputs that it reads. Every cut of a graph comes from these labels."""

import enum
from collections.abc import Collection, Mapping
from functools import lru_cache, reduce
from operator import or_

import torch
from torch.fx import Graph, Node

from stepfold.graph import ancestors, aten, has_effect, is_opaque, is_tensor, is_view, source, spec
from stepfold.graph.loans import borrowed


class Role(enum.IntFlag):
    WEIGHTS = 0
    SIZES = enum.auto()
    CONDITIONING = enum.auto()
    TIMESTEP = enum.auto()
    SAMPLE = enum.auto()


_BY_SOURCE = {"weight": Role.WEIGHTS, "constant": Role.WEIGHTS, "size": Role.SIZES}


def label(graph: Graph, roles: Mapping[str, Role]) -> dict[Node, Role]:
    """An input with no role counts as the sample, and so does a node that has an effect or is another library's."""
    labels: dict[Node, Role] = {}
    for node in graph.nodes:
        labels[node] = _union(_own_role(node, roles), *map(labels.__getitem__, node.all_input_nodes))
    return labels


@lru_cache(maxsize=1024)
def _union(*roles: Role) -> Role:
    return reduce(or_, roles)


def weights_only(graph: Graph) -> set[Node]:
    """Return the nodes that read only weights, and whose values may be kept."""
    return set.difference(*_on_weights(graph))


def fleeting(graph: Graph) -> set[Node]:
    """Return the other nodes that read only weights: those made from packed or borrowed ones. None is ever kept."""
    return _on_weights(graph)[1]


def is_stored(node: Node) -> bool:
    """Tell a weight as the model has it, resident or borrowed."""
    return node.target is borrowed or (node.op == "placeholder" and source(node) in ("weight", "constant"))


def is_packed(node: Node) -> bool:
    return is_stored(node) and spec(node).dtype.itemsize == 1 and spec(node).dtype is not torch.bool


def _on_weights(graph: Graph) -> tuple[set[Node], set[Node]]:
    """Return the nodes that `label` would give WEIGHTS, by a shorter way, and the fleeting ones among them."""
    fixed, packed, lent = set[Node](), set[Node](), set[Node]()
    for node in graph.nodes:
        if not fixed.issuperset(inputs := node.all_input_nodes) or _own_role(node, {}) is not Role.WEIGHTS:
            continue
        fixed.add(node)
        if node.target is borrowed or not lent.isdisjoint(inputs):
            lent.add(node)
        # Old models keep their masks as bytes.
        elif is_packed(node) or not (packed.isdisjoint(inputs) or (is_tensor(node) and spec(node).dtype is torch.bool)):
            packed.add(node)
    return fixed, lent | {node for node in packed if not is_stored(node)}


def _own_role(node: Node, roles: Mapping[str, Role]) -> Role:
    if node.op == "placeholder":
        return roles.get(str(node.target), _BY_SOURCE.get(source(node), Role.SAMPLE))
    return Role.SAMPLE if node.op == "output" or has_effect(node) or is_opaque(node) else Role.WEIGHTS


def frontier(inside: Collection[Node], outside: Collection[Node]) -> list[Node]:
    """Return the tensors to keep so that the nodes `outside` need not compute those `inside`, in graph order.

    A broadcast is left for its reader to redo: keeping it could take far more memory than its source.
    """
    found: set[Node] = set()
    seen: set[Node] = set()
    pending = [item for node in outside for item in node.all_input_nodes if item in inside]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if is_tensor(node) and node.target not in (aten.expand.default, aten.expand_as.default):
            found.add(node)
        else:
            pending += [item for item in node.all_input_nodes if item in inside]
    return sorted(found)


def is_computed(node: Node) -> bool:
    """Tell whether a tensor has memory of its own, rather than being a view of a placeholder or a borrowed weight."""
    while is_view(node):
        node = node.args[0]  # type: ignore[assignment]
    return node.op != "placeholder" and node.target is not borrowed


def sources(node: Node) -> set[str]:
    """Return the names of the placeholders that a node reads."""
    return {str(item.target) for item in ancestors([node]) if item.op == "placeholder"}
