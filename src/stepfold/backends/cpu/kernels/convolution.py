"""3x3 convolution on channels-last images, with the normalisation before it and the residual after it.

Tiles go through in blocks, so that a block's transformed inputs and its sums stay in cache. The kernels are transformed
once and stored, or a few channels at a time as they are needed, which takes no memory.

Winograd's transforms spread each pixel's rounding, or its NaN, over a whole tile. So a tile is computed directly if it
is not finite, or if one of its 3x3 windows is much smaller than the others.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.epilogue import describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, unpack
from stepfold.backends.cpu.kernels.product import LINE, expect_rows, finish, multiply, pack_panel, silu
from stepfold.backends.cpu.kernels.simd import (
    LANES,
    PANEL,
    ROWS,
    absolute,
    fma,
    helper,
    lane_sum,
    load,
    maximum,
    minimum,
    prefetch,
    read,
    splat,
    store,
    write,
    zero_below,
)
from stepfold.backends.cpu.kernels.winograd import (
    SCHEMES,
    restore_weights,
    sum_windows,
    transform_input,
    transform_output,
    transform_weights,
)

# Input channels whose kernels are transformed together, and whose pixels are normalised together.
_CHUNK, _PATCH_CHUNK = 32, 64
_MAX_PATCH = max(scheme.patch for scheme in SCHEMES) ** 2
# Room to rearrange a chunk of kernels, or for a tile's results; then for one patch.
_SPARE, _PATCH = 9 * _CHUNK * _PATCH_CHUNK, _MAX_PATCH * _PATCH_CHUNK

# A window's energy is the sum of its squares. A tile's mean energy may be this many times that of its weakest window.
_SPREAD = 2.0**8
# Dark and blank areas beside ordinary ones are common, and harmless. So a window counts as having at least this mean
# square, provided that it is all zeros, or that this raises its energy by no more than the factor below.
_DARK, _MAX_RAISE = 2.0**-4, 2.0**14
# An outlier can lie in every window of a small tile, and a tap of zero should still shut it out. So in a tile whose
# mean square is above the first of these, no pixel may have less than the second's share of a window's energy.
_LOUD, _FAINT = 2.0**16, 2.0**-22
# A tap restored from stored kernels that is this much smaller than its kernel's largest is the rounding of a zero.
_TAP_NOISE = 2.0**-19

_samples = WeakIdKeyDictionary()


def store_kernels(weight: Tensor, index: int) -> Tensor:
    """Transform (outputs, inputs, 3, 3) kernels, in multiples of LANES, to (panels, points, inputs, PANEL)."""
    outputs, inputs = weight.shape[:2]
    stored = buffers.permanent(-(-outputs // PANEL), SCHEMES[index].points, inputs, PANEL)
    weight, threads = weight.contiguous(), torch.get_num_threads()
    scratch = buffers.empty((threads, 9 * _CHUNK * PANEL))
    _store_kernels(threads, index, SCHEMES[index].points, at(weight), outputs, inputs, at(stored), at(scratch))
    _samples[stored] = sample_kernels(weight, False)
    return stored


def sample_kernels(weight: Tensor, stored: bool) -> tuple[list[int], Tensor]:
    """Return a few output channels, and their kernels as they were before any transform."""
    channels = [0, len(weight) // 2, len(weight) - 1]
    return _samples[weight] if stored else (channels, weight[channels])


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
    direct: Tensor | None = None,
) -> Tensor:
    """Convolve `silu(x * scale + shift)` by scheme `index`, giving a result of `shape`.

    `norm` is (batch, 2, channels), the scales and shifts. `padding` is above and to the left; whatever else the result
    needs is padded too. Channels are multiples of LANES. `direct` receives a float for each tile, which is 1 if the
    tile had to be computed directly.
    """
    scheme, threads = SCHEMES[index], torch.get_num_threads()
    x, weight = x.contiguous(memory_format=torch.channels_last), weight.contiguous()
    (batch, channels, height, width), (_, outputs, rows, columns) = x.shape, shape
    tile, points = scheme.tile, scheme.points
    tiles = batch * -(-rows // tile) * -(-columns // tile)
    blocks, shares = schedule(tiles, points, outputs, stored, threads)
    most = -(-tiles // blocks)
    size = points * (most * (channels + _CHUNK + PANEL) + channels + 4 * LINE + _CHUNK * PANEL) + _SPARE + 2 * _PATCH
    out, scratch = buffers.empty((batch, rows, columns, outputs)), buffers.empty((threads * size + tiles,))
    epilogue, _alive = describe(out, bias, activation, None, None if addend is None else addend.permute(0, 2, 3, 1))
    step = tile // 2 if scheme.upsamples else tile * stride
    _convolve(
        threads,
        *(index, points, tile, rows, columns, outputs, tiles, blocks, shares, at(weight), stored, at(scratch), size),
        *(at(x), height, width, channels, scheme.patch, step, *padding, at(norm), activate),
        *epilogue,
        at(direct),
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
def _read_patch(image: tuple[int, ...], n: int, top: int, left: int, first: int, target: int, energies: int) -> None:
    """Normalise and activate a patch's chunk of channels from `first`, and add its squares to each pixel's vector."""
    x, height, width, channels, patch, stride, _, _, norm, activate = image
    count, scales = min(_PATCH_CHUNK, channels - first), norm + 2 * n * channels + first
    plain = not (norm or activate)
    for i in range(patch):
        start, inside = x + ((n * height + top + i) * width + left) * channels + first, 0 <= top + i < height
        for j in range(patch):
            place, total = target + (i * patch + j) * _PATCH_CHUNK, energies + (i * patch + j) * LANES
            pixel, energy = start + j * channels, load(total) if first else splat(0)
            # The loops over channels have constant counts, for the compiler to unroll.
            if not (inside and 0 <= left + j < width):
                for c in range(0, _PATCH_CHUNK, LANES):
                    store(place + c, splat(0))
            elif plain:
                for c in range(0, _PATCH_CHUNK, LANES):
                    if c == count:
                        break
                    prefetch(pixel + c + stride * channels)  # the next tile's
                    value = load(pixel + c)
                    store(place + c, value)
                    energy = fma(value, value, energy)
            else:
                for c in range(0, _PATCH_CHUNK, LANES):
                    if c < count:
                        prefetch(pixel + c + stride * channels)
                        value = load(pixel + c)
                        if norm:
                            value = fma(value, load(scales + c), load(scales + channels + c))
                        if activate:
                            value = silu(value)
                        store(place + c, value)
                        energy = fma(value, value, energy)
            store(total, energy)


@helper
def _transform_tile(
    index: int, image: tuple[int, ...], n: int, top: int, left: int, spare: int, target: int, step: int, jump: int
) -> None:
    """Points go `step` floats apart, and chunks of channels `jump` floats apart. Energies go after the patch."""
    channels = image[3]
    for first in range(0, channels, _PATCH_CHUNK):
        _read_patch(image, n, top, left, first, spare, spare + _PATCH)
        for c in range(first, min(first + _PATCH_CHUNK, channels), LANES):
            transform_input(index, spare + c - first, _PATCH_CHUNK, target + c // _CHUNK * jump + c % _CHUNK, step)


@helper
def _is_even(
    index: int, tile: int, rows: int, columns: int, image: tuple[int, ...], top: int, left: int, spare: int
) -> bool:
    """Tell whether the first `rows` by `columns` windows of a tile are finite, and alike enough to be mixed."""
    (height, width, channels, patch), energies, windows = image[1:5], spare + _PATCH, spare
    sum_windows(index, energies, LANES, windows, LANES)
    total, least = splat(0), splat(math.inf)
    for i in range(rows):
        row_total, row_least = splat(0), splat(math.inf)
        for j in range(columns):
            energy = load(windows + (i * tile + j) * LANES)
            row_total, row_least = row_total + energy, minimum(row_least, energy)
        total, least = total + row_total, minimum(least, row_least)
    mean = lane_sum(total) / (rows * columns)
    if not mean < math.inf:
        return False
    if mean > _LOUD * 9 * channels:
        for i in range(max(0, -top), min(patch, height - top)):
            for j in range(max(0, -left), min(patch, width - left)):
                if lane_sum(load(energies + (i * patch + j) * LANES)) < _FAINT * mean:
                    return False
    needed, dark = mean / _SPREAD, _DARK * 9 * channels
    if needed <= lane_sum(least):  # No window has less than this, which nearly always settles it.
        return True
    for i in range(rows):
        for j in range(columns):
            own = lane_sum(load(windows + (i * tile + j) * LANES))
            if needed > (max(own, min(dark, own * _MAX_RAISE)) if own else dark):
                return False
    return True


@helper
def _restore_kernels(index: int, source: int, step: int, vectors: int, count: int, target: int, tap: int) -> None:
    """Undo `_transform_kernels`. The layer's own weight may be gone: it may have been merged, folded or widened."""
    for channel in range(count):
        for place in range(channel * PANEL, channel * PANEL + vectors * LANES, LANES):
            restore_weights(index, source + place, step, target + place, tap)
            largest = splat(0)
            for k in range(target + place, target + place + 9 * tap, tap):
                largest = maximum(largest, absolute(load(k)))
            for k in range(target + place, target + place + 9 * tap, tap):
                store(k, zero_below(load(k), largest * splat(_TAP_NOISE)))


