"""3x3 convolution on channels-last images, with the normalisation before it and the residual after it.

Tiles go through in blocks, so that a block's transformed inputs and its sums stay in cache.

Winograd's transforms spread each pixel's rounding, or its NaN, over a whole tile. So a tile is computed directly if it
is not finite, or if one of its 3x3 windows is much smaller than the others.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.epilogue import describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, unpack
from stepfold.backends.cpu.kernels.product import expect_rows, finish, multiply, silu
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
from stepfold.backends.cpu.kernels.tiles import (
    CHUNK,
    FAINT,
    FIELDS,
    LOUD,
    SPARE,
    SPREAD,
    TAP_NOISE,
    block_floats,
    counted_energy,
    describe_kernels,
    lay_out,
    multiply_points,
    stored_at,
    transform_kernels,
)
from stepfold.backends.cpu.kernels.winograd import (
    SCHEMES,
    restore_weights,
    sum_windows,
    transform_input,
    transform_output,
)

# Input channels whose pixels are normalised together.
_PATCH_CHUNK = 64
_PATCH = max(scheme.patch for scheme in SCHEMES) ** 2 * _PATCH_CHUNK
# Room to rearrange kernels, or for a patch and its energies. After it come a second patch, and a tile's results.
_SPARE = max(SPARE, 2 * _PATCH)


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
    halves: bool = False,
) -> Tensor:
    """Convolve `silu(x * scale + shift)` by scheme `index`, giving a result of `shape`.

    `norm` is (batch, 2, channels), the scales and shifts. `padding` is above and to the left; whatever else the result
    needs is padded too. Channels are multiples of LANES. `direct` receives a float for each tile, which is 1 if the
    tile had to be computed directly. With `halves`, the weight is from `store_halves`, and no tile is.
    """
    scheme, threads = SCHEMES[index], torch.get_num_threads()
    x, weight = x.contiguous(memory_format=torch.channels_last), weight.contiguous()
    (batch, channels, height, width), (_, outputs, rows, columns) = x.shape, shape
    tile, points = scheme.tile, scheme.points
    tiles = batch * -(-rows // tile) * -(-columns // tile)
    blocks, shares = schedule(tiles, points, outputs, stored, threads)
    most = -(-tiles // blocks)
    size = block_floats(most, points, channels) + _SPARE + 2 * _PATCH
    out, scratch = buffers.empty((batch, rows, columns, outputs)), buffers.empty((threads * size + tiles,))
    epilogue, _alive = describe(out, bias, activation, None, None if addend is None else addend.permute(0, 2, 3, 1))
    step = tile // 2 if scheme.upsamples else tile * stride
    _convolve(
        threads,
        *(tile, rows, columns, tiles, blocks, shares, at(direct), at(scratch), size),
        *(at(x), height, width, channels, scheme.patch, step, *padding, at(norm), activate),
        *epilogue,
        *describe_kernels(outputs, channels, index, 0, weight, stored, halves),
    )
    return out.permute(0, 3, 1, 2)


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
            transform_input(index, spare + c - first, _PATCH_CHUNK, target + c // CHUNK * jump + c % CHUNK, step)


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
    if mean > LOUD * 9 * channels:
        for i in range(max(0, -top), min(patch, height - top)):
            for j in range(max(0, -left), min(patch, width - left)):
                if lane_sum(load(energies + (i * patch + j) * LANES)) < FAINT * mean:
                    return False
    needed = mean / SPREAD
    if needed <= lane_sum(least):  # No window has less than this, which nearly always settles it.
        return True
    for i in range(rows):
        for j in range(columns):
            if needed > counted_energy(lane_sum(load(windows + (i * tile + j) * LANES)), 9 * channels):
                return False
    return True


@helper
def _restore_kernels(layer: tuple[int, ...], column: int, first: int, count: int, target: int, tap: int) -> None:
    """Undo the transform of a vector of outputs. The layer's own weight may be gone: merged, folded or widened."""
    index, channels, width = layer[0], layer[6], layer[7]
    source = stored_at(layer, layer[3], 0, column) + first * width
    for channel in range(count):
        place = target + channel * PANEL
        restore_weights(index, source + channel * width, channels * width, place, tap)
        largest = splat(0)
        for k in range(place, place + 9 * tap, tap):
            largest = maximum(largest, absolute(load(k)))
        for k in range(place, place + 9 * tap, tap):
            store(k, zero_below(load(k), largest * splat(TAP_NOISE)))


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
    layer: tuple[int, ...], block: tuple[int, ...], image: tuple[int, ...], place: tuple[int, ...], out: int
) -> None:
    """Compute one tile's outputs from `column`, each from its own window alone."""
    (tile, n, top, left, column, vectors), (kernels, spare), stored = place, block[6:], layer[4]
    channels, patch, pixels, tap = image[3], image[4], spare + _SPARE, CHUNK * PANEL
    for k in range(out, out + tile * tile * PANEL, LANES):
        store(k, splat(0))
    for c in range(0, channels, CHUNK):
        if c % _PATCH_CHUNK == 0:
            _read_patch(image, n, top, left, c, pixels, spare)
        depth = min(CHUNK, channels - c)
        for j in range(0, vectors * LANES, LANES):
            if stored:
                _restore_kernels(layer, column + j, c, depth, kernels + j, tap)
            else:
                transform_kernels(layer, 0, 0, column + j, c, depth, spare, kernels + j, PANEL, tap)
        _add_taps(tile, patch, vectors, depth, pixels + c % _PATCH_CHUNK, kernels, tap, out)


