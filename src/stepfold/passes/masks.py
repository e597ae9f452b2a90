"""Give zeros for a query whose boolean mask hides every key, as torch does. ONNX gives the values' mean."""

import torch
from torch.fx import Graph

from stepfold.graph import Spec, arguments, aten, emit, spec


def zero_hidden_rows(graph: Graph) -> int:
    changed = 0
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        mask, like = arguments(node)["attn_mask"], spec(node)
        if mask is None or spec(mask).dtype is not torch.bool:
            continue
        ones = Spec(spec(mask).shape, like.dtype, like.device)
        seen = emit(node, aten._to_copy.default, mask, dtype=like.dtype, like=ones)
        seen = emit(node, aten.amax.default, seen, [-1], True, like=ones.reshaped(*ones.shape[:-1], 1))
        product = emit(node.next, aten.mul.Tensor, node, seen, like=like)
        node.replace_all_uses_with(product, lambda user, product=product: user is not product)  # type: ignore[misc]
        changed += 1
    return changed
