"""Run 3-D convolutions on the video kernel, which reads its frames where they were computed.

It absorbs padding, frame caches, repeated frames and a twofold nearest upsampling. Kernels are 1 or 3 along time, and
1x1 or 3x3 in space. Grouped, dilated and other convolutions are left alone.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cpu.kernels import layout
from stepfold.backends.cpu.kernels.clips import cut_clips, schedule
from stepfold.backends.cpu.kernels.simd import LANES
from stepfold.backends.cpu.kernels.tiles import store_kernels, stored_shape
from stepfold.backends.cpu.kernels.video import convolve_frames
from stepfold.backends.cpu.kernels.winograd import IN_SPACE, IN_TIME, Scheme
from stepfold.backends.cpu.lowering.convolution import CACHED_BYTES, candidates, operands
from stepfold.backends.cpu.lowering.layers import BYTE, Form, Layer, padded, round_up, trimmed
from stepfold.graph import emit, spec, substitute
from stepfold.passes.dependence import is_computed
from stepfold.passes.frames import Reading, cut, forward_frames, length_of, reading

# Tiles of 6 in space with more than 2 along time would round four times as much, and gain little.
_MAX_TILE = 16
# Kernels that are transformed for one call may take this many times the memory of its input and its result.
_MAX_AT_ONCE = 2


def lower_video_convolutions(graph: Graph, layers: list[Layer], skip: Collection[str]) -> int:
    count, last_readers = 0, dict[Node, Node]()
    for node, given in candidates(graph, (3, 3, 3), (1, 3, 3), (3, 1, 1)):
        (_, _, length, size, _), (along, stride, other_stride) = spec(given["weight"]).shape, given["stride"]
        read = reading(node, doubling=(size, stride) == (3, 1) and not {"upsample", "winograd"}.intersection(skip))
        if read and read.doubled and (read.padding[::2] != (1, 1) or read.edges == "reflect"):
            read = reading(node, doubling=False)
        if not read or stride != other_stride:
            continue
        pieces, frames = _pieces(node, read, last_readers)
        batch, outputs, *sizes = spec(node).shape
        shape, channels = (batch, round_up(outputs), *sizes), round_up(spec(given["weight"]).shape[1])
        pieces = [padded(node, piece, (batch, channels)) for piece in pieces]
        geometry = frames, (along, stride), read.padding[2::-2], read.edges
        like = spec(node).reshaped(*shape)
        kernel = emit(node, convolve_frames, pieces, *operands(node, given), shape, *geometry, like=like)
        last_readers |= {frame.source: kernel for frame in read.frames if frame}
        fast = "winograd" not in skip
        pairs = product(
            _fitting(IN_SPACE, size, fast and stride == 1, read.doubled), _fitting(IN_TIME, length, fast and along == 1)
        )
        layers.append(Layer(kernel, [form for pair in pairs for form in _forms(kernel, *pair, given["storable"])]))
        substitute(node, trimmed(node, kernel, 1))
        count += 1
    if count:
        forward_frames(graph)
    return count


def _pieces(node: Node, read: Reading, last_readers: dict[Node, Node]) -> tuple[list[Node], tuple[Any, ...]]:
    """Return the videos that hold the frames, and each frame's place among them.

    A few frames that wait for the next chunk are copied, as the model does, so that the others can be freed.
    """
    places: dict[Node, list[int]] = {}
    for frame in filter(None, read.frames):
        places.setdefault(frame.source, []).append(frame.place)
    pieces = []
    for source, used in places.items():
        if source in last_readers and is_computed(source) and len(set(used)) < length_of(source):
            piece = cut(before := last_readers[source].next, source, min(used), max(used) + 1)
            pieces.append(emit(before, layout.copy, piece, 1, like=spec(piece)))
        else:
            pieces.append(cut(node, source, min(used), max(used) + 1))
    starts = {source: (i, min(used)) for i, (source, used) in enumerate(places.items())}
    frames = [item and (starts[item.source][0], item.place - starts[item.source][1]) for item in read.frames]
    return pieces, tuple(frames)


def _fitting(schemes: Sequence[Scheme], size: int, fast: bool, upsamples: bool = False) -> list[Scheme]:
    return [item for item in schemes if (item.size, item.upsamples) == (size, upsamples) and (fast or item.tile == 1)]


def _forms(kernel: Any, scheme: Scheme, along: Scheme, storable: bool) -> Iterator[Form]:
    if scheme.tile * along.tile > _MAX_TILE:
        return
    index, time, shape = IN_SPACE.index(scheme), IN_TIME.index(along), spec(kernel).shape
    channels = spec(kernel.args[1]).shape[1]
    labels = ("winograd",) * (scheme.tile * along.tile > 1) + ("upsample",) * scheme.upsamples
    kept, settings = stored_shape(shape[1], channels, index, time), {"index": index, "time": time}
    stored, unstored, storing = estimate(shape, channels, kernel.args[4], kernel.args[5][0], index, time)
    yield Form(unstored, settings | {"stored": False}, labels)
    if storable:
        yield Form(stored, settings | {"stored": True}, labels, (store_kernels, index, time), kept)
    if storable and math.prod(kept) <= _MAX_AT_ONCE * sum(spec(item).numel for item in (kernel, *kernel.args[0])):
        yield Form(stored + storing, settings | {"stored": False, "at_once": True}, labels)


def estimate(
    shape: tuple[int, ...], channels: int, frames: Any, stride: int, index: int, time: int
) -> tuple[float, ...]:
    """Predict the time with stored kernels, without them, and of storing them, in vector multiply-adds."""
    scheme, along, (batch, outputs, _, rows, columns) = IN_SPACE[index], IN_TIME[time], shape
    clips, points = cut_clips(frames, stride, time), scheme.points
    down, across = -(-rows // scheme.tile), -(-columns // scheme.tile)
    live = sum(clip.planes.bit_count() for clip in clips)
    tiles, kernels = batch * live * down * across, channels * outputs / LANES
    # A block of the largest tiles overflows the second-level cache.
    products, nbytes = (1.1 if scheme.tile < 6 else 1.25) * points * tiles * kernels, 4 * points * channels * outputs
    times = []
    for stored in (True, False):
        blocks = schedule(batch * len(clips), down, across, index, outputs, stored, torch.get_num_threads())
        passes = blocks.down * blocks.across * min(batch * live, blocks.deep * len(along.inputs))
        moving = tiles * (blocks.shares * channels + outputs) / LANES * (12 * points + 10 * scheme.tile**2)
        if stored:
            fetching = 2 * BYTE * nbytes * (len(along.inputs) if nbytes * len(along.inputs) <= CACHED_BYTES else passes)
            times.append(max(products, fetching) + 0.2 * min(products, fetching) + moving)
        else:
            times.append(1.05 * products + moving + passes * kernels * (24 * along.size * scheme.size**2 + 4 * points))
    return *times, 5 * BYTE * nbytes * len(along.inputs)
