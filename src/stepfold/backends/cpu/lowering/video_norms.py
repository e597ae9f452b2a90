"""Run a video autoencoder's norms as one pass each, with the scales, shifts and SiLU that follow them.

These are group norms of videos, and norms of each pixel's channels, which models spell out in several ways. Each step
that is taken in must be the only reader of the one before.
"""

import operator
from typing import Any

from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels import group_norm, layout
from stepfold.backends.cpu.kernels.pixel_norm import normalise
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.lowering.layers import dense, is_static, nodes_calling, permuted
from stepfold.graph import arguments, aten, calls, emit, spec, substitute
from stepfold.passes.frames import cut

RESHAPES = (
    *(aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.squeeze.dim, aten.unsqueeze.default),
)


def lower_video_norms(graph: Graph) -> int:
    kernels = []
    for node in (*nodes_calling(graph, aten.div.Tensor), *nodes_calling(graph, aten.mul.Tensor)):
        if found := _pixel_norm(node):
            kernels.append(emit(node, normalise, node.args[0], *found, like=spec(node)))
            substitute(node, kernels[-1])
    for node in nodes_calling(graph, aten.cat.default):
        _join_chunks(node)
    for node in nodes_calling(graph, aten.group_norm.default):
        x, groups, weight, bias, epsilon, _ = arguments(node).values()
        like = spec(node)
        if is_static(x, weight, bias) and len(like.shape) == 5 and like.shape[1] % LANES == 0:
            x, (batch, channels, frames, height, width) = emit(node, layout.innermost, x, 1, like=like), like.shape
            shape = batch, channels, frames * height, width
            image = emit(node, aten.reshape.default, x, shape, like=like.reshaped(*shape))
            settings = groups, dense(node, weight), dense(node, bias), epsilon
            norm = emit(node, group_norm.measure, image, *settings, like=like.reshaped(batch, 2, channels))
            kernels.append(_scaled(node, x, norm))
    for kernel in kernels:
        _part_cached_frames(_take_in(kernel))
    return len(kernels)


def activate_group_norms(graph: Graph) -> int:
    """Take the SiLU into a picture's group norm that no convolution has absorbed, as when each frame has its own."""
    count = 0
    for node in nodes_calling(graph, group_norm.apply):
        if _activation_after(node):
            _take_in(_scaled(node, *node.args))
            count += 1
    return count


def _scaled(node: Node, x: Any, norm: Any) -> Node:
    like = spec(norm).reshaped(*spec(norm).shape[::2])
    scale, shift = (emit(node, aten.select.int, norm, 1, i, like=like) for i in range(2))
    substitute(node, kernel := emit(node, normalise, x, 1, scale=scale, shift=shift, like=spec(node)))
    return kernel


def _pixel_norm(node: Node) -> tuple[int, str, float] | None:
    """Match `F.normalize(x)`, `x / sqrt(mean(x ** 2) + epsilon)` or the same with `rsqrt`."""
    x: Any
    size: Any
    x, size = node.args
    size = size.args[0] if calls(size, aten.expand.default) else size
    divides = node.target is aten.div.Tensor
    if divides and calls(size, aten.clamp_min.default) and calls(size.args[0], aten.linalg_vector_norm.default):
        total, divisor, epsilon = arguments(size.args[0]), "length", size.args[1]
        fits = total["self"] is x and total["ord"] == 2
    elif calls(size, aten.sqrt.default if divides else aten.rsqrt.default) and calls(size.args[0], aten.add.Tensor):
        mean, epsilon, weight = arguments(size.args[0]).values()
        if not calls(mean, aten.mean.dim):
            return None
        total, divisor = arguments(mean), "rms"
        fits = weight == 1 and calls(total["self"], aten.pow.Tensor_Scalar) and total["self"].args == (x, 2)
    else:
        return None
    if not (fits and is_static(node, x) and total["keepdim"] and len(total["dim"] or ()) == 1):
        return None
    shape = spec(x).shape
    axis = total["dim"][0] % len(shape)
    of_pixels = (len(shape), axis) in ((4, 1), (5, 1), (5, 4))
    return (axis, divisor, epsilon) if of_pixels and shape[axis] % LANES == 0 and type(epsilon) is float else None


