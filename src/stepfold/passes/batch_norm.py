"""Fold a batch norm with fixed statistics into the convolution before it.

The convolution must have no other reader, and both must be in fp32 with parameters that read only weights. The scaled
kernels are a second copy, so they must fit the budget.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, calls, cast, emit, is_tensor, spec, substitute
from stepfold.passes.dependence import weights_only

_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)


def fold_batch_norms(graph: Graph, budget: int) -> int:
    fixed, folded = weights_only(graph), 0
    for node in [node for node in graph.nodes if calls(node, *_NORMS)]:
        norm = arguments(node)
        layer, result = norm["input"], node if is_tensor(node) else _first_result(node)
        if result is None or norm.get("training") or not calls(layer, *_CONVOLUTIONS) or len(layer.users) != 1:
            continue
        given = arguments(layer)
        kernel = spec(given["weight"])
        parameters = [given["weight"], given["bias"], *map(norm.get, ("weight", "bias", "running_mean", "running_var"))]
        plain = all(item in fixed and spec(item).dtype is torch.float32 for item in parameters if item is not None)
        # Without a batch axis, the norm's channels are not the convolution's.
        if plain and len(spec(layer).shape) == len(kernel.shape) and kernel.nbytes <= budget:
            budget -= kernel.nbytes
            substitute(result, _merged(node, layer.target, given, norm))
            folded += 1
    return folded


def open_batch_norms(graph: Graph) -> int:
    """Write the remaining ones as a product and a sum in fp32, since TensorRT cannot refit a norm's weights."""
    opened = 0
    for node in [node for node in graph.nodes if calls(node, *_NORMS)]:
        norm, result = arguments(node), node if is_tensor(node) else _first_result(node)
        if result is None or norm.get("training") or spec(result).dtype is torch.float64:
            continue
        norm |= {name: cast(node, item, torch.float32) for name, item in norm.items() if is_tensor(item)}
        wide = spec(norm["input"])
        column = wide.reshaped(wide.shape[1], *[1] * (len(wide.shape) - 2))
        scale, shift = (
            emit(node, aten.reshape.default, item, column.shape, like=column) for item in _affine(node, norm)
        )
        value = emit(
            node, aten.add.Tensor, emit(node, aten.mul.Tensor, norm["input"], scale, like=wide), shift, like=wide
        )
        substitute(result, cast(node, value, spec(result).dtype))
        opened += 1
    return opened


def _first_result(node: Node) -> Node | None:
    """Return the node that takes the normalised tensor from a tuple, if nothing else is taken."""
    readers = list(node.users)
    return readers[0] if len(readers) == 1 and calls(readers[0], operator.getitem) and readers[0].args[1] == 0 else None


def _affine(before: Node, norm: dict[str, Any], offset: Node | None = None) -> tuple[Node, Node]:
    """Return what the norm multiplies each channel by and then adds, if `offset` is added first."""
    apply = partial(emit, before, like=spec(norm["running_mean"]))
    scale = apply(aten.rsqrt.default, apply(aten.add.Tensor, norm["running_var"], norm["eps"]))
    scale = apply(aten.mul.Tensor, scale, norm["weight"]) if norm["weight"] else scale
    shift = apply(aten.neg.default, norm["running_mean"])
    shift = apply(aten.mul.Tensor, apply(aten.add.Tensor, shift, offset) if offset else shift, scale)
    return scale, apply(aten.add.Tensor, shift, norm["bias"]) if norm["bias"] else shift


def _merged(before: Any, target: Any, given: dict[str, Any], norm: dict[str, Any]) -> Any:
    kernel, (scale, bias) = spec(given["weight"]), _affine(before, norm, given["bias"])
    column = spec(scale).reshaped(kernel.shape[0], *[1] * (len(kernel.shape) - 1))
    scale = emit(before, aten.reshape.default, scale, column.shape, like=column)
    weight = emit(before, aten.mul.Tensor, given["weight"], scale, like=kernel)
    return emit(before, target, *(given | {"weight": weight, "bias": bias}).values(), like=spec(norm["input"]))
