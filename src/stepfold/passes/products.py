"""Write each product with a packed weight as `linear(x, weight, bias)`, the one form that kernels look for.

An operator that widens and multiplies at once is first taken apart, so that `packed` can find its widening. One that is
given a quantised input stays whole. Afterwards the scale, the bias and the reshapes round a product go into it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.graph import arguments, aten, calls, cast, emit, is_tensor, spec, substitute
from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.packed import unpack
from stepfold.passes.dependence import fleeting, weights_only

_SCALED = ("quanto.qbytes_mm.default", "aten._weight_int8pack_mm.default")
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)  # of bitsandbytes


def open_products(graph: Graph) -> int:
    count = 0
    targets = {node.target for node in graph.nodes if node.op == "call_function"}
    openers = dict.fromkeys(_SCALED, _open_scaled) | {"bitsandbytes.gemm_4bit.default": _open_4bit}
    for target in [target for target in targets if str(target) in openers]:
        for node in graph.find_nodes(op="call_function", target=target):
            x = node.args[0]
            if spec(x).dtype is spec(node).dtype and (layer := openers[str(target)](node)):
                substitute(node, emit(node, aten.linear.default, x, *layer, like=spec(node)))
                count += 1
    return count


def _open_scaled(node: Node) -> tuple[Node, None] | None:
    _, data, scale = arguments(node).values()
    outputs, count = spec(data).shape[0], spec(scale).numel
    if count != 1 and spec(scale).shape != ((outputs,) if "int8pack" in str(node.target) else (outputs, 1)):
        return None
    scale = emit(node, aten.reshape.default, scale, (count, 1), like=spec(scale).reshaped(count, 1))
    levels = cast(node, data, spec(node).dtype)
    return emit(node, aten.mul.Tensor, levels, cast(node, scale, spec(node).dtype), like=spec(levels)), None


def _open_4bit(node: Node) -> tuple[Node, Node | None]:
    given, library = arguments(node), torch.ops.bitsandbytes
    scale, like = given["absmax"], spec(node).reshaped(*given["shapeB"])
    if codes := given["absmax_8bit"]:  # The scales are packed too, 256 to a block.
        wide, nested = replace(spec(codes), dtype=torch.float32), (given["absmax_code"], 256, torch.float32)
        scale = emit(node, library.dequantize_blockwise.default, codes, scale, *nested, like=wide)
        scale = emit(node, aten.add.Tensor, scale, given["absmax_offset"], like=wide)
    settings = given["blocksize"], given["quant_type"], like.shape, like.dtype
    return emit(node, library.dequantize_4bit.default, given["B"], scale, *settings, like=like), given["bias"]


def use_bitsandbytes(graph: Graph) -> int:
    """Give 4-bit weights that no kernel has taken back to their library. Its one kernel beats torch's several."""
    count = 0
    for node in graph.find_nodes(op="call_function", target=unpack):
        data, scale, kind, shape, compute, dtype = node.args
        if kind not in ("nf4", "fp4") or not scale or not hasattr(torch.ops.bitsandbytes, "dequantize_4bit"):
            continue
        run = spec(node).numel // spec(scale).numel
        if run in _BLOCK_SIZES and compute is spec(scale).dtype is torch.float32:
            node.target = torch.ops.bitsandbytes.dequantize_4bit.default
            node.args = data, emit(node, aten.contiguous.default, scale, like=spec(scale)), run, kind, shape, dtype
            count += 1
    return count


def gather_products(graph: Graph) -> int:
    count, fixed = 0, weights_only(graph) | fleeting(graph)
    for weight in graph.find_nodes(op="call_function", target=unpack):
        for turned in [user for user in weight.users if calls(user, aten.t.default)]:
            for node in list(turned.users):
                if calls(node, aten.mm.default, aten.matmul.default, aten.addmm.default) and not node.kwargs:
                    *bias, x, right = node.args
                    if right is turned and all(spec(item).shape == spec(weight).shape[:1] for item in bias):
                        substitute(node, emit(node, aten.linear.default, x, weight, *bias, like=spec(node)))
                        count += 1
        for node in [user for user in weight.users if calls(user, aten.linear.default) and user.args[1] is weight]:
            while len(node.users) == 1 and (layer := _with_reader(node, reader := next(iter(node.users)), fixed)):
                node = emit(reader, aten.linear.default, *layer, like=spec(reader))
                substitute(reader, node)
                count += 1
    return count


def _with_reader(node: Node, reader: Any, fixed: set[Node]) -> tuple[Any, ...] | None:
    """Return the arguments of one linear layer that does what a layer and its reader do."""
    x, weight, bias = arguments(node).values()
    outputs = spec(weight).shape[0]
    if calls(reader, aten.reshape.default) and calls(x, aten.reshape.default):
        before, after = spec(x.args[0]).shape, spec(reader).shape
        whole = before[-1:] == spec(x).shape[-1:] and after == (*before[:-1], outputs)
        return (x.args[0], weight, bias) if whole else None
    if not calls(reader, aten.add.Tensor, aten.mul.Tensor) or reader.kwargs or spec(reader) != spec(node):
        return None
    other = reader.args[reader.args[0] is node]
    if bias is not None or not is_tensor(other) or other not in fixed:
        return None
    if reader.target is aten.add.Tensor:
        return (x, weight, other) if spec(other) == spec(node).reshaped(outputs) else None
    data, scale, kind, shape, _, dtype = weight.args
    count = spec(other).numel
    along = count == 1 or (count, spec(other).shape[-1]) == (outputs, outputs)
    if scale is not None or LAYOUTS[kind].step is not None or not along or spec(other).device != spec(node).device:
        return None
    scale = emit(reader, aten.reshape.default, other, (count, 1), like=spec(other).reshaped(count, 1))
    return x, emit(reader, unpack, data, scale, kind, shape, torch.float32, dtype, like=spec(weight)), None
