"""Find the frames that a 3-D convolution really reads, and run it in 2-D if that is a single one.

Video autoencoders pad time with zeros, with copies of the first frame, or with frames kept from the last chunk. A
picture is one frame, so each slice of a kernel meets that frame or zeros, and the slices can be summed or dropped.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from stepfold.graph import Spec, arguments, aten, calls, emit, is_tensor, spec, substitute

_NEAREST = (
    *(aten.upsample_nearest2d, aten._upsample_nearest_exact2d),
    *(aten.upsample_nearest3d, aten._upsample_nearest_exact3d),
)
_PADS = {
    aten.constant_pad_nd.default: "zeros",
    aten.replication_pad3d.default: "replicate",
    aten.reflection_pad3d.default: "reflect",
}
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)
_VIEWS = (aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unsqueeze.default)
_NO_PADDING = ("zeros", 0, 0, 0, 0)


class Frame(NamedTuple):
    source: Node  # a video, (batch, channels, frames, height, width), or a picture
    place: int


class Repetition(NamedTuple):
    x: Node
    dim: int
    times: int
    interleaves: bool  # Each item is repeated in turn, rather than the whole.


@dataclass(frozen=True)
class Reading:
    """A convolution's input, its own padding included: frames, which may be doubled in size and then padded."""

    frames: tuple[Frame | None, ...]  # None stands for zeros
    doubled: bool
    edges: str  # "zeros", "replicate" or "reflect"
    padding: tuple[int, ...]  # left, right, top, bottom


def flatten_single_frames(graph: Graph) -> int:
    changed = 0
    for node in graph.find_nodes(op="call_function", target=aten.conv3d.default):
        given = arguments(node)
        stride, dilation, weight = per_axis(given["stride"], 3), per_axis(given["dilation"], 3), given["weight"]
        if spec(node).shape[2:3] != (1,) or not (read := reading(node, doubling=False)):
            continue
        met = read.frames[:: dilation[0]][: spec(weight).shape[2]]
        taps = [i for i, frame in enumerate(met) if frame]
        if len({met[i] for i in taps}) != 1:
            continue
        image, place = met[taps[0]]  # type: ignore[misc]
        if len(spec(image).shape) == 5:
            image = emit(node, aten.select.int, image, 2, place, like=_flat(image))
        left, right, top, bottom = read.padding
        if read.edges != "zeros" or (left, top) != (right, bottom):
            like = spec(image).reshaped(*spec(image).shape[:2], *_padded_sides(node))
            pad = {"zeros": aten.constant_pad_nd, "replicate": aten.replication_pad2d, "reflect": aten.reflection_pad2d}
            image, top, left = emit(node, pad[read.edges].default, image, read.padding, like=like), 0, 0
        kernel, *others = (emit(node, aten.select.int, weight, 2, tap, like=_flat(weight)) for tap in taps)
        for other in others:
            kernel = emit(node, aten.add.Tensor, kernel, other, like=spec(kernel))
        geometry = (stride[1:], (top, left), dilation[1:], given["groups"])
        result = emit(node, aten.conv2d.default, image, kernel, given["bias"], *geometry, like=_flat(node))
        substitute(node, video := emit(node, aten.unsqueeze.default, result, 2, like=spec(node)))
        _add_to_picture(video)
        changed += 1
    return changed


def _add_to_picture(video: Any) -> None:
    """Add a residual before a picture becomes a video again, where a kernel can take it in."""
    total: Any = next(iter(video.users)) if len(video.users) == 1 else None
    if calls(total, aten.add.Tensor) and not total.kwargs and len(others := set(total.all_input_nodes) - {video}) == 1:
        (other,), picture = others, video.args[0]
        if is_tensor(other) and spec(other) == spec(video):
            other = emit(total, aten.select.int, other, 2, 0, like=spec(picture))
            picture = emit(total, aten.add.Tensor, picture, other, like=spec(picture))
            substitute(total, emit(total, aten.unsqueeze.default, picture, 2, like=spec(total)))


