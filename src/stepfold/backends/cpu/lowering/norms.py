"""Run normalisations on kernels whose neighbours can join in."""

from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels.group_norm import apply, channels_last, measure
from stepfold.backends.cpu.kernels.layer_norm import layer_norm
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.lowering.layers import dense, is_plain, is_static, nodes_calling
from stepfold.graph import arguments, aten, emit, spec, substitute


def lower_group_norms(graph: Graph) -> int:
    """Split each into measuring, and a scale and shift that a convolution can absorb. Images become channels-last."""
    count = 0
    for node in nodes_calling(graph, aten.group_norm.default):
        given, like = arguments(node), spec(node)
        x = given["input"]
        if not is_static(x, given["weight"], given["bias"]) or len(like.shape) not in (3, 4) or like.shape[1] % LANES:
            continue
        x, norm = measured(node)
        result = emit(node, apply, x, norm, like=spec(x))
        substitute(node, result if len(like.shape) == 4 else emit(node, aten.select.int, result, 2, 0, like=like))
        count += 1
    return count


def measured(node: Node) -> tuple[Node, Node]:
    """Return a group norm's input as a channels-last image, and its (batch, 2, channels) scales and shifts."""
    given, like = arguments(node), spec(node)
    x = given["input"]
    if len(like.shape) == 3:
        x = emit(node, aten.unsqueeze.default, x, 2, like=like.reshaped(*like.shape[:2], 1, like.shape[2]))
    x = emit(node, channels_last, x, like=spec(x))
    affine = dense(node, given["weight"]), dense(node, given["bias"])
    statistics = like.reshaped(like.shape[0], 2, like.shape[1])
    return x, emit(node, measure, x, given["num_groups"], *affine, given["eps"], like=statistics)


def lower_layer_norms(graph: Graph) -> int:
    count = 0
    for node in nodes_calling(graph, aten.layer_norm.default):
        given = arguments(node)
        x, shape = given["input"], given["normalized_shape"]
        if is_plain(x, given["weight"], given["bias"]) and len(shape) == 1 and shape[0] % LANES == 0:
            affine = dense(node, given["weight"]), dense(node, given["bias"])
            substitute(node, emit(node, layer_norm, x, *affine, given["eps"], like=spec(node)))
            count += 1
    return count
