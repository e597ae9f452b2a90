"""How much work a graph of static shapes is."""

from torch.fx import Graph, Node

from stepfold.graph import aten, is_tensor, is_view, spec, typical
from stepfold.graph.bodies import bodies
from stepfold.graph.loans import borrowed

# A processor does about this many operations in the time it takes to read a byte from memory.
FLOPS_PER_BYTE = 6

_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
_TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
_PRODUCTS = {aten.linear: 0, aten.matmul: 0, aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}


def flops(node: Node) -> int:
    """Count the arithmetic of a product, convolution or attention computed directly; anything else gives 0."""
    family = getattr(node.target, "overloadpacket", None)
    if not is_tensor(node):
        return 0
    inputs = [spec(item) for item in node.args if isinstance(item, Node) and is_tensor(item)]
    if family in _PRODUCTS:
        return 2 * spec(node).numel * typical(inputs[_PRODUCTS[family]].shape[-1])
    if family in _CONVOLUTIONS or family in _TRANSPOSED:
        pixels = inputs[0] if family in _TRANSPOSED else spec(node)
        return 2 * pixels.numel * inputs[1].numel // max(1, typical(inputs[1].shape[0]))
    if family is aten.scaled_dot_product_attention:
        return 2 * (inputs[0].numel + spec(node).numel) * typical(inputs[1].shape[-2])
    return 0


def weight_count(node: Node) -> int:
    """Count the elements of a linear layer's or a convolution's weight; anything else gives 0."""
    has_weight = getattr(node.target, "overloadpacket", None) in (aten.linear, *_CONVOLUTIONS, *_TRANSPOSED)
    return spec(node.args[1]).numel if has_weight and is_tensor(node.args[1]) else 0  # type: ignore[arg-type]


def node_work(node: Node) -> int:
    """Estimate a node's time in arithmetic operations: it is bound by its arithmetic or by its memory."""
    if node.op != "call_function" or not is_tensor(node) or is_view(node) or node.target is borrowed:
        return 0
    arithmetic = flops(node)
    touched = [node, *filter(is_tensor, node.all_input_nodes)] if arithmetic else [node, node]
    return max(arithmetic, FLOPS_PER_BYTE * sum(spec(item).nbytes for item in touched))


def work(graph: Graph) -> int:
    return sum(map(node_work, graph.nodes)) + sum(work(body.graph) * count for body, count in bodies(graph).items())