def forward_frames(graph: Graph) -> int:
    """A video that is only a run of another's frames, such as a cache or a padding by nothing, becomes a view of it."""
    changed = 0
    for node in [node for node in graph.nodes if calls(node, aten.cat.default, aten.slice.Tensor, *_PADS)]:
        if len(spec(node).shape) != 5 or type(length := length_of(node)) is not int or not length:
            continue
        first = _origin(node, 0, 0)[0]
        if not first or first.source in (node, node.args[0] if node.target is aten.slice.Tensor else None):
            continue
        source, start = first
        in_order = all(_origin(node, i, 0)[0] == (source, start + i) for i in range(1, length))
        if in_order and len(spec(source).shape) == 5:
            substitute(node, cut(node, source, start, start + length))
            changed += 1
    return changed


def cut(before: Node, source: Node, start: int, stop: int) -> Node:
    """Return a video of some frames of a video, or of a picture."""
    shape = spec(source).shape
    like = spec(source).reshaped(*shape[:2], stop - start, *shape[-2:])
    if len(shape) == 4:
        return emit(before, aten.unsqueeze.default, source, 2, like=like)
    return source if like == spec(source) else emit(before, aten.slice.Tensor, source, 2, start, stop, like=like)


def reading(convolution: Node, doubling: bool) -> Reading | None:
    """Look back from a 3-D convolution as far as all of its frames have had the same things done to them."""
    given = arguments(convolution)
    x, (before, above, beside) = given["input"], per_axis(given["padding"], 3)
    if len(spec(x).shape) != 5 or not isinstance(spec(x).shape[2], int):
        return None
    for depth in (3, 2, 1, 0):
        found = [_origin(x, i, depth) for i in range(spec(x).shape[2])]
        if len(ways := {steps for frame, steps in found if frame}) != 1:
            continue
        steps = ways.pop()
        (edges, *padding), rest = (steps[0], steps[1:]) if steps and type(steps[0]) is tuple else (_NO_PADDING, steps)
        doubled = doubling and rest in (("both",), ("rows", "columns"), ("columns", "rows"))
        if (doubled or not rest) and (edges == "zeros" or not (above or beside)):
            frames = (*[None] * before, *(frame for frame, _ in found), *[None] * before)
            return Reading(frames, doubled, edges, tuple(map(operator.add, padding, (beside, beside, above, above))))
    return None


def _origin(node: Node, place: int, depth: int) -> tuple[Frame | None, tuple[Any, ...]]:
    """Follow a frame back through at most `depth` steps that change it. Return those too, the last one first."""
    steps: list[Any] = []
    while not calls(node, aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default):
        source, earlier, step = _moved(node, place) or _changed(node, place) or (None, 0, None)
        if not source or (step and len(steps) == depth) or spec(source).dtype != spec(node).dtype:
            return Frame(node, place), tuple(steps)
        if not 0 <= earlier < length_of(source):
            break
        node, place, steps = source, earlier, [*steps, step] if step else steps
    return None, ()


