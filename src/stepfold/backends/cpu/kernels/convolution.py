"""3x3 convolution on channels-last images, with the normalisation before it and the residual after it.

Tiles go through in blocks, so that a block's transformed inputs and its sums stay in cache. The kernels are transformed
once and stored, or a few channels at a time as they are needed, which takes no memory.
"""

from functools import lru_cache

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.epilogue import describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, unpack
from stepfold.backends.cpu.kernels.product import LINE, expect_rows, finish, multiply, pack_panel, silu
from stepfold.backends.cpu.kernels.simd import LANES, PANEL, ROWS, fma, helper, load, prefetch, splat, store
from stepfold.backends.cpu.kernels.winograd import SCHEMES, transform_input, transform_output, transform_weights

# Input channels whose kernels are transformed together, and whose pixels are normalised together.
_CHUNK, _PATCH_CHUNK = 32, 64
_MAX_PATCH = max(scheme.patch for scheme in SCHEMES) ** 2


def store_kernels(weight: Tensor, index: int) -> Tensor:
    """Transform (outputs, inputs, 3, 3) kernels, in multiples of LANES, to (panels, points, inputs, PANEL)."""
    outputs, inputs = weight.shape[:2]
    stored = buffers.permanent(-(-outputs // PANEL), SCHEMES[index].points, inputs, PANEL)
    weight, threads = weight.contiguous(), torch.get_num_threads()
    scratch = buffers.empty((threads, 9 * _CHUNK * PANEL))
    _store_kernels(threads, index, SCHEMES[index].points, at(weight), outputs, inputs, at(stored), at(scratch))
    return stored


@lru_cache(maxsize=4096)
def schedule(tiles: int, points: int, outputs: int, stored: bool, threads: int) -> tuple[int, int]:
    """Return the number of blocks of tiles, and into how many shares each block's output channels are divided."""
    most = 48 * max(1, 32 // points) * 64 // PANEL
    blocks, panels = -(-tiles // most), -(-outputs // PANEL)
    if blocks >= threads or tiles >= 4 * ROWS * threads:
        return -(-blocks // threads) * threads, 1
    shares = min(panels, threads)
    return max(blocks, min(tiles, threads // shares)), shares


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple[int, int, int, int],
    index: int,
    stored: bool,
    stride: int,
    padding: tuple[int, int],
    norm: Tensor | None = None,
    activate: bool = False,
    addend: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """Convolve `silu(x * scale + shift)` by scheme `index`, giving a result of `shape`.

    `norm` is (batch, 2, channels), the scales and shifts. `padding` is above and to the left; whatever else the result
    needs is padded too. Channels are multiples of LANES.
    """
    scheme, threads = SCHEMES[index], torch.get_num_threads()
    x, weight = x.contiguous(memory_format=torch.channels_last), weight.contiguous()
    (batch, channels, height, width), (_, outputs, rows, columns) = x.shape, shape
    tile, points = scheme.tile, scheme.points
    tiles = batch * -(-rows // tile) * -(-columns // tile)
    blocks, shares = schedule(tiles, points, outputs, stored, threads)
    most = -(-tiles // blocks)
    size = (
        points * (most * (channels + _CHUNK + PANEL) + channels + 4 * LINE + _CHUNK * PANEL)
        + (9 * _CHUNK + _MAX_PATCH) * _PATCH_CHUNK
    )
    out, scratch = buffers.empty((batch, rows, columns, outputs)), buffers.empty((threads * size,))
    epilogue, _alive = describe(out, bias, activation, None, None if addend is None else addend.permute(0, 2, 3, 1))
    step = tile // 2 if scheme.upsamples else tile * stride
    _convolve(
        threads,
        *(index, points, tile, rows, columns, outputs, tiles, blocks, shares, at(weight), stored, at(scratch), size),
        *(at(x), height, width, channels, scheme.patch, step, *padding, at(norm), activate),
        *epilogue,
    )
    return out.permute(0, 3, 1, 2)


@helper
def _transform_kernels(
    index: int, source: int, row: int, vectors: int, count: int, spare: int, target: int, step: int
) -> None:
    """Transform a panel's kernels for `count` input channels. Each point's go `step` floats after the last one's."""
    for j in range(vectors):
        pack_panel(source + j * LANES * row, row, 1, 9 * count, spare)
        for channel in range(count):
            transform_weights(index, spare + 9 * channel * PANEL, PANEL, target + channel * PANEL + j * LANES, step)


@Kernel
def _store_kernels(begin: int, end: int, context: int) -> None:
    threads, index, points, weight, outputs, inputs, stored, scratch = unpack(context, 0, 8)
    panels, spare = (outputs + PANEL - 1) // PANEL, scratch + begin * 9 * _CHUNK * PANEL
    for column in range(panels * begin // threads * PANEL, panels * end // threads * PANEL, PANEL):
        vectors = min(PANEL, outputs - column) // LANES
        for channel in range(0, inputs, _CHUNK):
            source, target = (
                weight + (column * inputs + channel) * 9,
                stored + column * points * inputs + channel * PANEL,
            )
            count = min(_CHUNK, inputs - channel)
            _transform_kernels(index, source, 9 * inputs, vectors, count, spare, target, inputs * PANEL)


@helper
def _transform_tile(
    index: int, image: tuple[int, ...], n: int, row: int, column: int, spare: int, target: int, step: int, jump: int
) -> None:
    """Points go `step` floats apart, and chunks of channels `jump` floats apart."""
    x, height, width, channels, patch, stride, above, before, norm, activate = image
    top, left = row * stride - above, column * stride - before
    for first in range(0, channels, _PATCH_CHUNK):
        count = min(_PATCH_CHUNK, channels - first)
        scales = norm + 2 * n * channels + first
        for i in range(patch):
            for j in range(patch):
                place = spare + (i * patch + j) * _PATCH_CHUNK
                pixel = x + ((n * height + top + i) * width + left + j) * channels + first
                inside = 0 <= top + i < height and 0 <= left + j < width
                for c in range(0, count, LANES):
                    value = splat(0)
                    if inside:
                        prefetch(pixel + c + stride * channels)  # the next tile's
                        value = load(pixel + c)
                        if norm:
                            value = fma(value, load(scales + c), load(scales + channels + c))
                        if activate:
                            value = silu(value)
                    store(place + c, value)
        for c in range(first, first + count, LANES):
            transform_input(index, spare + c - first, _PATCH_CHUNK, target + c // _CHUNK * jump + c % _CHUNK, step)


@Kernel
def _convolve(begin: int, end: int, context: int) -> None:
    threads, index, points, tile, rows, columns, outputs, tiles, blocks, shares = unpack(context, 0, 10)
    weight, stored, scratch, size = unpack(context, 10, 4)
    image, epilogue = unpack(context, 14, 10), unpack(context, 24, 10)
    channels = image[3]
    across, down, most = (columns + tile - 1) // tile, (rows + tile - 1) // tile, (tiles + blocks - 1) // blocks
    # The odd line in each stride keeps rows and points from competing for the same cache sets.
    # Inputs are laid out in the order they are read: whole rows for stored kernels, otherwise chunk by chunk.
    spacing = channels + LINE if stored else _CHUNK
    input_step, sum_step, kernel_step = most * spacing + LINE, most * PANEL + LINE, _CHUNK * PANEL + LINE
    inputs = scratch + begin * size
    jump = _CHUNK if stored else points * input_step
    sums = inputs + points * input_step * (1 if stored else (channels + _CHUNK - 1) // _CHUNK)
    kernels = sums + points * sum_step
    spare = kernels + points * kernel_step

    for item in range(blocks * shares * begin // threads, blocks * shares * end // threads):
        block, share = item // shares, item % shares
        first = tiles * block // blocks
        count = tiles * (block + 1) // blocks - first
        for t in range(first, first + count):
            n, row = t // (across * down), t // across % down
            _transform_tile(index, image, n, row, t % across, spare, inputs + (t - first) * spacing, input_step, jump)

        stop = min(outputs, outputs // LANES * (share + 1) // shares * LANES)
        column = outputs // LANES * share // shares * LANES
        while count and column < stop:
            within = column % PANEL
            vectors = min(PANEL - within, stop - column) // LANES
            if stored:
                for p in range(points):
                    a, b = (
                        inputs + p * input_step,
                        weight + ((column - within) * points + p * PANEL) * channels + within,
                    )
                    ahead = b - within + channels * PANEL
                    multiply(count, vectors, channels, a, spacing, 1, b, PANEL, sums + p * sum_step, 0, ahead)
            else:
                for c in range(0, channels, _CHUNK):
                    depth, source = min(_CHUNK, channels - c), weight + (column * channels + c) * 9
                    _transform_kernels(index, source, 9 * channels, vectors, depth, spare, kernels, kernel_step)
                    for p in range(points):
                        # Fetch the next chunk's kernels, a few output channels for each point.
                        for o in range(vectors * LANES * p // points, vectors * LANES * (p + 1) // points):
                            for k in range(9 * _CHUNK, 18 * _CHUNK, LINE):
                                prefetch(source + 9 * channels * o + k)
                        a, b = inputs + p * input_step + c // _CHUNK * jump, kernels + p * kernel_step
                        multiply(count, vectors, depth, a, spacing, 1, b, PANEL, sums + p * sum_step, c, 0)

            for t in range(first, first + count):
                n, top, left = t // (across * down), t // across % down * tile, t % across * tile
                for j in range(0, vectors * LANES, LANES):
                    transform_output(index, sums + (t - first) * PANEL + j, sum_step, spare + j, PANEL)
                for i in range(min(tile, rows - top)):
                    pixel = (n * rows + top + i) * columns + left
                    expect_rows(pixel + tile, tile, column, epilogue)
                    finish(spare + i * tile * PANEL, pixel, min(tile, columns - left), column, vectors, epilogue)
            column += vectors * LANES
