"""Do the elementwise work that follows a kernel as the kernel writes its result: activation, then gate, then residual.

A ReLU comes after those instead, and rounding to bfloat16 comes last. Each step must be the only reader of the one
before, and its other operand must broadcast by whole rows.
"""

import operator
from typing import Any

from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels.convolution import convolve
from stepfold.backends.cpu.kernels.layer_norm import layer_norm
from stepfold.backends.cpu.kernels.linear import linear, to_pairs
from stepfold.backends.cpu.kernels.narrow import narrow_linear
from stepfold.backends.cpu.kernels.video import convolve_frames
from stepfold.backends.cpu.lowering.halves import as_stored
from stepfold.backends.cpu.lowering.layers import is_plain, nodes_calling, permuted
from stepfold.graph import arguments, aten, calls, emit, prune, spec, substitute
from stepfold.graph.packed import unpack

_CONVOLUTIONS = (convolve, convolve_frames)
_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)


def gates(graph: Graph) -> set[Node]:
    """Return the layers that an activation follows. Joined with others, they would lose that epilogue."""
    return {node for node in nodes_calling(graph, aten.linear.default) if _activation(_only_reader(node))}


def split_gated(graph: Graph) -> int:
    """Make two layers of one whose result is cut into a value and its gate, so that each has an epilogue."""
    count = 0
    for node in nodes_calling(graph, aten.linear.default):
        cut, (x, weight, bias) = _only_reader(node), arguments(node).values()
        if not calls(cut, *_SPLITS) or not is_plain(node, weight, bias) or len(spec(weight).shape) != 2:
            continue
        if calls(as_stored(weight)[0], unpack):  # Its halves would have to be widened whole.
            continue
        halves, width = list(cut.users), spec(node).shape[-1] // 2
        like = spec(node).reshaped(*spec(node).shape[:-1], width)
        if len(halves) != 2 or not all(calls(half, operator.getitem) and spec(half) == like for half in halves):
            continue
        gated = [half for half in halves if _activation(_only_reader(half))]
        if not gated or 2 * width != spec(node).shape[-1]:
            continue
        for half in sorted(halves, key=gated.__contains__):
            start = half.args[1] % 2 * width
            parts = [
                item
                and emit(
                    node,
                    aten.slice.Tensor,
                    item,
                    0,
                    start,
                    start + width,
                    like=spec(item).reshaped(width, *spec(item).shape[1:]),
                )
                for item in (weight, bias)
            ]
            substitute(half, emit(node, aten.linear.default, x, *parts, like=like))
        count += 1
    return count


def fuse_epilogues(graph: Graph) -> int:
    count = 0
    for node in [node for node in graph.nodes if calls(node, linear, narrow_linear, layer_norm, *_CONVOLUTIONS)]:
        steps = ("addend",) if node.target in _CONVOLUTIONS else ("activation", "factor", "addend")
        _rectify_before_permuting(node)
        for name in steps:
            reader = _only_reader(node)
            count += _absorb(node, name, _activation(reader) if name == "activation" else _operand(node, reader, name))
        if "activation" not in node.kwargs and calls(_only_reader(node), aten.relu.default):
            count += _absorb(node, "activation", "relu")
        if calls(node, linear, layer_norm) and calls(_only_reader(node), to_pairs):
            node.meta["spec"] = spec(_only_reader(node))
            count += _absorb(node, "rounded", True)
    return count


def _absorb(kernel: Node, name: str, operand: Any) -> bool:
    if operand:
        reader, kernel.kwargs = _only_reader(kernel), {**kernel.kwargs, name: operand}
        reader.prepend(kernel)
        substitute(reader, kernel)
    return bool(operand)


def _rectify_before_permuting(kernel: Node) -> None:
    """A 1x1 convolution is a linear layer and a permutation. Move a ReLU, and a residual before it, in between."""
    view = _only_reader(kernel)
    if not calls(view, aten.permute.default) or tuple(view.args[1]) != (0, 3, 1, 2):
        return
    last, residuals = _only_reader(view), []
    if calls(last, aten.add.Tensor) and not last.kwargs:
        residuals = [item for item in last.args if item is not view and is_plain(item) and spec(item) == spec(view)]
        last = _only_reader(last) if residuals else None
    if calls(last, aten.relu.default):
        value, like = kernel, spec(kernel)
        for item in residuals:
            value = emit(last, aten.add.Tensor, value, permuted(last, item, (0, 2, 3, 1)), like=like)
        substitute(last, permuted(last, emit(last, aten.relu.default, value, like=like), view.args[1]))
        prune(kernel.graph)


def _only_reader(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _activation(node: Any) -> str | None:
    if calls(node, aten.gelu.default):
        return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
    return "silu" if calls(node, aten.silu.default) else None


def _operand(kernel: Node, reader: Any, name: str) -> Node | None:
    if not calls(reader, aten.mul.Tensor if name == "factor" else aten.add.Tensor) or reader.kwargs:
        return None
    others = [item for item in reader.args if item is not kernel]
    if len(others) != 1 or not is_plain(others[0]) or spec(reader) != spec(kernel):
        return None
    shapes = [spec(item).shape for item in (others[0], kernel)]
    if kernel.target in _CONVOLUTIONS:
        shapes = [(shape[0], *shape[2:], shape[1]) if len(shape) == len(shapes[1]) else () for shape in shapes]
    return others[0] if broadcasts_by_rows(*shapes) else None


def broadcasts_by_rows(shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Tell whether each row of an operand serves a run of consecutive rows of the result."""
    if not shape or shape[-1] != result[-1]:
        return False
    rows = (*[1] * (len(result) - len(shape)), *shape[:-1])
    varying = max((i + 1 for i, size in enumerate(rows) if size != 1), default=0)
    return rows[:varying] == result[:varying]
