"""Each layer can run in several forms, which trade memory for time. Choose the fastest set that fits the budget."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.graph import TRANSIENT, aten, emit, is_tensor, prune, spec
from stepfold.graph.cost import FLOPS_PER_BYTE
from stepfold.passes.dependence import frontier, is_computed, weights_only

# Below this, a kernel's launch costs as much as it saves.
MIN_FLOPS = 2_000_000
# Costs are in the time of one vector multiply-add.
BYTE = FLOPS_PER_BYTE / (2 * LANES)
# To make a weight afresh is to read it, clear new pages and write them.
_REMAKE = 6 * BYTE


@dataclass(frozen=True)
class Form:
    cost: float
    settings: dict[str, Any]  # keyword arguments of the kernel
    labels: tuple[str, ...] = ()  # the passes that it counts for
    prepare: tuple[Any, ...] = ()  # a function and its other arguments, to rearrange the weight with
    shape: tuple[int, ...] = ()  # of the rearranged weight
    nbytes: int = 0
    transient: bool = False


@dataclass
class Layer:
    node: Node  # a kernel whose second argument is the weight
    forms: list[Form]


def choose_forms(graph: Graph, layers: list[Layer], budget: int) -> Counter[str]:
    """Put a price on memory, raise it until the cheapest forms fit, and apply them."""
    fixed, kernels = weights_only(graph), {layer.node for layer in layers}
    others = frontier(fixed, [node for node in graph.nodes if node not in fixed and node not in kernels])
    budget = int(0.99 * budget) - sum(spec(node).nbytes for node in others if is_computed(node))
    # The steps of a loop run the same layer. It takes its memory once, and saves time at each.
    alike: dict[Any, list[Layer]] = defaultdict(list)
    for layer in layers:
        alike[layer.node.args[1], repr(layer.forms)].append(layer)
    groups = [sorted(group, key=lambda layer: layer.node) for group in alike.values()]
    options = [_with_memory(group[0], len(group)) for group in groups]

    def cheapest(price: float) -> list[Form]:
        return [min(forms, key=lambda form: form.cost + price * form.nbytes) for forms in options]

    low, high = 1e-3, 1e6
    for _ in range(24):
        price = (low * high) ** 0.5
        low, high = (low, price) if sum(form.nbytes for form in cheapest(price)) <= budget else (price, high)
    # Layers that are alike tie at the final price. As many of them as fit take the faster form.
    chosen = cheapest(high)
    spare = budget - sum(form.nbytes for form in chosen)
    for i, faster in enumerate(cheapest(low)):
        if (extra := faster.nbytes - chosen[i].nbytes) <= spare:
            chosen[i], spare = faster, spare - extra
    for group, form in zip(groups, chosen, strict=True):
        nodes = [layer.node for layer in group]
        for sharing in [[node] for node in nodes] if form.transient else [nodes]:
            _apply(sharing, form)
    prune(graph)
    return Counter(label for form in chosen for label in form.labels)


def _with_memory(layer: Layer, runs: int) -> list[Form]:
    """Say what each form keeps, and offer each that keeps anything without keeping it too."""
    weight: Any = layer.node.args[1]
    forms = []
    for form in layer.forms:
        own = spec(weight).nbytes if is_computed(weight) or is_strided(weight) else 0
        nbytes = spec(weight).reshaped(*form.shape).nbytes if form.prepare else own
        forms.append(replace(form, cost=runs * form.cost, nbytes=nbytes))
        if nbytes:
            forms.append(replace(form, cost=runs * (form.cost + _REMAKE * max(nbytes, own)), transient=True))
    return forms


def _apply(nodes: list[Node], form: Form) -> None:
    node = nodes[0]
    weight: Any = node.args[1]
    if form.prepare:
        function, *rest = form.prepare
        weight = emit(node, function, weight, *rest, like=spec(weight).reshaped(*form.shape))
    elif is_strided(weight):
        weight = emit(node, aten.clone.default, weight, memory_format=torch.contiguous_format, like=spec(weight))
    weight.meta[TRANSIENT] = form.transient
    for node in nodes:
        node.update_arg(1, weight)
        node.kwargs = {**node.kwargs, **form.settings}


def is_strided(weight: Node) -> bool:
    """Tell whether a view of a weight may have gaps, which a kernel cannot read."""
    whole_rows = weight.target is aten.slice.Tensor and weight.args[1] == 0
    return not (
        is_computed(weight) or weight.op == "placeholder" or weight.target is aten.reshape.default or whole_rows
    )


def is_plain(*values: Any) -> bool:
    """Tell whether each value is absent, or a non-empty fp32 CPU tensor of known shape."""
    specs = [spec(value) if is_tensor(value) else None for value in values if value is not None]
    return all(s and s.static and s.numel and s.dtype is torch.float32 and s.device.type == "cpu" for s in specs)


def round_up(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def padded(before: Node, node: Node | None, sizes: Sequence[int]) -> Any:
    """Pad a tensor's leading dimensions with zeros, up to `sizes`."""
    if node is None or spec(node).shape[: len(sizes)] == tuple(sizes):
        return node
    shape = (*sizes, *spec(node).shape[len(sizes) :])
    amounts = [x for new, old in zip(shape[::-1], spec(node).shape[::-1], strict=True) for x in (0, new - old)]
    return emit(before, aten.constant_pad_nd.default, node, amounts, like=spec(node).reshaped(*shape))


def dense(before: Node, node: Node | None) -> Any:
    return node and emit(before, aten.contiguous.default, node, like=spec(node))


def trimmed(before: Node, node: Node, dimension: int) -> Node:
    """Cut a padded result down to the shape of the node that it replaces."""
    if spec(node) == spec(before):
        return node
    return emit(before, aten.slice.Tensor, node, dimension, 0, spec(before).shape[dimension], like=spec(before))


def permuted(before: Node, node: Node, order: Sequence[int]) -> Node:
    like = spec(node).reshaped(*(spec(node).shape[i] for i in order))
    return emit(before, aten.permute.default, node, order, like=like)


def nodes_calling(graph: Graph, target: Callable[..., Any]) -> list[Any]:
    """Return the calls of a target that depend on more than weights."""
    fixed = weights_only(graph)
    return [node for node in graph.find_nodes(op="call_function", target=target) if node not in fixed]
