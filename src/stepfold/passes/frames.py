"""Run a 3-D convolution of a single frame as a 2-D one.

Video autoencoders decode a picture as one frame, padded in time with zeros. All but one slice of each kernel then meets
only zeros. Inputs of several frames, and any other padding in time, are left alone.
"""

from typing import Any

from torch.fx import Graph, Node

from stepfold.graph import Spec, arguments, aten, calls, emit, spec, substitute

_NEAREST = (aten.upsample_nearest2d, aten._upsample_nearest_exact2d)


def flatten_single_frames(graph: Graph) -> int:
    changed = 0
    for node in graph.find_nodes(op="call_function", target=aten.conv3d.default):
        given = arguments(node)
        stride, padding, dilation = (per_axis(given[name], 3) for name in ("stride", "padding", "dilation"))
        frames, amounts = without_zero_padding(given["input"], 3)
        weight, tap = given["weight"], amounts[4] + padding[0]
        if len(spec(frames).shape) != 5 or (spec(frames).shape[2], spec(node).shape[2], dilation[0]) != (1, 1, 1):
            continue
        if tap >= spec(weight).shape[2]:
            continue
        image = emit(node, aten.select.int, frames, 2, 0, like=_flat(frames))
        if any(amounts[:4]):
            image = emit(node, aten.constant_pad_nd.default, image, amounts[:4], like=_flat(given["input"]))
        kernel = emit(node, aten.select.int, weight, 2, tap, like=_flat(weight))
        geometry = (stride[1:], padding[1:], dilation[1:], given["groups"])
        result = emit(node, aten.conv2d.default, image, kernel, given["bias"], *geometry, like=_flat(node))
        substitute(node, emit(node, aten.unsqueeze.default, result, 2, like=spec(node)))
        changed += 1
    return changed


def per_axis(value: list[int], axes: int) -> tuple[int, ...]:
    """Spell out a stride, padding or dilation that may be given once for all axes."""
    return tuple(value) * (axes // len(value))


def without_zero_padding(node: Node, axes: int) -> tuple[Node, tuple[int, ...]]:
    """Undo any zero padding of a node's last `axes` dimensions. Return the amounts too, as F.pad counts them."""
    if calls(node, aten.pad.default, aten.constant_pad_nd.default):
        given = arguments(node)
        amounts = tuple(given["pad"])
        plain = len(amounts) <= 2 * axes and all(isinstance(amount, int) and amount >= 0 for amount in amounts)
        if plain and given.get("mode", "constant") == "constant" and not given["value"]:
            return given["self"], amounts + (0,) * (2 * axes - len(amounts))
    return node, (0,) * (2 * axes)


def doubles(node: Any) -> bool:
    """Tell whether a node is nearest upsampling by two."""
    if getattr(node.target, "overloadpacket", None) not in _NEAREST:
        return False
    given = arguments(node)
    # A scale of 2.1 can give the same size from other pixels.
    scales = given.get("scale_factors") or [given.get("scales_h"), given.get("scales_w")]
    sizes = tuple(2 * size for size in spec(node.args[0]).shape[2:])
    return spec(node).shape[2:] == sizes and all(scale in (None, 2) for scale in scales)


def _flat(node: Node) -> Spec:
    shape = spec(node).shape
    return spec(node).reshaped(*shape[:2], *shape[3:])
