"""What the convolutions of pictures and of videos share: transformed kernels, and their products with a block of tiles.

A video's kernels are first mixed along time, which gives a picture's kernels for each *plane*. A picture has one plane.
Kernels are transformed once and stored, or a few channels at a time as they are needed, which takes no memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.launch import Kernel, at, invoke, unpack
from stepfold.backends.cpu.kernels.product import HALF_SCALE, LINE, multiply, product_with_halves
from stepfold.backends.cpu.kernels.reader import locate
from stepfold.backends.cpu.kernels.simd import LANES, PANEL, fma, helper, load, prefetch, splat, store
from stepfold.backends.cpu.kernels.winograd import IN_SPACE, IN_TIME, MAX_FRAMES, transform_weights

# Input channels whose kernels are transformed together.
CHUNK = 32
# Room to rearrange a vector of input channels' kernels, and to mix one channel's.
SPARE = (27 * PANEL + 9) * LANES
FIELDS = 12  # the integers that `describe_kernels` gives
# A tap restored from stored kernels that is this much smaller than its kernel's largest is the rounding of a zero.
TAP_NOISE = 2.0**-19

# A window's energy is the sum of its squares. A tile's mean energy may be this many times that of its weakest window.
SPREAD = 2.0**8
# Dark and blank areas beside ordinary ones are common, and harmless. So a window counts as having at least this mean
# square, provided that it is all zeros, or that this raises its energy by no more than the factor below.
_DARK, _MAX_RAISE = 2.0**-4, 2.0**14
# An outlier can lie in every window of a small tile, and a tap of zero should still shut it out. So in a tile whose
# mean square is above the first of these, no pixel may have less than the second's share of a window's energy.
LOUD, FAINT = 2.0**16, 2.0**-22

# The share of each tap along time in each plane, for each scheme.
_MIXES = np.array([np.pad(s.weights, ((0, MAX_FRAMES - len(s.weights)), (0, 3 - s.size))) for s in IN_TIME], np.float32)

_samples = WeakIdKeyDictionary()


def panel_width(outputs: int) -> int:
    """Panels are as even as they can be: a narrow last one would be slow."""
    return -(-outputs // LANES // -(-outputs // PANEL)) * LANES


def stored_shape(outputs: int, inputs: int, index: int, time: int = 0) -> tuple[int, ...]:
    """(planes, panels, points, inputs, width)"""
    width = panel_width(outputs)
    return len(IN_TIME[time].inputs), -(-outputs // width), IN_SPACE[index].points, inputs, width


def describe_kernels(
    outputs: int, inputs: int, index: int, time: int, weight: Tensor, stored: bool, halves: bool = False
) -> tuple[int, ...]:
    """Return the `layer` that the helpers take. `weight` is contiguous. Unless stored, it may be of a half type.

    Its routine reads such a weight, or multiplies by one that is from `store_halves`.
    """
    scheme, (routine, place, row) = IN_SPACE[index], (product_with_halves.compile() if halves else 0, at(weight), 0)
    if not stored:
        routine, _, _, place, row, *_ = locate(weight.view(outputs, -1))[0]
    shape = outputs, inputs, panel_width(outputs), IN_TIME[time].size, scheme.size**2
    return index, scheme.points, time, place, stored, *shape, routine, row


def store_kernels(weight: Tensor, index: int, time: int = 0) -> Tensor:
    """Transform (outputs, inputs, ...) kernels, in multiples of LANES, to their `stored_shape`."""
    stored = transform_all(weight, index, time, lambda shape: buffers.permanent(*shape))
    _samples[stored] = sample_kernels(weight, False)
    return stored


def store_halves(weight: Tensor, index: int) -> Tensor:
    """The same, rounded to fp16: two numbers in the place of each float."""
    whole = transform_all(weight, index, 0, buffers.empty)
    stored = buffers.permanent(*whole.shape[:-1], whole.shape[-1] // 2)
    stored.view(torch.float16).copy_(whole.mul_(HALF_SCALE))
    return stored


def transform_all(weight: Tensor, index: int, time: int, allocate: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
    (outputs, inputs, *_), weight, threads = weight.shape, weight.contiguous(), torch.get_num_threads()
    stored, scratch = allocate(stored_shape(outputs, inputs, index, time)), buffers.empty((threads, SPARE))
    layer = describe_kernels(outputs, inputs, index, time, weight, False)
    _store_kernels(threads, len(stored), at(stored), at(scratch), *layer)
    return stored


def sample_kernels(weight: Tensor, stored: bool) -> tuple[list[int], Tensor]:
    """Return a few output channels, and their kernels as they were before any transform."""
    channels = [0, len(weight) // 2, len(weight) - 1]
    return _samples[weight] if stored else (channels, weight[channels].float())


def block_floats(tiles: int, points: int, channels: int) -> int:
    """Return the scratch that `lay_out` divides."""
    return points * (tiles * (channels + CHUNK + PANEL) + channels + 4 * LINE + CHUNK * PANEL) + SPARE


@helper
def lay_out(layer: tuple[int, ...], tiles: int, inputs: int) -> tuple[int, ...]:
    """Divide a thread's scratch among transformed inputs, sums and kernels. Return the `block` that the helpers take.

    An input's tiles are `spacing` floats apart, its points `input_step`, and its chunks of channels `jump`.
    """
    points, stored, channels = layer[1], layer[4], layer[6]
    # The odd line in each stride keeps rows and points from competing for the same cache sets.
    # Inputs are laid out in the order they are read: whole rows for stored kernels, otherwise chunk by chunk.
    spacing = channels + LINE if stored else CHUNK
    input_step, sum_step = tiles * spacing + LINE, tiles * PANEL + LINE
    jump = CHUNK if stored else points * input_step
    sums = inputs + points * input_step * (1 if stored else (channels + CHUNK - 1) // CHUNK)
    kernels = sums + points * sum_step
    return inputs, spacing, input_step, jump, sums, sum_step, kernels, kernels + points * (CHUNK * PANEL + LINE)


@helper
def stored_at(layer: tuple[int, ...], stored: int, plane: int, column: int) -> int:
    """Return the address of an output channel's first stored kernel."""
    points, outputs, channels, width = layer[1], layer[5], layer[6], layer[7]
    panel = plane * ((outputs + width - 1) // width) + column // width
    return stored + panel * points * channels * width + column % width


@helper
def transform_kernels(
    layer: Any,
    index: int,
    plane: int,
    column: int,
    first: int,
    count: int,
    spare: int,
    target: int,
    row: int,
    step: int,
) -> None:
    """Transform a vector of outputs' kernels for `count` inputs. Inputs go `row` floats apart, and points `step`."""
    _, _, time, weight, _, outputs, _, _, length, area, routine, nbytes = layer
    taps, frame, mixed = length * area, area * PANEL, spare + 27 * LANES * PANEL
    a, b, c = splat(_MIXES[time, plane, 0]), splat(_MIXES[time, plane, 1]), splat(_MIXES[time, plane, 2])
    for channel in range(count):
        if channel % LANES == 0:
            start = (first + channel) * taps
            invoke(routine, weight, nbytes, outputs, 0, 0, 0, 1, 0, column, start, LANES * taps, spare)
        kernel = spare + channel % LANES * taps * PANEL
        for k in range(area if length > 1 else 0):
            tap = kernel + k * PANEL
            store(mixed + k * LANES, fma(load(tap + 2 * frame), c, fma(load(tap), a, load(tap + frame) * b)))
        source, spacing = (mixed, LANES) if length > 1 else (kernel, PANEL)
        transform_weights(index, source, spacing, target + channel * row, step)


@helper
def multiply_points(
    layer: tuple[int, ...], block: tuple[int, ...], plane: int, tiles: int, column: int, vectors: int
) -> None:
    """Fill the block's sums for some output channels of one panel."""
    index, points, _, weight, stored, _, channels, width, _, _, routine, nbytes = layer
    inputs, spacing, input_step, jump, sums, sum_step, kernels, spare = block
    if stored:
        for p in range(points):
            b = stored_at(layer, weight, plane, column) + p * channels * width
            a, ahead = inputs + p * input_step, b - column % width + channels * width
            if routine:
                b, ahead = weight + (b - weight >> 1), weight + (ahead - weight >> 1)
                invoke(routine, tiles, vectors, channels, a, spacing, 1, b, width >> 1, sums + p * sum_step, 0, ahead)
            else:
                multiply(tiles, vectors, channels, a, spacing, 1, b, width, sums + p * sum_step, 0, ahead)
        return
    step, columns, chunk = CHUNK * PANEL + LINE, vectors * LANES, nbytes // channels * CHUNK
    for c in range(0, channels, CHUNK):
        depth, upcoming = min(CHUNK, channels - c), weight + column * nbytes + (c // CHUNK + 1) * chunk
        for j in range(0, columns, LANES):
            transform_kernels(layer, index, plane, column + j, c, depth, spare, kernels + j, PANEL, step)
        for p in range(points):
            # Fetch the next chunk's kernels, a few output channels for each point.
            for o in range(columns * p // points, columns * (p + 1) // points):
                for k in range(0, chunk, 4 * LINE):
                    prefetch((upcoming + o * nbytes + k) >> 2)
            a, b = inputs + p * input_step + c // CHUNK * jump, kernels + p * step
            multiply(tiles, vectors, depth, a, spacing, 1, b, PANEL, sums + p * sum_step, c, 0)


@helper
def counted_energy(own: float, terms: int) -> float:
    """Return what a window's energy, a sum of so many squares, counts as."""
    return max(own, min(_DARK * terms, own * _MAX_RAISE)) if own > 0 else _DARK * terms


@Kernel
def _store_kernels(begin: int, end: int, context: int) -> None:
    threads, planes, stored, scratch = unpack(context, 0, 4)
    layer, spare = unpack(context, 4, FIELDS), scratch + begin * SPARE
    index, outputs, channels, width = layer[0], layer[5], layer[6], layer[7]
    squares, across = channels // LANES * (outputs // LANES), outputs // LANES
    for square in range(squares * begin // threads, squares * end // threads):
        first, column = square // across * LANES, square % across * LANES
        for plane in range(planes):
            target = stored_at(layer, stored, plane, column) + first * width
            transform_kernels(layer, index, plane, column, first, LANES, spare, target, width, channels * width)