def _moved(node: Any, place: int) -> tuple[Node, int, None] | None:
    """Return the tensor from which a node copies a frame as it is, and the frame's place there."""
    if calls(node, operator.getitem) and calls(split := node.args[0], *_SPLITS) and _is_along_time(split):
        given, length = arguments(split), spec(split.args[0]).shape[2]
        sizes = given.get("split_sizes") or [given.get("split_size") or -(-length // given["chunks"])] * node.args[1]
        before = sizes[: node.args[1]]
        return (given["self"], place + sum(before), None) if all(type(size) is int for size in before) else None
    if calls(node, aten.cat.default) and _is_along_time(node):
        for part in node.args[0]:
            if len(spec(part).shape) != 5 or not isinstance(length := length_of(part), int):
                return None
            if place < length:
                return part, place, None
            place -= length
    if calls(node, *_VIEWS) and _is_along_time(node):
        given = arguments(node)
        start, step, length = (
            given.get("start", given.get("index")) or 0,
            given.get("step", 1),
            length_of(given["self"]),
        )
        if all(type(number) is int for number in (start, step, length)):
            return given["self"], (max(0, start + length) if start < 0 else start) + step * place, None
    if (copies := repetition(node)) and copies.dim == 2 and len(spec(node).shape) == 5:
        return copies.x, place // copies.times if copies.interleaves else place % length_of(copies.x), None
    return None


def _changed(node: Any, place: int) -> tuple[Node, int, Any] | None:
    """Likewise for padding and doubling, and say which. A place outside the tensor stands for zeros."""
    if doubles(node):
        return node.args[0], place * length_of(node.args[0]) // length_of(node), "both"
    if len(spec(node).shape) != 5:
        return None
    if (copies := repetition(node)) and copies[1:] in ((3, 2, True), (4, 2, True)):
        return copies.x, place, "rows" if copies.dim == 3 else "columns"
    if not calls(node, *_PADS):
        return None
    x, amounts, *rest = arguments(node).values()
    edges, amounts, length = _PADS[node.target], (*amounts, *[0] * (6 - len(amounts))), length_of(x)
    if len(amounts) > 6 or any(rest) or not all(type(size) is int and size >= 0 for size in (*amounts, length)):
        return None
    place -= amounts[4]
    if edges != "zeros" and not 0 <= place < length:
        nearest = min(max(place, 0), length - 1)
        place = nearest if edges == "replicate" else 2 * nearest - place
    return x, place, (edges, *amounts[:4]) if any(amounts[:4]) else None


def repetition(node: Any) -> Repetition | None:
    """Match a repetition along one dimension. `repeat_interleave` is recorded as a broadcast and a reshape."""
    x: Any = node.args[0] if node.args else None
    interleaves = calls(node, aten.reshape.default, aten.flatten.using_ints) and calls(x, aten.expand.default)
    if interleaves and calls(spread := x.args[0], aten.unsqueeze.default):
        x = spread.args[0]
    elif not calls(node, aten.repeat.default, aten.expand.default):
        return None
    before, after = spec(x).shape, spec(node).shape
    grown = [i for i, (old, new) in enumerate(zip(before, after, strict=False)) if old != new]
    if len(before) != len(after) or len(grown) != 1 or not (spec(x).static and spec(node).static and spec(x).numel):
        return None
    dim, times = grown[0], after[grown[0]] // before[grown[0]]
    shapes = [(*before[: dim + 1], size, *before[dim + 1 :]) for size in (1, times)]
    if interleaves and [spec(item).shape for item in (spread, node.args[0])] != shapes:
        return None
    return Repetition(x, dim, times, interleaves)


def _is_along_time(node: Any) -> bool:
    video = node if calls(node, aten.cat.default, aten.unsqueeze.default) else node.args[0]
    shape = spec(video).shape
    return len(shape) == 5 and type(shape[2]) is int and arguments(node)["dim"] in (2, -3)


def length_of(node: Node) -> Any:
    """Return the frames in a video, or 1 for a picture."""
    return spec(node).shape[2] if len(spec(node).shape) == 5 else 1


def _padded_sides(convolution: Node) -> list[Any]:
    given = arguments(convolution)
    sides = zip(spec(given["input"]).shape[3:], per_axis(given["padding"], 3)[1:], strict=True)
    return [(side + 2 * own if type(side) is int else None) if own else side for side, own in sides]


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
    """Tell whether a node is nearest upsampling by two in space, and by one or two along any time."""
    if getattr(node.target, "overloadpacket", None) not in _NEAREST:
        return False
    given, before, after = arguments(node), spec(node.args[0]).shape[2:], spec(node).shape[2:]
    factors = (*[1 if after[0] == before[0] else 2] * (len(after) - 2), 2, 2)
    # A scale of 2.1 can give the same size from other pixels.
    scales = given.get("scale_factors") or [given.get(f"scales_{axis}") for axis in "dhw"[-len(after) :]]
    axes = zip(before, after, factors, scales, strict=True)
    return all(type(old) is int and new == factor * old and scale in (None, factor) for old, new, factor, scale in axes)


def _flat(node: Node) -> Spec:
    shape = spec(node).shape
    return spec(node).reshaped(*shape[:2], *shape[3:])
