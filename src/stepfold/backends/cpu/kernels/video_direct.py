"""Have ATen compute part of a video's convolution: the tiles that Winograd's method would spoil, or a spot check's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stepfold.backends.cpu.kernels.clips import Clip, Frame
from stepfold.backends.cpu.kernels.simd import helper
from stepfold.backends.cpu.kernels.tiles import TAP_NOISE
from stepfold.backends.cpu.kernels.winograd import IN_SPACE, IN_TIME

# How a picture is continued beyond its edges.
EDGES = ("zeros", "replicate", "reflect")


def convolve_directly(
    pieces: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    frames: tuple[Frame, ...],
    stride: tuple[int, int],
    padding: tuple[int, int],
    edges: str,
    upsamples: bool,
    *box: range,
) -> Tensor:
    """Return a range of the result's frames, rows and columns."""
    strides, sources, inside = (*stride, stride[1]), [], []
    spans = zip(box, strides, (0, *padding), weight.shape[2:], strict=True)
    read = [range(span.start * step - pad, span[-1] * step - pad + size) for span, step, pad, size in spans]
    for span, size in zip(read[1:], pieces[0].shape[3:], strict=True):
        places = [source_of(i, size << upsamples, EDGES.index(edges)) for i in span]
        sources.append(torch.tensor(places, device="cpu") >> upsamples)
        inside.append(sources[-1] >= 0)
    found = [
        item and pieces[item[0]][:, :, item[1], sources[0][:, None], sources[1]]
        for item in map(frames.__getitem__, read[0])
    ]
    zeros = pieces[0].new_zeros(*pieces[0].shape[:2], *map(len, sources))
    x = torch.stack([zeros if item is None else item for item in found], 2)
    return F.conv3d(torch.where(inside[0][:, None] & inside[1], x, 0), weight, bias, strides)


def marked_boxes(marks: Tensor, clips: Sequence[Clip], tile: int, rows: int, columns: int) -> list[Any]:
    """Return an item of the batch, frames, rows and columns for each run of rows of tiles that have marks."""
    boxes, marked = [], marks.numpy() != 0
    for n, i in zip(*np.nonzero(marked.any(axis=(2, 3))), strict=True):
        clip, lines = clips[i], np.flatnonzero(marked[n, i].any(axis=1))
        for run in np.split(lines, np.flatnonzero(np.diff(lines) > 1) + 1):
            across = np.flatnonzero(marked[n, i, run].any(axis=0))
            spans = [range(x[0] * tile, min(size, (x[-1] + 1) * tile)) for x, size in ((run, rows), (across, columns))]
            boxes.append((int(n), range(clip.start + clip.low, clip.start + clip.high), *spans))
    return boxes


def restore_kernels(stored: Tensor, index: int, time: int) -> Tensor:
    """Undo `store_kernels`. The layer's own weight may be gone: it may have been merged, folded or widened."""
    along, across = (torch.from_numpy(scheme.taps).float() for scheme in (IN_TIME[time], IN_SPACE[index]))
    square = torch.kron(across, across)
    planes, points = (matrix.any(0).nonzero()[:, 0] for matrix in (along, square))
    taps = torch.einsum("tp,kq,pqoiw->owitk", along[:, planes], square[:, points], stored[planes[:, None], :, points])
    taps = torch.where(taps.abs() < TAP_NOISE * taps.abs().amax((3, 4), keepdim=True), 0, taps)
    return taps.flatten(0, 1).unflatten(3, (len(across), len(across)))


@helper
def source_of(place: int, size: int, edges: int) -> int:
    """Return the row or column that a padded picture has at a place, or -1 for zeros."""
    if 0 <= place < size:
        return place
    if edges == 2:
        place = -place if place < 0 else 2 * size - 2 - place
    return min(max(place, 0), size - 1) if edges else -1
