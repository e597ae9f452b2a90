# mypy: allow-untyped-defs
"""Group norm's statistics, as a scale and an offset for each channel. Applying them is elementwise work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepfold.backends.cuda.kernels.launch import launch

# A group of at most this many values is read by one program, which saves a kernel.
_SMALL_GROUP = 12_000
_PROGRAMS = 512
_PIXELS, _CHANNELS = 64, 64


def group_affine(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *shifts: Tensor
) -> Tensor:
    """Graph operation: return (scale, offset) in fp32, such that the group norm of `x + sum(shifts)` is
    `x * scale + offset`. There are at most two shifts, each the same for all pixels."""
    batch, channels = x.shape[:2]
    per_channel = (batch, channels, *[1] * (x.ndim - 2))
    result = x.new_empty(2, *per_channel, dtype=torch.float32)
    x = x.flatten(2)
    pixels, size = x.shape[2], channels // groups
    sums, pieces = None, 0
    if pixels * size > _SMALL_GROUP:
        blocks = triton.cdiv(channels, _CHANNELS)
        span = _PIXELS * triton.cdiv(pixels * batch * blocks, _PIXELS * _PROGRAMS)
        pieces = triton.cdiv(pixels, span)
        sums = result.new_empty(batch, pieces, 2, channels)
        launch(
            _partial_sums, (blocks * pieces * batch,), x, sums, *x.stride(), channels, pixels, span, _PIXELS, _CHANNELS
        )
    flat = [shift.expand(per_channel).flatten(1) for shift in shifts]
    shifting = [item for shift in flat for item in (shift, *shift.stride())] + [None, 0, 0] * (2 - len(flat))
    affine = (item if item is None else item.contiguous() for item in (weight, bias))
    block = triton.next_power_of_2(size)
    tile = max(1, (8192 if sums is None else 4096) // block), block
    sizes = channels, size, pixels, pieces
    launch(
        _finish, (batch * groups,), x, sums, result, *affine, *shifting, *x.stride(), *sizes, eps, *tile, num_warps=8
    )
    return result


@triton.jit
def _deviations(start, pixel_stride, real, first, last, PIXELS: tl.constexpr):
    """Sum each channel's differences from its first pixel, and their squares. A large mean then costs no precision."""
    pivot = tl.load(start, real, 0.0).to(tl.float32)
    total = tl.zeros((PIXELS, start.shape[0]), tl.float32)
    squares = tl.zeros_like(total)
    for top in range(first, last, PIXELS):
        pixel = (top + tl.arange(0, PIXELS)).to(tl.int64)[:, None]
        inside = (pixel < last) & real[None, :]
        difference = tl.load(start[None, :] + pixel * pixel_stride, inside).to(tl.float32) - pivot[None, :]
        difference = tl.where(inside, difference, 0.0)
        total += difference
        squares += difference * difference
    return tl.sum(total, 0), tl.sum(squares, 0)


@triton.jit(do_not_specialize=["pixels", "span"])
def _partial_sums(
    x, sums, item_stride, channel_stride, pixel_stride, channels, pixels, span,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    blocks, pieces = tl.cdiv(channels, CHANNELS), tl.cdiv(pixels, span)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    piece, real = tl.program_id(0) // blocks, channel < channels
    start = x + (piece // pieces).to(tl.int64) * item_stride + channel.to(tl.int64) * channel_stride
    first = piece % pieces * span
    total, squares = _deviations(start, pixel_stride, real, first, tl.minimum(first + span, pixels), PIXELS)
    tl.store(sums + 2 * piece * channels + channel, total, real)
    tl.store(sums + (2 * piece + 1) * channels + channel, squares, real)


@triton.jit(do_not_specialize=["a_item", "a_channel", "b_item", "b_channel", "item_stride", "size", "pixels", "pieces"])
def _finish(
    x, sums, result, weight, bias, a, a_item, a_channel, b, b_item, b_channel,
    item_stride, channel_stride, pixel_stride, channels, size, pixels, pieces, eps,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    groups = channels // size
    item, real = tl.program_id(0) // groups, tl.arange(0, BLOCK) < size
    channel = tl.program_id(0) % groups * size + tl.arange(0, BLOCK)
    start = x + item.to(tl.int64) * item_stride + channel.to(tl.int64) * channel_stride
    # These loads come first, so that they are under way while the sums are read.
    pivot = tl.load(start, real, 0.0).to(tl.float32)
    shift, scale, offset = tl.zeros_like(pivot), tl.zeros_like(pivot) + 1.0, tl.zeros_like(pivot)
    if a is not None:
        shift += tl.load(a + item * a_item + channel * a_channel, real, 0.0).to(tl.float32)
    if b is not None:
        shift += tl.load(b + item * b_item + channel * b_channel, real, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.load(weight + channel, real).to(tl.float32)
    if bias is not None:
        offset = tl.load(bias + channel, real).to(tl.float32)

    if sums is None:
        total, squares = _deviations(start, pixel_stride, real, 0, pixels, ROWS)
    else:
        total, squares = tl.zeros_like(pivot), tl.zeros_like(pivot)
        for top in range(0, pieces, ROWS):
            piece = top + tl.arange(0, ROWS)[:, None]
            place = sums + 2 * (item * pieces + piece) * channels + channel[None, :]
            inside = (piece < pieces) & real[None, :]
            total += tl.sum(tl.load(place, inside, 0.0), 0)
            squares += tl.sum(tl.load(place + channels, inside, 0.0), 0)

    drift = total / pixels
    means = pivot + drift + shift
    mean = tl.sum(means, 0) / size
    variances = tl.maximum(squares / pixels - drift * drift, 0.0) + (means - mean) * (means - mean)
    scale *= tl.rsqrt(tl.sum(tl.where(real, variances, 0.0), 0) / size + eps)
    place = result + item * channels + channel
    tl.store(place, scale, real)
    tl.store(place + tl.num_programs(0) * size, offset + (shift - mean) * scale, real)
