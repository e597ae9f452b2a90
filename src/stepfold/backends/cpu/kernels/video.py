"""3-D convolution on channels-last frames, by Winograd's method along time as well as in space.

The frames may lie in several tensors, be repeated or be zeros, so that no padding or frame cache has to be copied.

A *clip* is the few frames that one tile along time reads. Mixing them gives *planes*; each plane is convolved as a
picture, and mixing the results gives the clip's output frames. A thread does all of that for one rectangle at a time,
so that the planes stay in cache.

As with pictures, a tile that is not finite, or whose windows differ widely in size, is computed directly.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels import buffers, tiles
from stepfold.backends.cpu.kernels.clips import Clip, Frame, cut_clips, schedule
from stepfold.backends.cpu.kernels.epilogue import describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, unpack
from stepfold.backends.cpu.kernels.layout import dense_frames
from stepfold.backends.cpu.kernels.product import LINE, finish
from stepfold.backends.cpu.kernels.simd import (
    LANES,
    PANEL,
    fma,
    helper,
    lane_sum,
    load,
    next_ticket,
    prefetch,
    read,
    splat,
    store,
    write,
)
from stepfold.backends.cpu.kernels.tiles import (
    CHUNK,
    FAINT,
    FIELDS,
    LOUD,
    SPREAD,
    counted_energy,
    lay_out,
    multiply_points,
)
from stepfold.backends.cpu.kernels.video_direct import (
    EDGES,
    convolve_directly,
    marked_boxes,
    restore_kernels,
    source_of,
)
from stepfold.backends.cpu.kernels.winograd import (
    IN_SPACE,
    IN_TIME,
    MAX_FRAMES,
    mix_frames,
    sum_picture_windows,
    transform_from_picture,
    transform_to_picture,
    unmix_frames,
)

# The energy of a pixel that is only padding.
_ABSENT = -1e-30
# A clip's arguments: the address of each frame, then the first output frame, the range of outputs, and the planes.
_CLIP = MAX_FRAMES + 4
# Where each group of the kernel's arguments starts.
_SIZES, _IMAGE, _EPILOGUE, _LAYER, _CLIPS = 8, 20, 30, 40, 40 + FIELDS


def convolve_frames(
    pieces: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple[int, int, int, int, int],
    frames: tuple[Frame, ...],
    stride: tuple[int, int],
    padding: tuple[int, int],
    edges: str,
    index: int,
    time: int,
    stored: bool,
    at_once: bool = False,
    addend: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """Convolve `frames` of the `pieces` by the schemes `index` and `time`, giving a result of `shape`.

    `stride` is along time and in space. `padding` is above and to the left; whatever else the result needs is padded
    too. Channels are multiples of LANES. `at_once` transforms all of the kernels first, for this call alone.
    """
    scheme, along, threads = IN_SPACE[index], IN_TIME[time], torch.get_num_threads()
    pieces, weight = list(map(dense_frames, pieces)), weight.contiguous()
    (batch, outputs, length, rows, columns), (_, channels, _, height, width) = shape, pieces[0].shape
    kernels = tiles.transform_all(weight, index, time, buffers.empty) if at_once else weight
    layer = tiles.describe_kernels(outputs, channels, index, time, kernels, stored or at_once)

    clips = cut_clips(frames, stride[0], time)
    sizes = -(-rows // scheme.tile), -(-columns // scheme.tile), batch * len(clips)
    blocks = schedule(sizes[2], *sizes[:2], index, outputs, stored or at_once, threads)
    tall, wide, deep = (-(-size // count) for size, count in zip(sizes, blocks, strict=False))
    step = scheme.tile // 2 if scheme.upsamples else scheme.tile * stride[1]
    pixels = ((tall - 1) * step + scheme.patch) * ((wide - 1) * step + scheme.patch)
    planes, share = len(along.inputs), -(-outputs // LANES // blocks.shares) * LANES
    # A thread's scratch: planes before and after their convolution, energies or a pixel's results, and a block.
    parts = (
        deep * planes * (pixels * channels + LINE),
        deep * planes * (tall * wide * scheme.tile**2 * share + LINE),
        max((pixels + scheme.tile**2) * LANES, along.tile * share),
        tiles.block_floats(deep * tall * wide, scheme.points, channels),
    )
    threads = min(threads, math.prod(blocks))
    out, scratch = buffers.empty((batch, length, rows, columns, outputs)), buffers.empty((threads * sum(parts),))
    # A counter for the threads, a pixel of zeros, and a mark for each tile.
    shared = torch.zeros(LINE + max(channels, outputs) + math.prod(sizes), dtype=torch.float32, device="cpu")
    marks = shared[-math.prod(sizes) :]
    epilogue, _alive = describe(out, bias, activation, None, None if addend is None else addend.permute(0, 2, 3, 4, 1))
    _convolve_frames(
        threads,
        *(at(scratch), *parts, at(shared), at(marks), scheme.tile, along.tile, planes, rows, columns, *sizes, *blocks),
        *(height, width, channels, scheme.patch, step, *padding, EDGES.index(edges), along.patch, at(shared) + LINE),
        *epilogue,
        *layer,
        *_describe_clips(pieces, clips, length),
    )
    out = out.permute(0, 4, 1, 2, 3)
    if marks.any():
        geometry = frames, stride, padding, edges, scheme.upsamples
        own = restore_kernels(weight, index, time)[:outputs] if stored else weight.float()
        for n, *box in marked_boxes(marks.view(batch, len(clips), *sizes[:2]), clips, scheme.tile, rows, columns):
            place = n, slice(None), *(slice(span.start, span.stop) for span in box)
            value = convolve_directly([piece[n : n + 1] for piece in pieces], own, bias, *geometry, *box)[0]
            value = value if addend is None else value + addend.expand(shape)[place]
            out[place] = value.relu() if activation == "relu" else value
    return out


def _describe_clips(pieces: Sequence[Tensor], clips: Sequence[Clip], length: int) -> Iterator[int]:
    starts = [(at(piece), piece.stride(0), piece.stride(2)) for piece in pieces]
    for n in range(len(pieces[0])):
        for clip in clips:
            for frame in (*clip.frames, *[None] * (MAX_FRAMES - len(clip.frames))):
                start, item_step, frame_step = starts[frame[0]] if frame else (0, 0, 0)
                yield start + n * item_step + frame[1] * frame_step if frame else 0
            yield from (n * length + clip.start, clip.low, clip.high, clip.planes)


@helper
def _mix_rectangle(
    time: int,
    image: tuple[int, ...],
    clip: tuple[int, ...],
    box: tuple[int, ...],
    target: int,
    step: int,
    energies: int,
) -> None:
    """Write a rectangle of each plane, `step` floats apart. Lane i of a pixel's energies is for the clip's frame i."""
    height, width, channels, _, _, _, _, edges, frames, zeros = image
    top, left, rows, columns = box
    for i in range(rows):
        y = source_of(top + i, height, edges)
        for j in range(columns):
            x = source_of(left + j, width, edges)
            inside, pixel = x >= 0 and y >= 0, (y * width + x) * channels
            store(energies, splat(_ABSENT))
            for k in range(frames if inside else 0):
                if clip[k]:
                    total, start = splat(0), clip[k] + pixel
                    for c in range(start, start + channels, LANES):
                        prefetch(c + width * channels)
                        total = fma(load(c), load(c), total)
                    write(energies + k, lane_sum(total))
            sources = (
                clip[0] + pixel if inside and clip[0] else zeros,
                clip[1] + pixel if inside and clip[1] else zeros,
                clip[2] + pixel if inside and clip[2] else zeros,
                clip[3] + pixel if inside and clip[3] else zeros,
                clip[4] + pixel if inside and clip[4] else zeros,
                clip[5] + pixel if inside and clip[5] else zeros,
            )
            mix_frames(time, sources, channels // LANES, target, step)
            target, energies = target + channels, energies + LANES


@helper
def _is_even(
    layer: tuple[int, ...], tile: int, patch: int, wanted: tuple[int, ...], energies: int, row: int, windows: int
) -> bool:
    """Tell whether the wanted windows of a tile are finite, and alike enough to be mixed."""
    index, channels, length, area = layer[0], layer[6], layer[8], layer[9]
    low, high, rows, columns = wanted
    sum_picture_windows(index, energies, LANES, windows, LANES, row)
    terms, total, least = channels * length * area, 0.0, math.inf
    for i in range(tile):
        for j in range(tile):
            for t in range(low, high):
                place = windows + (i * tile + j) * LANES + t
                own = read(place) + read(place + 1) + read(place + 2) if length > 1 else read(place)
                total += own
                if i < rows and j < columns:
                    least = min(least, counted_energy(own, terms))
    mean = total / (tile * tile * (high - low))
    if mean > LOUD * terms:
        for i in range(patch):
            for j in range(patch):
                for t in range(low, high + length - 1):
                    if 0 <= read(energies + i * row + j * LANES + t) < FAINT * mean:
                        return False
    return mean < math.inf and mean <= SPREAD * least


@helper
def _clip(context: int, place: int) -> Any:
    return unpack(context, _CLIPS + place * _CLIP, _CLIP)


@helper
def _convolve_plane(context: int, plane: int, part: tuple[int, ...], mixed: Any, convolved: Any, scratch: int) -> None:
    """`mixed` and `convolved` are an address, and the floats from one clip, plane and row to the next."""
    tile, step, layer = unpack(context, _SIZES, 1)[0], unpack(context, _IMAGE, 10)[4], unpack(context, _LAYER, FIELDS)
    (first, deep, _, tall, _, wide, start, own), index, channels, panel = part, layer[0], layer[6], layer[7]
    block, count = lay_out(layer, deep * tall * wide, scratch), 0
    inputs, spacing, input_step, jump, sums, sum_step, _, _ = block
    for k in range(deep):
        for i in range(tall if _clip(context, first + k)[-1] >> plane & 1 else 0):
            for j in range(wide):
                source = mixed[0] + k * mixed[1] + plane * mixed[2] + (i * mixed[3] + j * channels) * step
                for c in range(0, channels, LANES):
                    target = inputs + count * spacing + c // CHUNK * jump + c % CHUNK
                    transform_from_picture(index, source + c, channels, target, input_step, mixed[3])
                count += 1
    column = start
    while count and column < start + own:
        width, source = min(panel - column % panel, start + own - column), sums
        multiply_points(layer, block, plane, count, column, width // LANES)
        for k in range(deep):
            corner = convolved[0] + k * convolved[1] + plane * convolved[2] + column - start
            for i in range(tall if _clip(context, first + k)[-1] >> plane & 1 else 0):
                for j in range(wide):
                    target = corner + (i * convolved[3] + j * own) * tile
                    for c in range(0, width, LANES):
                        transform_to_picture(index, source + c, sum_step, target + c, own, convolved[3])
                    source += PANEL
        column += width


@helper
def _unmix_rectangle(context: int, part: tuple[int, ...], convolved: Any, spare: int) -> None:
    (tile, _, _, rows, columns), epilogue = unpack(context, _SIZES, 5), unpack(context, _EPILOGUE, 10)
    zeros, time = unpack(context, _IMAGE, 10)[9], unpack(context, _LAYER, FIELDS)[2]
    first, deep, top, tall, left, wide, start, own = part
    out, outputs, addend, addend_row, step = epilogue[0], epilogue[1], epilogue[7], epilogue[8], convolved[2]
    for k in range(deep):
        frame, low, high, planes = _clip(context, first + k)[MAX_FRAMES:]
        for i in range(min(tall * tile, rows - top * tile)):
            for j in range(min(wide * tile, columns - left * tile)):
                source = convolved[0] + k * convolved[1] + i * convolved[3] + j * own
                sources = (
                    source if planes & 1 else zeros,
                    source + step if planes & 2 else zeros,
                    source + 2 * step if planes & 4 else zeros,
                    source + 3 * step if planes & 8 else zeros,
                    source + 4 * step if planes & 16 else zeros,
                    source + 5 * step if planes & 32 else zeros,
                )
                unmix_frames(time, sources, own // LANES, spare, own)
                for t in range(low, high):
                    pixel = ((frame + t) * rows + top * tile + i) * columns + left * tile + j
                    for c in range(start, start + own, LINE):  # the row below
                        prefetch(out + (pixel + columns) * outputs + c)
                        if addend and epilogue[9] == 1:
                            prefetch(addend + (pixel + columns) * addend_row + c)
                    finish(spare + t * own, pixel, 1, start, own // LANES, epilogue)


@helper
def _share(total: int, count: int, place: int) -> tuple[int, int]:
    """Return the start and the length of one of `count` even shares."""
    return total * place // count, total * (place + 1) // count - total * place // count


@Kernel
def _convolve_frames(begin: int, end: int, context: int) -> None:
    _, scratch, mixed_size, convolved_size, small_size, block_size, counter, marks = unpack(context, 0, 8)
    tile, span, planes, rows, columns, down, across, clips = unpack(context, _SIZES, 8)
    blocks_down, blocks_across, blocks_deep, shares = unpack(context, _SIZES + 8, 4)
    image, layer = unpack(context, _IMAGE, 10), unpack(context, _LAYER, FIELDS)
    channels, patch, step, above, before = image[2:7]
    scratch += begin * (mixed_size + convolved_size + small_size + block_size)
    spare = scratch + mixed_size + convolved_size
    energies = spare + tile * tile * LANES

    while True:
        item = next_ticket(counter)
        rectangle = item // (shares * blocks_deep)
        if rectangle >= blocks_down * blocks_across:
            return
        top, tall = _share(down, blocks_down, rectangle // blocks_across)
        left, wide = _share(across, blocks_across, rectangle % blocks_across)
        first, deep = _share(clips, blocks_deep, item // shares % blocks_deep)
        start, own = _share(layer[5] // LANES, shares, item % shares)
        part = first, deep, top, tall, left, wide, start * LANES, own * LANES
        box = top * step - above, left * step - before, (tall - 1) * step + patch, (wide - 1) * step + patch
        in_row, out_row = box[3] * channels, wide * tile * own * LANES
        in_plane, out_plane = box[2] * in_row + LINE, tall * tile * out_row + LINE
        mixed = scratch, planes * in_plane, in_plane, in_row
        convolved = scratch + mixed_size, planes * out_plane, out_plane, out_row

        for k in range(deep):
            clip = _clip(context, first + k)
            _mix_rectangle(layer[2], image, clip, box, scratch + k * mixed[1], in_plane, energies)
            for i in range(tall if tile * span > 1 and start == 0 else 0):
                for j in range(wide):
                    wanted = clip[-3], clip[-2], rows - (top + i) * tile, columns - (left + j) * tile
                    place = energies + (i * box[3] + j) * step * LANES
                    if not _is_even(layer, tile, patch, wanted, place, box[3] * LANES, spare):
                        write(marks + ((first + k) * down + top + i) * across + left + j, 1)
        for plane in range(planes):
            _convolve_plane(context, plane, part, mixed, convolved, spare + small_size)
        _unmix_rectangle(context, part, convolved, spare)
