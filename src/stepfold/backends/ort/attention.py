"""Unmasked attention over many keys as ONNX Runtime's own operator, which need not hold the whole score matrix.

The CPU and CUDA providers have it. ONNX's `Attention` would take the graph to opset 23, and from 22 on the CUDA
provider lacks kernels that it has for 20.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.graph import arguments, aten, spec

# With fewer keys the scores stay in cache, and two plain products are as fast.
_MIN_KEYS = 256
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def fuse_attention(graph: Graph) -> None:
    """Replace each attention whose inputs agree in batch, heads and width. The graph is then only for export."""
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        given = arguments(node)
        tensors = [given[name] for name in ("query", "key", "value")]
        plain = given["attn_mask"] is None and not given["is_causal"] and not given["dropout_p"]
        # The operator takes a scale of zero to mean the default.
        scaled = given["scale"] is None or (isinstance(given["scale"], float) and given["scale"] > 0)
        if plain and scaled and spec(node).dtype in _TYPES and _fits([spec(item).shape for item in tensors]):
            node.target, node.args, node.kwargs = _multi_head_attention, (*tensors, given["scale"] or 0.0), {}


def _fits(shapes: list[tuple[Any, ...]]) -> bool:
    if any(len(shape) != 4 or None in shape or 0 in shape for shape in shapes):
        return False
    _, heads, keys, width = shapes[1]
    alike = len({(*shape[:2], shape[3]) for shape in shapes}) == 1
    many = not isinstance(keys, int) or keys >= _MIN_KEYS
    return alike and many and isinstance(heads, int) and isinstance(width, int)


def _multi_head_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    _, heads, _, width = query.shape
    # (batch, heads, tokens, width) -> (batch, tokens, heads * width). The runtime cancels the model's own transposes.
    joined = [item.transpose(1, 2).flatten(2) for item in (query, key, value)]
    settings: dict[str, Any] = {"num_heads": heads, "scale": scale}
    result = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention", joined, settings, dtype=query.dtype, shape=joined[0].shape, version=1
    )
    # The tracer takes the result to be on the CPU, wherever the inputs are.
    return result.to(query.device).unflatten(2, (heads, width)).transpose(1, 2)
