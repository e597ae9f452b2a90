"""Give attention the four dimensions (batch, heads, tokens, width) that exporters and kernels expect."""

from torch.fx import Graph

from stepfold.graph import arguments, aten, emit, spec, substitute


def add_attention_axes(graph: Graph) -> int:
    changed = 0
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        like, given = spec(node), arguments(node)
        if len(like.shape) >= 4:
            continue
        for name in ("query", "key", "value"):
            while len((item := spec(given[name])).shape) < 4:
                given[name] = emit(node, aten.unsqueeze.default, given[name], 0, like=item.reshaped(1, *item.shape))
        shape = (1,) * (4 - len(like.shape)) + like.shape
        result = emit(
            node, node.target, *(given.pop(n) for n in ("query", "key", "value")), like=like.reshaped(*shape), **given
        )
        substitute(node, emit(node, aten.squeeze.dims, result, tuple(range(4 - len(like.shape))), like=like))
        changed += 1
    return changed
