"""Put together the layers that autograd takes apart, so that a network which ran under `enable_grad` gets its kernels.

A layer whose further results are read, as by a backward pass, is left alone.
"""

import operator
from typing import Any

from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, calls, emit, prune, spec

_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_ATTENTION = (
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"),
)
_CONVOLUTIONS = aten.conv1d.default, aten.conv2d.default, aten.conv3d.default


def recompose(graph: Graph) -> int:
    count = 0
    for node in list(graph.nodes):
        if node.target is operator.getitem:
            found = _first_result(node) if node.args[1] == 0 and len(node.args[0].users) == 1 else None
        else:
            found = _whole(node)
        if found:
            target, args, kwargs = found
            node.replace_all_uses_with(emit(node, target, *args, like=spec(node), **kwargs))
            parts = [node, node.args[0]] if node.target is operator.getitem else []
            for part in parts:  # Attention counts as random, so it would not be pruned.
                graph.erase_node(part)
            count += 1
    if count:
        prune(graph)
    return count


def _whole(node: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    if node.target in (aten.addmm.default, aten.mm.default) and not node.kwargs:
        *bias, rows, matrix = node.args
        if calls(matrix, aten.t.default) and all(spec(item).shape == spec(node).shape[1:] for item in bias):
            return aten.linear.default, (rows, matrix.args[0], *bias), {}
    elif node.target in _VIEWS and calls(layer := node.args[0], aten.linear.default):
        rows = layer.args[0]  # They were flattened for the product.
        if calls(rows, *_VIEWS) and spec(node).shape == (*spec(rows.args[0]).shape[:-1], spec(layer).shape[-1]):
            same_width = spec(rows).shape[-1] == spec(rows.args[0]).shape[-1]
            return (aten.linear.default, (rows.args[0], *layer.args[1:]), {}) if same_width else None
    elif node.target is aten._softmax.default and not node.args[2]:
        return aten.softmax.int, node.args[:2], {}
    elif node.target is aten.convolution.default and not arguments(node)["transposed"]:
        return _CONVOLUTIONS[len(spec(node).shape) - 3], (*node.args[:6], node.args[8]), {}
    return None


def _first_result(node: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    layer: Node = node.args[0]
    if layer.target is aten.native_layer_norm.default:
        return aten.layer_norm.default, layer.args, {}
    if layer.target is aten.native_group_norm.default:
        x, weight, bias, *_, groups, eps = layer.args
        return aten.group_norm.default, (x, groups, weight, bias, eps), {}
    if getattr(getattr(layer.target, "overloadpacket", None), "__name__", "") in _ATTENTION:
        given = arguments(layer)
        query, key, value = (given[name] for name in ("query", "key", "value"))
        mask, grouped = given.get("attn_mask", given.get("attn_bias")), spec(query).shape[1] != spec(key).shape[1]
        settings = {"scale": given["scale"], "enable_gqa": grouped}
        return aten.scaled_dot_product_attention.default, (query, key, value, mask, 0.0, given["is_causal"]), settings
    return None
