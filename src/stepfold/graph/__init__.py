"""The graph that capture makes, passes rewrite and backends run: functional FX over ATen.

A placeholder's target says where its value comes from:

- `input_3`: the call's fourth tensor; after those come the stage's state and its noise
- `weight_3`: the fourth parameter, buffer or other tensor that the call read
- `number_3`: a Python number that varies, as a 0-d float64 tensor
- `size_3`: a tensor whose length is a dynamic size
- `value_3`: the result of an earlier part
- `constant_3`: a value computed from weights alone

A node that gives one tensor has a `Spec`. No node promises strides.
"""

import base64
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.graph.exchanges import exchange
from stepfold.graph.expr import Expr, evaluate
from stepfold.graph.function import to_function as to_function
from stepfold.graph.guards import guard

aten = torch.ops.aten

# Set in a node's meta by a pass that has chosen to recompute it at each call, to save memory.
TRANSIENT = "transient"
# Set in a convolution's meta by a lossy plan: its transformed kernels may be kept in fp16.
HALF_KERNELS = "half_kernels"
# Their operators read nothing but their arguments.
QUANTISERS = ("bitsandbytes", "comfy_kitchen", "quanto", "torchao")


class Sized(str):
    """The name of a dynamic size, with a typical value. That serves for estimates of cost, and for nothing else."""

    typical = 1


def typical(size: Any) -> int:
    return size if isinstance(size, int) else getattr(size, "typical", 1)


@dataclass(frozen=True)
class Spec:
    """A tensor's shape, type and device. A size is a number, an expression, or None if it depends on data."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def numel(self) -> int:
        """The number of elements, counting a dynamic size as its typical value, or else as one."""
        return math.prod(map(typical, self.shape))

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def reshaped(self, *shape: Any) -> "Spec":
        return replace(self, shape=shape)

    def at(self, sizes: Mapping[str, int]) -> "Spec":
        """Fill in the dynamic sizes."""
        if self.static:
            return self
        return self.reshaped(*(size if size is None else int(evaluate(size, sizes)) for size in self.shape))


def symbolic(expr: Expr, names: Sequence[str], *carriers: Tensor) -> Any:
    """Graph operation: arithmetic on dynamic sizes."""
    return evaluate(expr, {name: carrier.shape[0] for name, carrier in zip(names, carriers, strict=True)})


def literal(data: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Graph operation: a tensor that the stage's code spelled out."""
    if not data:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(bytearray(base64.b64decode(data)), dtype=dtype).reshape(shape).to(device)


def spec(node: Node) -> Spec:
    return node.meta["spec"]


def is_tensor(value: Any) -> bool:
    """Tell whether a value is a node that gives one tensor."""
    return isinstance(value, Node) and "spec" in value.meta


def calls(value: Any, *targets: Any) -> bool:
    """Tell whether a value is a node that calls one of the targets."""
    return isinstance(value, Node) and value.target in targets


def is_view(node: Node) -> bool:
    """Tell whether a node only rearranges its first argument, without arithmetic."""
    return bool(getattr(node.target, "is_view", False)) and node.target._opname != "to"  # type: ignore[union-attr]


def is_random(node: Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(arguments(node)["dropout_p"])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_foreign(node: Node) -> bool:
    """Tell another library's operator."""
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def is_opaque(node: Node) -> bool:
    """Tell a foreign operator whose Python could read anything, so that it must run at every call."""
    return is_foreign(node) and node.target.namespace not in QUANTISERS  # type: ignore[union-attr]


def is_sealed(node: Node) -> bool:
    """Tell a call of one of the model's own layers. See `runtime.sealing`."""
    return getattr(node.target, "namespace", "") == "stepfold"


def has_effect(node: Node) -> bool:
    """Tell whether a node must run even if nothing reads it: it draws, asserts, or sends to other ranks."""
    schema = getattr(node.target, "_schema", None)
    return is_random(node) or node.target in (guard, exchange) or (schema is not None and not schema.returns)


def arguments(node: Node) -> dict[str, Any]:
    """Return an ATen node's arguments by name, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    return {
        item.name: node.args[i] if i < len(node.args) else node.kwargs.get(item.name, item.default_value)
        for i, item in enumerate(schema)
    }


def source(node: Node) -> str:
    """Return the kind of a placeholder, such as `weight`."""
    return str(node.target).partition("_")[0]


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def results(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def add_placeholder(graph: Graph, name: str, like: Spec) -> Node:
    node = graph.placeholder(name)
    node.meta["spec"] = like
    return node


def emit(before: Node, target: Callable[..., Any], *args: Any, like: Spec | None, **kwargs: Any) -> Node:
    """Insert a node."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    if like is not None:
        node.meta["spec"] = like
    return node


def cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    """Insert a conversion, if one is needed."""
    if spec(node).dtype == dtype:
        return node
    return emit(before, aten._to_copy.default, node, dtype=dtype, like=replace(spec(node), dtype=dtype))


def substitute(old: Node, new: Node) -> None:
    """Put one node in another's place."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def prune(graph: Graph) -> None:
    """Remove what no result needs, placeholders included."""
    for node in reversed(graph.nodes):
        if node.op != "output" and not node.users and not has_effect(node):
            graph.erase_node(node)


def ancestors(nodes: Iterable[Node], stop: Collection[Node] = ()) -> set[Node]:
    """Return the nodes and all that they read, going no further back than `stop`."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            if node not in stop:
                pending.extend(node.all_input_nodes)
    return found


def extract(
    outputs: Sequence[Node],
    given: Mapping[Node, str],
    *,
    effects: Iterable[Node] = (),
    order: Sequence[Node] = (),
) -> Graph:
    """Copy what the outputs and `effects` need into a new graph, in which each node in `given` is a placeholder.

    Placeholders follow `order`, and otherwise the graph's.
    """
    needed = sorted(ancestors([*outputs, *effects], given))
    part, twins = Graph(), {}
    for node in dict.fromkeys([*order, *needed]):
        if node in given or node.op == "placeholder":
            twins[node] = add_placeholder(part, given.get(node, str(node.target)), spec(node))
    for node in needed:
        if node not in twins:
            twins[node] = part.node_copy(node, twins.__getitem__)
    part.output(tuple(twins[node] for node in outputs))
    return part


def duplicate(graph: Graph, given: Mapping[Node, str] | None = None) -> Graph:
    """Copy a whole graph, with placeholders in place of the nodes in `given`."""
    return extract(results(graph), given or {}, effects=filter(has_effect, graph.nodes))


def with_typical_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Return a copy whose sizes stay dynamic, and have these typical values."""
    graph, names = duplicate(graph), {name: Sized(name) for name in sizes}
    for name, size in names.items():
        size.typical = sizes[name]
    for node in filter(is_tensor, graph.nodes):
        if not spec(node).static:
            node.meta["spec"] = spec(node).reshaped(*(names.get(size, size) for size in spec(node).shape))
    return graph


def specialise(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Return a copy with every dynamic size filled in."""
    graph = duplicate(graph)
    known = {node: evaluate(node.args[0], sizes) for node in graph.nodes if node.target is symbolic}
    for node in graph.nodes:
        if not known.keys().isdisjoint(node.all_input_nodes):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda item: known.get(item, item))
        if is_tensor(node):
            node.meta["spec"] = spec(node).at(sizes)
    prune(graph)
    return graph
