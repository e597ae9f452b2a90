"""All that lies between two of a video autoencoder's convolutions, in one pass over the pixels."""

import math

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels import layout
from stepfold.backends.cpu.kernels.launch import Kernel, at, bits, threads_for, unbits, unpack
from stepfold.backends.cpu.kernels.product import silu
from stepfold.backends.cpu.kernels.simd import LANES, fma, lane_sum, load, prefetch, splat, store

# What a pixel's channels are divided by: nothing, max(length, epsilon), or sqrt(mean square + epsilon).
DIVISORS = ("none", "length", "rms")
# Floats ahead at which memory is fetched.
_AHEAD = 1024


def normalise(
    x: Tensor,
    axis: int,
    divisor: str = "none",
    epsilon: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    factor: Tensor | None = None,
    addend: Tensor | None = None,
    activate: bool = False,
) -> Tensor:
    """Return `silu((x / divisor * scale + shift) * factor + addend)`, with the channels, dimension `axis`, innermost.

    `scale` and `shift` are (batch or 1, channels). `factor` and `addend` are shaped as `x`. Channels are a multiple of
    LANES.
    """
    x = x if x[0].movedim(axis - 1, -1).is_contiguous() else layout.copy(x, axis)
    out, batch, channels = layout.empty(x.shape, axis), len(x), x.shape[axis]
    rows = [item if item is None else item.expand(batch, channels).contiguous() for item in (scale, shift)]
    whole = [item if item is None else layout.innermost(item, axis) for item in (factor, addend)]
    sizes = batch, x[0].numel() // channels, channels
    settings = DIVISORS.index(divisor), bits(epsilon), activate
    _normalise(threads_for(x), at(x), x.stride(0), *sizes, *settings, *map(at, (*rows, *whole, out)))
    return out


def normalise_directly(x: Tensor, axis: int, divisor: str = "none", epsilon: float = 0.0, **rest: Tensor) -> Tensor:
    """The same by ATen."""
    if divisor == "length":
        x = torch.nn.functional.normalize(x, dim=axis, eps=epsilon)
    elif divisor == "rms":
        x = x * (x.square().mean(axis, keepdim=True) + epsilon).rsqrt()
    for name, combine in (("scale", torch.mul), ("shift", torch.add), ("factor", torch.mul), ("addend", torch.add)):
        if (operand := rest.get(name)) is not None:
            x = combine(
                x, operand if name in ("factor", "addend") else operand[:, *[None] * (x.ndim - 2)].movedim(-1, axis)
            )
    return torch.nn.functional.silu(x) if rest.get("activate") else x


@Kernel
def _normalise(begin: int, end: int, context: int) -> None:
    threads, x, item_step, batch, pixels, channels, divisor, epsilon, activate = unpack(context, 0, 9)
    scale, shift, factor, addend, out = unpack(context, 9, 5)
    for row in range(batch * pixels * begin // threads, batch * pixels * end // threads):
        n, place = row // pixels, row * channels
        source, size = x + n * item_step + (row - n * pixels) * channels, 1.0
        if divisor:
            squares = splat(0)
            for c in range(source, source + channels, LANES):
                squares = fma(load(c), load(c), squares)
            size = math.sqrt(lane_sum(squares) if divisor == 1 else lane_sum(squares) / channels + unbits(epsilon))
            if divisor == 1 and size < unbits(epsilon):
                size = unbits(epsilon)
        inverse = splat(1 / size)
        for c in range(0, channels, LANES):
            prefetch(source + c + _AHEAD)
            value = load(source + c) * inverse
            if scale and shift:
                value = fma(value, load(scale + n * channels + c), load(shift + n * channels + c))
            elif scale:
                value = value * load(scale + n * channels + c)
            elif shift:
                value = value + load(shift + n * channels + c)
            if factor:
                value = value * load(factor + place + c)
            if addend:
                value = value + load(addend + place + c)
            store(out + place + c, silu(value) if activate else value)