def _join_chunks(node: Any) -> None:
    """Normalise a batch whole, where the model does so a few items at a time."""
    norms = node.args[0]
    if arguments(node)["dim"] != 0 or not all(calls(item, aten.group_norm.default) for item in norms):
        return
    first, split = norms[0], getattr(norms[0].args[0], "args", [None])[:1]
    if split and calls(split[0], aten.split.Tensor) and spec(split[0].args[0]) == spec(node):
        same = all((item.args[1:], item.kwargs) == (first.args[1:], first.kwargs) for item in norms)
        if same and all(
            calls(x := item.args[0], operator.getitem) and x.args == (split[0], i) for i, item in enumerate(norms)
        ):
            whole = split[0].args[0]
            substitute(node, emit(node, first.target, whole, *first.args[1:], like=spec(node), **first.kwargs))


def _take_in(kernel: Any) -> Node:
    """Return the kernel that does the work of this one and of the steps after it."""
    while len(kernel.users) == 1:
        (reader,) = kernel.users
        (x, axis, *rest), settings = kernel.args, dict(kernel.kwargs)
        if (
            calls(reader, aten.permute.default)
            and reader.args[1][0] == 0
            and not {"factor", "addend"} & settings.keys()
        ):
            order = [i % len(spec(x).shape) for i in reader.args[1]]
            x, axis = permuted(reader, x, order), order.index(axis)
        elif not _combine(kernel, reader, settings):
            break
        substitute(reader, joined := emit(reader, normalise, x, axis, *rest, like=spec(reader), **settings))
        kernel.graph.erase_node(kernel)
        kernel = joined
    if activation := _activation_after(kernel):
        kernel.update_kwarg("activate", True)
        substitute(activation, activation.args[0])
    return kernel  # type: ignore[no-any-return]


def _combine(kernel: Any, reader: Any, settings: dict[str, Any]) -> bool:
    """Put a product or a sum into a kernel's settings, if there is a place for it."""
    if not calls(reader, aten.mul.Tensor, aten.add.Tensor) or reader.kwargs or spec(reader) != spec(kernel):
        return False
    others, multiplies = [item for item in reader.args if item is not kernel], reader.target is aten.mul.Tensor
    if len(others) != 1 or "addend" in settings:
        return False
    other, like, axis = others[0], spec(kernel), kernel.args[1]
    if isinstance(other, Node) and is_static(other) and spec(other) == like:
        name = "factor" if multiplies else "addend"
        return name not in settings and settings.setdefault(name, other) is other
    if "factor" in settings or (row := _as_row(reader, other, like, axis)) is None:
        return False
    for name in ("scale", "shift")[1 - multiplies :]:
        if name in settings:
            rows = max(spec(item).shape[0] for item in (settings[name], row))
            settings[name] = emit(
                reader, reader.target, settings[name], row, like=like.reshaped(rows, like.shape[axis])
            )
        elif multiplies == (name == "scale"):
            settings[name] = row
    return True


def _as_row(before: Node, operand: Any, like: Any, axis: int) -> Node | None:
    """Return (batch or 1, channels) values for a number, or for a tensor that is the same for all pixels."""
    channels = like.shape[axis]
    if type(operand) in (int, float):
        settings = {"dtype": like.dtype, "device": like.device, "like": like.reshaped(1, channels)}
        return emit(before, aten.full.default, (1, channels), operand, **settings)
    if not isinstance(operand, Node) or not is_static(operand):
        return None
    shape = (*[1] * (len(like.shape) - len(spec(operand).shape)), *spec(operand).shape)
    if shape[axis] != channels or spec(operand).numel != shape[0] * channels:
        return None
    return emit(before, aten.reshape.default, operand, (shape[0], channels), like=like.reshaped(shape[0], channels))


def _activation_after(node: Any) -> Any:
    """Find a SiLU that alone reads a node, perhaps through views."""
    while len(node.users) == 1:
        (node,) = node.users
        if not calls(node, aten.permute.default, *RESHAPES):
            return node if calls(node, aten.silu.default) else None
    return None


def _part_cached_frames(kernel: Any) -> None:
    """Give the last frames memory of their own if they are kept for the next chunk, so that the rest can be freed."""
    (x, axis, *rest), shape = kernel.args, spec(kernel).shape
    if (len(shape), axis) != (5, 1) or {"factor", "addend"}.intersection(kernel.kwargs):
        return
    slices = [arguments(user) for user in kernel.users if calls(user, aten.slice.Tensor)]
    starts = {given["start"] for given in slices if given["dim"] == 2}
    if len(starts) == 1 and type(start := starts.pop()) is int and -shape[2] < start < -1:
        parts = [cut(kernel, x, *span) for span in ((0, shape[2] + start), (shape[2] + start, shape[2]))]
        parts = [emit(kernel, normalise, part, axis, *rest, like=spec(part), **kernel.kwargs) for part in parts]
        substitute(kernel, emit(kernel, aten.cat.default, parts, 2, like=spec(kernel)))
