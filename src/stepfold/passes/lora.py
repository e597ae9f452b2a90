"""Merge a low-rank side branch into the layer beside it.

Matches `layer(x, W) + up(down(x, A), B) * s` for linear layers and ungrouped convolutions, where W, A and B read only
weights and s is any number of scalar factors, and makes it `layer(x, W + s B A)`. The new weight then belongs to the
weights part. Several adapters on one layer merge one after another. A branch with anything else in it, such as a bias,
dropout, or a factor that varies by step, is left alone.
"""

from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, calls, emit, is_tensor, spec, substitute
from stepfold.passes.dependence import Role, fleeting, label, sources

_GEOMETRY = ("stride", "padding", "dilation", "groups")


def merge_lora(graph: Graph, steady: Collection[str], budget: int, used: set[str]) -> int:
    """`steady` names the numbers that may count as weights. Those that a merge relies on are added to `used`."""
    labels = label(graph, dict.fromkeys(steady, Role.WEIGHTS))
    fixed = {node for node, role in labels.items() if role is Role.WEIGHTS} - fleeting(graph)
    merged = 0
    for node in list(graph.nodes):
        if node.target is not aten.add.Tensor or node.kwargs or len(node.args) != 2:
            continue
        for base, branch in (node.args, node.args[::-1]):
            up, factors = _without_factors(branch, fixed)
            if not _is_side_branch(base, up, fixed) or spec(node) != spec(base):
                continue
            weight = base.args[1]
            cost = spec(weight).nbytes if weight.op == "placeholder" else 0
            if cost <= budget:
                budget -= cost
                fixed.add(_merge(node, base, up, factors))
                read = {name for factor in factors if isinstance(factor, Node) for name in sources(factor)}
                used |= read.intersection(steady)
                merged += 1
            break
    return merged


def _without_factors(node: Any, fixed: set[Node]) -> tuple[Any, list[Any]]:
    factors = []
    while calls(node, aten.mul.Tensor) and len(node.users) == 1:
        orders = [pair for pair in (node.args, node.args[::-1]) if _is_scalar(pair[1], fixed)]
        if not orders:
            break
        node, factor = orders[0]
        factors.append(factor)
    return node, factors


def _is_scalar(value: Any, fixed: set[Node]) -> bool:
    return isinstance(value, (int, float)) or (value in fixed and is_tensor(value) and spec(value).shape == ())


def _is_side_branch(base: Any, up: Any, fixed: set[Node]) -> bool:
    if not calls(base, aten.linear.default, aten.conv2d.default) or not calls(up, base.target):
        return False
    down = up.args[0]
    if (
        not calls(down, base.target)
        or down.args[0] is not base.args[0]
        or len(base.users) > 1
        or spec(up) != spec(base)
    ):
        return False
    layer, first, second = map(arguments, (base, down, up))
    weights = [item["weight"] for item in (layer, first, second)]
    if first["bias"] is not None or second["bias"] is not None or not fixed.issuperset(weights):
        return False
    if base.target is aten.linear.default:
        return all(len(spec(weight).shape) == 2 for weight in weights)
    return (
        _geometry(layer) == _geometry(first)
        and layer["groups"] == 1
        and spec(weights[0]).shape[1:] == spec(weights[1]).shape[1:]
        and _geometry(second) == [{1}, {0}, {1}, 1]
        and spec(weights[2]).shape[2:] == (1, 1)
    )


def _geometry(convolution: dict[str, Any]) -> list[Any]:
    values = [convolution[name] for name in _GEOMETRY]
    return [
        value if isinstance(value, int) else set(value) if len(set(value)) == 1 else tuple(value) for value in values
    ]


def _merge(total: Node, base: Any, up: Any, factors: list[Any]) -> Node:
    weight, down_weight, up_weight = base.args[1], up.args[0].args[1], up.args[1]
    like = spec(weight)
    outputs, rank, rest = like.shape[0], spec(down_weight).shape[0], like.numel // like.shape[0]
    left = emit(total, aten.reshape.default, up_weight, (outputs, rank), like=like.reshaped(outputs, rank))
    for factor in factors:
        left = emit(total, aten.mul.Tensor, left, factor, like=spec(left))
    right = emit(total, aten.reshape.default, down_weight, (rank, rest), like=like.reshaped(rank, rest))
    flat = emit(total, aten.reshape.default, weight, (outputs, rest), like=like.reshaped(outputs, rest))
    flat = emit(total, aten.addmm.default, flat, left, right, like=spec(flat))
    merged = emit(total, aten.reshape.default, flat, like.shape, like=like)
    substitute(total, emit(total, base.target, base.args[0], merged, *base.args[2:], like=spec(base), **base.kwargs))
    return merged
