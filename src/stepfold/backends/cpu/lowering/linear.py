"""Run linear layers on the product kernel, from packed weights or from the layer's own."""

from torch.fx import Graph

from stepfold.backends.cpu.kernels.linear import BLOCK_ROWS, linear, pack, pack_once, suits_strassen
from stepfold.backends.cpu.kernels.simd import LANES, PANEL
from stepfold.backends.cpu.lowering.layers import (
    BYTE,
    MIN_FLOPS,
    Form,
    Layer,
    dense,
    is_plain,
    is_static,
    nodes_calling,
    padded,
    round_up,
    trimmed,
)
from stepfold.graph import arguments, aten, emit, source, spec, substitute
from stepfold.graph.cost import flops
from stepfold.passes.dependence import weights_only

# With few rows a layer's time goes to reading its weights, as if it had this many.
_MIN_ROWS = 8
# Of the eighth that it saves, the sums take some back.
_STRASSEN_GAIN = 0.07


def lower_linears(graph: Graph, layers: list[Layer], strassen: bool) -> int:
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
        rows, layout = spec(x).numel // inputs, (-(-outputs // PANEL), inputs, PANEL)
        forms = [Form(0, {}, (), (pack,), layout)]
        if strassen and suits_strassen(rows, inputs, width):
            gain = _STRASSEN_GAIN * rows * inputs * width / LANES
            forms.append(Form(-gain, {"halve": True}, ("strassen",), (pack,), layout))
        if outputs == width and inputs % LANES == 0:
            passes = -(-rows // BLOCK_ROWS[False])
            forms.append(Form(passes * spec(weight).nbytes * BYTE, {}))
        layers.append(Layer(kernel, forms))
        substitute(node, trimmed(node, kernel, -1))
        count += 1
    return count


def lower_kept_products(graph: Graph) -> int:
    """A single matrix that an earlier part gives, such as one gathered by an id, serves many steps: pack it once."""
    count = 0
    for node in (*nodes_calling(graph, aten.bmm.default), *nodes_calling(graph, aten.matmul.default)):
        x, matrix = node.args
        if (
            matrix.op != "placeholder"
            or source(matrix) != "value"
            or not is_static(x, matrix)
            or flops(node) < MIN_FLOPS
        ):
            continue
        *batch, inputs, outputs = (1, *spec(matrix).shape)
        if batch and spec(matrix).numel == inputs * outputs and spec(node).shape == (*spec(x).shape[:-1], outputs):
            width = round_up(outputs)
            packed = emit(node, pack_once, matrix, like=spec(matrix).reshaped(-(-outputs // PANEL), inputs, PANEL))
            kernel = emit(node, linear, x, packed, None, width, like=spec(node).reshaped(*spec(x).shape[:-1], width))
            substitute(node, trimmed(node, kernel, -1))
            count += 1
    return count
