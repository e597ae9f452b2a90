"""Half-precision graphs get fp32 activations, so that every kernel serves them, and keep their weights as they are.

Where the processor multiplies bfloat16 pairs, the products of a bfloat16 graph round their operands to that type. With
AMX, oneDNN's products are several times faster than these kernels, and the graph is left to it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels.simd import MULTIPLIES_PAIRS
from stepfold.backends.cpu.lowering.layers import MIN_FLOPS
from stepfold.graph import arguments, aten, calls, cast, emit, is_tensor, is_view, prune, spec, substitute
from stepfold.graph.cost import flops
from stepfold.passes import Rewrites
from stepfold.passes.dependence import fleeting, weights_only
from stepfold.passes.simplify import remove_identities
from stepfold.passes.widen import HALVES, WIDENED, widen

_ATTENTION = aten.scaled_dot_product_attention.default


def widen_halves(graph: Graph, rewrites: Rewrites) -> None:
    present = {spec(node).dtype for node in graph.nodes if is_tensor(node)}.intersection(HALVES)
    native = {torch.bfloat16: torch.cpu._is_avx512_bf16_supported, torch.float16: torch.cpu._is_amx_fp16_supported}
    lacking = {dtype for dtype in present if not native[dtype]()}
    # It has a name of its own so that a stage can give it up, where the original's rounding is more than noise.
    if torch.bfloat16 in present - lacking and "bf16" not in rewrites.skip and _kernels_gain(graph):
        rewrites.apply("bf16", _widen, graph, {*lacking, torch.bfloat16})
    elif lacking:
        rewrites.apply("widen", _widen, graph, lacking)


def _widen(graph: Graph, dtypes: set[torch.dtype]) -> int:
    count = widen(graph, dtypes, weights_only(graph) | fleeting(graph))
    remove_identities(graph)
    return count


def _kernels_gain(graph: Graph) -> bool:
    """Tell whether to take a bfloat16 graph from a processor's own instructions: if most of its work has kernels."""
    if torch.cpu._is_amx_tile_supported() or not (MULTIPLIES_PAIRS and kernels.supported()):
        return False
    work = {node: flops(node) for node in graph.nodes if is_tensor(node) and spec(node).dtype is torch.bfloat16}
    covered = sum(amount for node, amount in work.items() if _has_kernel(node))
    return covered >= MIN_FLOPS and 2 * covered > sum(work.values())


def _has_kernel(node: Node) -> bool:
    if calls(node, aten.conv2d.default, aten.conv3d.default):
        given = arguments(node)
        return given["groups"] == 1 and spec(given["weight"]).shape[-2:] in ((1, 1), (3, 3))
    return calls(node, aten.linear.default, _ATTENTION)


def may_pair(node: Node) -> bool:
    return MULTIPLIES_PAIRS and node.meta.get(WIDENED) is torch.bfloat16


def is_widening(node: Any) -> bool:
    """Tell a cast from a half type to fp32: the model's own, or one that `widen` has put in."""
    if getattr(node.target, "overloadpacket", None) not in (aten.to, aten._to_copy):
        return False
    like = spec(node.args[0])
    return like.dtype in HALVES and spec(node) == replace(like, dtype=torch.float32)


def as_stored(weight: Node) -> tuple[Any, bool]:
    """Return an fp32 weight before it was widened, if it was, and whether its layer may multiply pairs."""
    if is_widening(weight):
        return weight.args[0], may_pair(weight) and spec(weight.all_input_nodes[0]).dtype is torch.bfloat16
    inputs, rearranges = weight.all_input_nodes, calls(weight, aten.cat.default, aten.constant_pad_nd.default)
    if (rearranges or is_view(weight)) and all(map(is_tensor, inputs)):
        found = {item: as_stored(item) for item in inputs}
        (dtype, pairs), *others = {(spec(item).dtype, pairs) for item, pairs in found.values()}
        if dtype in HALVES and not others:
            return _retyped(weight, {item: stored for item, (stored, _) in found.items()}, dtype), pairs
    return weight, False


def narrow_remaining_products(graph: Graph) -> None:
    """Give the products and convolutions that no kernel has taken back to oneDNN in bfloat16, weights and all."""
    for node in list(graph.nodes):
        if may_pair(node) and flops(node) >= MIN_FLOPS and node.target is not _ATTENTION:
            narrow = {item: as_stored(item)[0] for item in node.all_input_nodes if is_tensor(item)}
            narrow = {item: cast(node, stored, torch.bfloat16) for item, stored in narrow.items()}
            substitute(node, cast(node, _retyped(node, narrow, torch.bfloat16), torch.float32))
    prune(graph)


def _retyped(node: Any, inputs: Mapping[Node, Node], dtype: torch.dtype) -> Node:
    """Insert the same operation on other inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda item: inputs.get(item, item))
    return emit(node, node.target, *args, like=replace(spec(node), dtype=dtype), **kwargs)
