"""Each layer can run in several forms, which trade memory for time. Choose the fastest set that fits the budget."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels.epilogue import aligned
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.graph import TRANSIENT, Sized, Spec, ancestors, aten, calls, emit, is_tensor, prune, spec
from stepfold.graph.cost import FLOPS_PER_BYTE
from stepfold.passes import Rewrites
from stepfold.passes.dependence import frontier, is_computed, weights_only

# Below this, a kernel's launch costs as much as it saves.
MIN_FLOPS = 2_000_000
# And below this, if the launch is replayed.
MIN_REPLAYED_FLOPS = 1_000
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
    key: Any = None  # among the stored weights


@dataclass
class Layer:
    node: Node  # a kernel whose second argument is the weight
    forms: list[Form]


def choose_forms(graph: Graph, layers: list[Layer], rewrites: Rewrites) -> Counter[str]:
    """Put a price on memory, raise it until the cheapest forms fit, and apply them. What is stored already is free."""
    fixed, kernels = weights_only(graph), {layer.node for layer in layers}
    others = frontier(fixed, [node for node in graph.nodes if node not in fixed and node not in kernels])
    budget = int(0.99 * rewrites.budget) - sum(spec(node).nbytes for node in others if is_computed(node))
    present = set(rewrites.digests.values())
    stored = {key: nbytes for key, nbytes in rewrites.stored.items() if key[0] <= present}
    budget -= sum(stored.values())
    # The steps of a loop run the same layer. It takes its memory once, and saves time at each.
    alike: dict[Any, list[Layer]] = defaultdict(list)
    for layer in layers:
        alike[layer.node.args[1], repr(layer.forms)].append(layer)
    groups = [sorted(group, key=lambda layer: layer.node) for group in alike.values()]
    options = [
        _with_memory(first, 1 + len(rest), rewrites.digests, stored) if first.node.args[1] in fixed else first.forms
        for first, *rest in groups
    ]

    def cheapest(price: float) -> list[Form]:
        return [min(forms, key=lambda form: form.cost + price * form.nbytes) for forms in options]

    low, high = 1e-3, 1e6
    for _ in range(24 if sum(form.nbytes for form in cheapest(low)) > budget else 0):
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
        if form.nbytes:
            rewrites.stored.put(form.key, form.nbytes)
        for sharing in [[node] for node in nodes] if form.transient else [nodes]:
            _apply(sharing, form)
    prune(graph)
    return Counter(label for form in chosen for label in form.labels)


def _with_memory(layer: Layer, runs: int, digests: Mapping[str, Hashable], stored: Collection[Any]) -> list[Form]:
    """Say what each form adds to the memory, and offer each that keeps anything without keeping it too."""
    weight: Any = layer.node.args[1]
    steps, forms = sorted(ancestors([weight])), []
    made_from = frozenset(digests.get(str(node.target)) for node in steps if node.op == "placeholder")
    recipe = [(node.target, *(x for x in node.args if not isinstance(x, Node | list))) for node in steps if node.args]
    own = spec(weight).nbytes if is_computed(weight) or is_strided(weight) else 0
    for form in layer.forms:
        nbytes, key = 4 * math.prod(form.shape) if form.prepare else own, (made_from, repr((recipe, form.prepare)))
        forms.append(replace(form, cost=runs * form.cost, nbytes=0 if key in stored else nbytes, key=key))
        if nbytes:
            forms.append(replace(form, cost=runs * (form.cost + _REMAKE * max(nbytes, own)), transient=True))
    return forms


def _apply(nodes: list[Node], form: Form) -> None:
    node = nodes[0]
    weight: Any = node.args[1]
    if form.prepare:
        function, *rest = form.prepare
        weight = emit(node, function, weight, *rest, like=Spec(form.shape, torch.float32, spec(weight).device))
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
    """Tell whether each value is absent, or a non-empty fp32 CPU tensor whose last size is static."""
    specs = [spec(value) if is_tensor(value) else None for value in values if value is not None]
    return all(
        s and _is_sized(s.shape) and s.numel and s.dtype is torch.float32 and s.device.type == "cpu" for s in specs
    )


def is_static(*values: Any) -> bool:
    """Tell whether each value is plain, and none of its sizes is dynamic."""
    return is_plain(*values) and all(spec(value).static for value in values if value is not None)


def _is_sized(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int | Sized) for size in shape) and not any(isinstance(x, Sized) for x in shape[-1:])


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
    return node and emit(before, aligned, node, like=spec(node))


def trimmed(before: Node, node: Node, dimension: int) -> Node:
    """Cut a padded result down to the shape of the node that it replaces."""
    if spec(node) == spec(before):
        return node
    return emit(before, aten.slice.Tensor, node, dimension, 0, spec(before).shape[dimension], like=spec(before))


def shaped(before: Node, target: Any, shape: Sequence[Any], first: Node, *rest: Any) -> Node:
    """Insert an operation whose result has its first argument's type."""
    return emit(before, target, first, *rest, like=spec(first).reshaped(*shape))


def axis_order(node: Any) -> list[int] | None:
    """Return the order in which a permutation or a transposition takes its argument's dimensions."""
    if not calls(node, aten.permute.default, aten.transpose.int) or not (rank := len(spec(node).shape)):
        return None
    if node.target is aten.permute.default:
        return [axis % rank for axis in node.args[1]]
    order, (first, second) = list(range(rank)), node.args[1:]
    order[first], order[second] = order[second], order[first]
    return order


def permuted(before: Node, node: Any, order: Sequence[int]) -> Any:
    """Two permutations that cancel leave no node."""
    if (earlier := axis_order(node)) and [earlier[i] for i in order] == list(range(len(order))):
        return node.args[0]
    return shaped(before, aten.permute.default, [spec(node).shape[i] for i in order], node, order)


def nodes_calling(graph: Graph, target: Callable[..., Any]) -> list[Any]:
    """Return the calls of a target that depend on more than weights."""
    found = graph.find_nodes(op="call_function", target=target)
    fixed = weights_only(graph) if found else ()
    return [node for node in found if node not in fixed]
