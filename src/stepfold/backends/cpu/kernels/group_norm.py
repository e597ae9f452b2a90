"""Group normalisation as a scale and a shift for each channel, which the next kernel can apply as it reads."""

import math

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.launch import Kernel, at, bits, unbits, unpack
from stepfold.backends.cpu.kernels.simd import LANES, fma, load, read, splat, store, write

# Pixels that are summed in single precision. Their sums are combined in double.
_RUN = 128


def measure(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """Return (batch, 2, channels) scales and shifts for a channels-last image, in multiples of LANES."""
    batch, channels, height, width = x.shape
    pixels = height * width
    runs = -(-pixels // _RUN)
    sums, norm = buffers.empty((batch, runs, 2, channels)), buffers.empty((batch, 2, channels))
    shared = (at(x), batch, pixels, channels, runs, at(sums))
    threads = min(torch.get_num_threads(), batch * runs)
    _sum_runs(threads, *shared)
    _combine_runs(threads, *shared, groups, at(weight), at(bias), bits(epsilon), at(norm))
    return norm


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def apply(x: Tensor, norm: Tensor) -> Tensor:
    out = buffers.empty(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
    return torch.addcmul(norm[:, 1, :, None, None], x, norm[:, 0, :, None, None], out=out)


@Kernel
def _sum_runs(begin: int, end: int, context: int) -> None:
    """Sum differences from each run's first pixel, and their squares, so that a large mean costs no precision."""
    threads, x, batch, pixels, channels, runs, sums = unpack(context, 0, 7)
    for item in range(batch * runs * begin // threads, batch * runs * end // threads):
        start, totals = item % runs * _RUN, sums + 2 * item * channels
        pivot = x + (item // runs * pixels + start) * channels
        for c in range(0, 2 * channels, LANES):
            store(totals + c, splat(0))
        for pixel in range(pivot, pivot + min(_RUN, pixels - start) * channels, channels):
            for c in range(0, channels, LANES):
                difference = load(pixel + c) - load(pivot + c)
                store(totals + c, load(totals + c) + difference)
                store(totals + channels + c, fma(difference, difference, load(totals + channels + c)))


@Kernel
def _combine_runs(begin: int, end: int, context: int) -> None:
    threads, x, batch, pixels, channels, runs, sums, groups, weight, bias, epsilon, norm = unpack(context, 0, 12)
    size = channels // groups
    for item in range(batch * groups * begin // threads, batch * groups * end // threads):
        n, first = item // groups, item % groups * size
        origin, total, squares = 1.0 * read(x + n * pixels * channels + first), 0.0, 0.0
        for run in range(runs):
            count, totals = min(_RUN, pixels - run * _RUN), sums + 2 * (n * runs + run) * channels
            for c in range(first, first + size):
                pivot, part = read(x + (n * pixels + run * _RUN) * channels + c) - origin, 1.0 * read(totals + c)
                total += count * pivot + part
                squares += (count * pivot + 2 * part) * pivot + read(totals + channels + c)
        drift = total / (pixels * size)
        mean, inverse = origin + drift, 1 / math.sqrt(abs(squares / (pixels * size) - drift * drift) + unbits(epsilon))
        if total == 0 and squares == 0:  # A flat group becomes its bias, not the difference of two huge products.
            inverse *= 0
        for c in range(first, first + size):
            write(norm + 2 * n * channels + c, inverse * (read(weight + c) if weight else 1.0))
            scale = read(norm + 2 * n * channels + c)  # The shift must cancel the scale as it was rounded.
            write(norm + (2 * n + 1) * channels + c, (read(bias + c) if bias else 0.0) - mean * scale)