@helper
def _add_taps(tile: int, patch: int, vectors: int, depth: int, pixels: int, kernels: int, tap: int, sums: int) -> None:
    """Add a chunk of channels' direct convolution to a tile's sums."""
    doubled = int(patch < tile + 2)  # The patch is of the image before its upsampling.
    for i in range(tile):
        for k in range(9):
            b, row = kernels + k * tap, (i + k // 3 + doubled) >> doubled
            # In an upsampled row each pixel serves two outputs, so those go one at a time.
            for j in range(tile if doubled else 1):
                a = pixels + (row * patch + ((j + k % 3 + doubled) >> doubled)) * _PATCH_CHUNK
                c = sums + (i * tile + j) * PANEL
                multiply(1 if doubled else tile, vectors, depth, a, _PATCH_CHUNK, 1, b, PANEL, c, 1, 0)


@helper
def _convolve_directly(
    layer: tuple[int, ...], image: tuple[int, ...], n: int, top: int, left: int, column: int, vectors: int, out: int
) -> None:
    """Compute one tile's outputs from `column`, each from its own window alone."""
    index, points, tile, weight, stored, kernels, spare = layer
    channels, patch, pixels, tap, within = image[3], image[4], spare + _SPARE, _CHUNK * PANEL, column % PANEL
    for place in range(out, out + tile * tile * PANEL, LANES):
        store(place, splat(0))
    for c in range(0, channels, _CHUNK):
        if c % _PATCH_CHUNK == 0:
            _read_patch(image, n, top, left, c, pixels, spare)
        depth = min(_CHUNK, channels - c)
        if stored:
            source = weight + (column - within) * points * channels + c * PANEL + within
            _restore_kernels(index, source, channels * PANEL, vectors, depth, kernels, tap)
        else:
            source = weight + (column * channels + c) * 9
            _transform_kernels(0, source, 9 * channels, vectors, depth, spare, kernels, tap)
        _add_taps(tile, patch, vectors, depth, pixels + c % _PATCH_CHUNK, kernels, tap, out)


@Kernel
def _convolve(begin: int, end: int, context: int) -> None:
    threads, index, points, tile, rows, columns, outputs, tiles, blocks, shares = unpack(context, 0, 10)
    weight, stored, scratch, size = unpack(context, 10, 4)
    image, epilogue = unpack(context, 14, 10), unpack(context, 24, 10)
    channels, stride, above, before = image[3], image[5], image[6], image[7]
    direct = unpack(context, 34, 1)[0] or scratch + threads * size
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
    results, layer = spare + _SPARE + _PATCH, (index, points, tile, weight, stored, kernels, spare)

    for item in range(blocks * shares * begin // threads, blocks * shares * end // threads):
        block, share = item // shares, item % shares
        first = tiles * block // blocks
        count = tiles * (block + 1) // blocks - first
        for t in range(first, first + count):
            n, i, j = t // (across * down), t // across % down, t % across
            top, left, target = i * stride - above, j * stride - before, inputs + (t - first) * spacing
            _transform_tile(index, image, n, top, left, spare, target, input_step, jump)
            height, width = min(tile, rows - i * tile), min(tile, columns - j * tile)
            write(direct + t, tile > 1 and not _is_even(index, tile, height, width, image, top, left, spare))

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
                if read(direct + t):
                    y, x = top // tile * stride - above, left // tile * stride - before
                    _convolve_directly(layer, image, n, y, x, column, vectors, results)
                else:
                    for j in range(0, vectors * LANES, LANES):
                        transform_output(index, sums + (t - first) * PANEL + j, sum_step, results + j, PANEL)
                for i in range(min(tile, rows - top)):
                    pixel = (n * rows + top + i) * columns + left
                    expect_rows(pixel + tile, tile, column, epilogue)
                    finish(results + i * tile * PANEL, pixel, min(tile, columns - left), column, vectors, epilogue)
            column += vectors * LANES