@Kernel
def _convolve(begin: int, end: int, context: int) -> None:
    threads, tile, rows, columns, tiles, blocks, shares, direct, scratch, size = unpack(context, 0, 10)
    image, epilogue, layer = unpack(context, 10, 10), unpack(context, 20, 10), unpack(context, 30, FIELDS)
    index, outputs, panel, stride, above, before = layer[0], layer[5], layer[7], image[5], image[6], image[7]
    across, down = (columns + tile - 1) // tile, (rows + tile - 1) // tile
    block = lay_out(layer, (tiles + blocks - 1) // blocks, scratch + begin * size)
    inputs, spacing, input_step, jump, sums, sum_step, _, spare = block
    direct, results = direct or scratch + threads * size, spare + _SPARE + _PATCH
    careful = tile > 1 and not (layer[4] and layer[10])

    for item in range(blocks * shares * begin // threads, blocks * shares * end // threads):
        first, share = tiles * (item // shares) // blocks, item % shares
        count = tiles * (item // shares + 1) // blocks - first
        for t in range(first, first + count):
            n, i, j = t // (across * down), t // across % down, t % across
            top, left, target = i * stride - above, j * stride - before, inputs + (t - first) * spacing
            _transform_tile(index, image, n, top, left, spare, target, input_step, jump)
            height, width = min(tile, rows - i * tile), min(tile, columns - j * tile)
            write(direct + t, careful and not _is_even(index, tile, height, width, image, top, left, spare))

        stop = min(outputs, outputs // LANES * (share + 1) // shares * LANES)
        column = outputs // LANES * share // shares * LANES
        while count and column < stop:
            vectors = min(panel - column % panel, stop - column) // LANES
            multiply_points(layer, block, 0, count, column, vectors)
            for t in range(first, first + count):
                n, top, left = t // (across * down), t // across % down * tile, t % across * tile
                if read(direct + t):
                    y, x = top // tile * stride - above, left // tile * stride - before
                    _convolve_directly(layer, block, image, (tile, n, y, x, column, vectors), results)
                else:
                    for j in range(0, vectors * LANES, LANES):
                        transform_output(index, sums + (t - first) * PANEL + j, sum_step, results + j, PANEL)
                for i in range(min(tile, rows - top)):
                    pixel = (n * rows + top + i) * columns + left
                    expect_rows(pixel + tile, tile, column, epilogue)
                    finish(results + i * tile * PANEL, pixel, min(tile, columns - left), column, vectors, epilogue)
            column += vectors * LANES
