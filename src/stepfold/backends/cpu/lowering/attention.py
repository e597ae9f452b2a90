"""Run attention on the kernel, where any mask is the same for every query. Causal attention stays on ATen."""

import torch
from torch.fx import Graph

from stepfold.backends.cpu.kernels.attention import attend
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.lowering.halves import may_pair
from stepfold.backends.cpu.lowering.layers import MIN_FLOPS, is_plain, nodes_calling
from stepfold.graph import arguments, aten, calls, emit, is_random, spec, substitute, typical
from stepfold.graph.cost import flops

# With fewer, gathering the keys costs more than the kernel gains.
_MIN_QUERIES = 32


def lower_attention(graph: Graph, prune: bool) -> int:
    count = 0
    for node in nodes_calling(graph, aten.scaled_dot_product_attention.default):
        given = arguments(node)
        tensors, mask = [given[name] for name in ("query", "key", "value")], given["attn_mask"]
        if not is_plain(*tensors) or given["is_causal"] or is_random(node) or flops(node) < MIN_FLOPS:
            continue
        query, key, value = (spec(item).shape for item in tensors)
        if {len(query), len(key), len(value)} != {4} or key[:3] != value[:3] or key[0] != query[0]:
            continue
        if {type(query[1]), type(key[1])} != {int} or query[1] % key[1] or typical(query[2]) < _MIN_QUERIES:
            continue
        if calls(mask, aten.expand.default):
            mask = mask.args[0]
        if mask is not None:
            like = spec(mask)
            if (
                None in like.shape
                or like.shape[-2:-1] not in ((), (1,))
                or like.dtype not in (torch.bool, torch.float32)
            ):
                continue
        scale = query[3] ** -0.5 if given["scale"] is None else given["scale"]
        pairs = may_pair(node) and query[3] % 2 == 0 and value[3] >= LANES
        substitute(node, emit(node, attend, *tensors, mask, scale, prune, like=spec(node), pairs=pairs))
        count += 1
    return count
