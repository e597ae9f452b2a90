"""The quality of a request's output, and how far a few samples can vouch for the rest."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfold.base.accuracy import arrays_in, psnr, relative_error

# Enough values to know a mean squared error to a hundredth of a dB, whatever the size of a video.
_KEPT_VALUES = 2**20
# The share of unseen samples that the bound aims to leave above the floor, as a normal quantile: 95%.
_QUANTILE = 1.645
# A sample this far above the floor says nothing more about those near it.
AMPLE = 20


@dataclass
class Item:
    """A picture, or one other array of a request's output."""

    values: Tensor
    peak: float | None  # None stands for the range of the values
    is_picture: bool


def items_in(output: Any) -> list[Item]:
    items = []
    for array in arrays_in(output):
        in_bytes, is_batch = array.dtype is torch.uint8, array.ndim >= 4
        in_unit_range = is_batch and array.is_floating_point() and bool(((array >= 0) & (array <= 1)).all())
        peak = 255.0 if in_bytes else 1.0 if in_unit_range else None
        pieces = array.unbind() if is_batch else [array]
        items += [Item(sketch([x], _KEPT_VALUES), peak, in_bytes or is_batch) for x in pieces if x.numel()]
    return items


def compare(actual: Sequence[Item], expected: Sequence[Item]) -> tuple[list[float], float]:
    """Return a PSNR for each picture and one for the worst of the other arrays, and the worst relative error."""
    if [item.values.shape for item in actual] != [item.values.shape for item in expected]:
        return [-math.inf], math.inf
    pairs = list(zip(actual, expected, strict=True))
    pictures = [psnr(a.values, b.values, b.peak) for a, b in pairs if b.is_picture]
    others = [psnr(a.values, b.values) for a, b in pairs if not b.is_picture]
    return pictures + sorted(others)[:1], max(relative_error(a.values, b.values) for a, b in pairs)


def holds(scores: Sequence[float], floor: float) -> bool:
    return len(scores) >= 2 and margin(scores, floor) >= 0


def margin(scores: Sequence[float], floor: float, fitted: Sequence[float] = ()) -> float:
    """Return how far above the floor all the scores are, and Student's prediction bound for one more sample too.

    The scores of samples that a plan was `fitted` to add to what is known of the spread, but cannot raise the mean.
    """
    capped = [min(score, floor + AMPLE) for score in (*scores, *fitted)]
    if len(capped) < 2 or min(capped) == -math.inf:
        return min(capped) - floor
    z, freedom = _QUANTILE, len(capped) - 1
    # Abramowitz and Stegun's 26.7.5
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    mean = min(statistics.fmean(capped), statistics.fmean(capped[: len(scores)]))
    return min(*capped, mean - t * statistics.stdev(capped) * math.sqrt(1 + 1 / len(capped))) - floor


def sketch(tensors: Sequence[Tensor], limit: int) -> Tensor:
    """Return about `limit` of the values, in fp32 on the CPU. Tensors of the same sizes give the same positions."""
    share = limit / max(1, sum(tensor.numel() for tensor in tensors))
    pieces = [x.flatten() if share >= 1 else x.flatten()[positions(x.numel(), share)] for x in tensors]
    return torch.cat([piece.float().cpu() for piece in pieces])


@lru_cache(maxsize=64)
def positions(size: int, share: float) -> Tensor:
    """NumPy draws them, since a draw of torch's would become noise in a recording."""
    return torch.from_numpy(np.random.default_rng(0).integers(size, size=math.ceil(size * share)))
