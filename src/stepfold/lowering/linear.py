"""Run linear layers on the product kernel, from packed weights or from the layer's own."""

from torch.fx import Graph

from stepfold.cost import flops
from stepfold.graph import arguments, aten, emit, spec, substitute
from stepfold.kernels.linear import BLOCK_ROWS, linear, pack
from stepfold.kernels.simd import LANES, PANEL
from stepfold.lowering.layers import BYTE, MIN_FLOPS, Form, Layer, dense, is_plain, nodes_calling, padded, round_up, trimmed
from stepfold.passes.dependence import weights_only

# With few rows a layer's time goes to reading its weights, as if it had this many.
_MIN_ROWS = 8


def lower_linears(graph: Graph, layers: list[Layer]) -> int:
    fixed, count = weights_only(graph), 0
    for node in nodes_calling(graph, aten.linear.default):
        x, weight, bias = arguments(node).values()
        if not is_plain(node, x, weight, bias) or weight not in fixed or len(spec(weight).shape) != 2:
            continue
        outputs, inputs = spec(weight).shape
        if max(flops(node), 2 * _MIN_ROWS * outputs * inputs) < MIN_FLOPS or (bias and spec(bias).shape != (outputs,)):
            continue
        width = round_up(outputs)
        like = spec(node).reshaped(*spec(node).shape[:-1], width)
        kernel = emit(node, linear, x, weight, dense(node, padded(node, bias, [width])), width, like=like)
        forms = [Form(0, {}, prepare=(pack,), shape=(-(-outputs // PANEL), inputs, PANEL))]
        if outputs == width and inputs % LANES == 0:
            passes = -(-spec(x).numel // inputs // BLOCK_ROWS[False])
            forms.append(Form(passes * spec(weight).nbytes * BYTE, {}))
        layers.append(Layer(kernel, forms))
        substitute(node, trimmed(node, kernel, -1))
        count += 1
    return count
