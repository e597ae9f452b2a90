"""What each operation that can be fused is, as a Triton expression. See `kernels.rows`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from stepfold.backends.cuda.rotary import turn_pairs
from stepfold.graph import arguments, aten, is_tensor, spec
from stepfold.graph.fp8 import to_fp8

TYPES = {torch.float32: "tl.float32", torch.float16: "tl.float16", torch.bfloat16: "tl.bfloat16"}
# A row is reduced in one program's registers.
MAX_WIDTH = 16384

_NAN = "propagate_nan=tl.PropagateNan.ALL"
_ELEMENTWISE = {
    aten.add: "{self} + {other}",
    aten.sub: "{self} - {other}",
    aten.rsub: "{other} - {self}",
    aten.mul: "{self} * {other}",
    aten.div: "{self} / {other}",
    aten.addcmul: "{self} + {value} * {tensor1} * {tensor2}",
    aten.neg: "-{self}",
    aten.abs: "tl.abs({self})",
    aten.square: "{self} * {self}",
    aten.reciprocal: "1.0 / {self}",
    aten.sqrt: "tl.sqrt_rn({self})",
    aten.rsqrt: "tl.rsqrt({self})",
    aten.exp: "tl.exp({self})",
    aten.sin: "tl.sin({self})",
    aten.cos: "tl.cos({self})",
    aten.sigmoid: "sigmoid({self})",
    aten.clamp_min: f"tl.maximum({{self}}, {{min}}, {_NAN})",
    **dict.fromkeys((aten.to, aten._to_copy, aten.expand_as), "{self}"),
}
_ACTIVATIONS: dict[Any, str] = {aten.silu.default: "silu", aten.relu.default: "relu"}
_POWERS = {2: "{self} * {self}", 3: "{self} * {self} * {self}"}
_REDUCTIONS = {
    aten.sum.dim_IntList: "row_sum({self}, inside)",
    aten.mean.dim: "row_sum({self}, inside) / width",
    aten.amax.default: "row_max({self}, inside)",
    aten.linalg_vector_norm.default: "tl.sqrt_rn(row_sum({self} * {self}, inside))",
}
NORMS = {aten.layer_norm.default: "layer_norm", aten.rms_norm.default: "rms_norm"}


@dataclass
class Formula:
    text: str  # with a field for each operand
    operands: dict[str, Any]  # nodes and numbers
    axes: tuple[int, ...] = ()  # along which it needs whole rows
    reduces: bool = False  # and longer rows would not do

    @property
    def inputs(self) -> list[Node]:
        return [item for item in self.operands.values() if isinstance(item, Node)]


def activation(node: Node) -> str | None:
    """Name a node's function as `functions.activate` does."""
    if node.target is aten.gelu.default:
        exact = "gelu" if spec(node).dtype is torch.float32 else "gelu_half"
        return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else exact
    return _ACTIVATIONS.get(node.target)


def formula(node: Node) -> Formula | None:
    """Return None unless the node and all that it reads are floating tensors of known size on one device."""
    fits = node.op == "call_function" and (is_plain(node) or (node.target is to_fp8 and spec(node).static))
    if not fits or (found := _look_up(node)) is None:
        return None
    found.operands = {name: item for name, item in found.operands.items() if f"{{{name}}}" in found.text}
    for item in found.operands.values():
        if not (is_plain(item) and spec(item).device == spec(node).device) and not _is_number(item):
            return None
    if found.axes and not 2 <= math.prod(spec(found.inputs[0]).shape[i] for i in found.axes) <= MAX_WIDTH:
        return None
    return found


def is_plain(value: Any) -> bool:
    return is_tensor(value) and spec(value).dtype in TYPES and spec(value).static and spec(value).numel > 0


def _is_number(value: Any) -> bool:
    # Triton would take a larger or smaller number for a double.
    return isinstance(value, (int, float)) and math.isfinite(value) and (value == 0 or 1e-37 < abs(value) < 1e38)


def _look_up(node: Node) -> Formula | None:
    last = len(spec(node).shape) - 1
    if node.target is turn_pairs:
        x, distance = node.args
        text = f"quarter_turn({{x}}, column, {distance}, ROWS, COLUMNS)"
        return Formula(text, {"x": x}, (last,)) if distance.bit_count() == 1 else None  # type: ignore[union-attr]
    if node.target is to_fp8:  # The product wants whole rows together.
        largest = torch.finfo(spec(node).dtype).max
        text = f"tl.clamp({{x}} / {{scale}}, {-largest}, {largest}, {_NAN})"
        return Formula(text, dict(zip(("x", "scale"), node.args, strict=True)), (last,))
    family = getattr(node.target, "overloadpacket", None)
    if family is None:
        return None
    given = arguments(node)
    if kind := activation(node):
        return Formula(f"activate({{self}}, {kind!r})", given)
    if family in _ELEMENTWISE and given.get("alpha", 1) == 1 and given.get("rounding_mode") is None:
        return Formula(_ELEMENTWISE[family], given)
    if node.target is aten.pow.Tensor_Scalar and given["exponent"] in _POWERS:
        return Formula(_POWERS[given["exponent"]], given)
    if node.target in NORMS and len(given["normalized_shape"]) <= 2 and given["eps"] is not None:
        affine = " * {weight}" * (given["weight"] is not None) + " + {bias}" * (given.get("bias") is not None)
        axes = (last - 1, last)[-len(given["normalized_shape"]) :]
        return Formula(f"{NORMS[node.target]}({{input}}, inside, width, {{eps}}){affine}", given, axes, True)
    if node.target in _REDUCTIONS and given["keepdim"] and len(given["dim"] or ()) == 1 and last >= 0:
        axis = given["dim"][0] % (last + 1)
        # Rows must lie together in memory: along the last axis, or along a picture's channels.
        if given.get("ord", 2) == 2 and given.get("dtype") is None and (axis == last or (axis == 1 and last >= 3)):
            return Formula(_REDUCTIONS[node.target], given, (axis,), True)
    return None
