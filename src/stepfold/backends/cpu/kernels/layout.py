"""Keep a tensor's channels innermost in memory, as the convolutions want them, whichever dimension they are."""

from collections.abc import Sequence

from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.launch import Kernel, at, threads_for, unpack
from stepfold.backends.cpu.kernels.simd import LANES, transpose

# Rows that are transposed together, so that whole runs of cache lines are read and written.
_RUN = 256
# A result may be kept as a frame cache, so it must not tie up a much larger block.
_SLACK = 1.25


def empty(shape: Sequence[int], axis: int) -> Tensor:
    return buffers.empty((*shape[:axis], *shape[axis + 1 :], shape[axis]), (), _SLACK).movedim(-1, axis)


def copy(x: Tensor, axis: int) -> Tensor:
    """Return a dense copy with this dimension innermost."""
    out = empty(x.shape, axis)
    if axis == 1 and x.ndim > 2 and x.shape[1] % LANES == 0 and x[0, 0].is_contiguous() and x[0, 0].numel() >= LANES:
        _transpose(threads_for(x), at(x), *x.stride()[:2], *x.shape[:2], x[0, 0].numel(), at(out))
        return out
    return out.copy_(x)


def innermost(x: Tensor, axis: int) -> Tensor:
    """Return a dense tensor with this dimension innermost. It is a copy only if need be."""
    return x if x.movedim(axis, -1).is_contiguous() else copy(x, axis)


def dense_frames(x: Tensor) -> Tensor:
    """Return a (batch, channels, frames, height, width) tensor each of whose frames is dense and channels-last."""
    return x if x[0, :, 0].permute(1, 2, 0).is_contiguous() else copy(x, 1)


def stack(parts: Sequence[Tensor], dim: int, axis: int) -> Tensor:
    """Stack along `dim`, with the result's dimension `axis` innermost."""
    out = empty((*parts[0].shape[:dim], len(parts), *parts[0].shape[dim:]), axis)
    for place, part in zip(out.unbind(dim), parts, strict=True):
        place.copy_(part)
    return out


def repeat(x: Tensor, dim: int, times: int, interleave: bool, axis: int) -> Tensor:
    """Repeat the whole of `dim`, or each of its items in turn, with the result's dimension `axis` innermost."""
    out = empty((*x.shape[:dim], x.shape[dim] * times, *x.shape[dim + 1 :]), axis)
    out.unflatten(dim, (-1, times) if interleave else (times, -1)).copy_(x.unsqueeze(dim + interleave))
    return out


@Kernel
def _transpose(begin: int, end: int, context: int) -> None:
    threads, x, item_step, channel_step, batch, channels, pixels, out = unpack(context, 0, 8)
    runs = (pixels + _RUN - 1) // _RUN
    for item in range(batch * runs * begin // threads, batch * runs * end // threads):
        n, first = item // runs, item % runs * _RUN
        for c in range(0, channels, LANES):
            for start in range(first, min(first + _RUN, pixels), LANES):
                pixel = min(start, pixels - LANES)  # The last square overlaps the one before.
                source = x + n * item_step + c * channel_step + pixel
                transpose(source, channel_step, out + (n * pixels + pixel) * channels + c, channels)
