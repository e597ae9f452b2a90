"""A `cat` whose pieces are written straight into its result."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepfold.backends.cuda.kernels import rows


@dataclass(eq=False)
class _Whole:
    shape: tuple[int, ...]
    axis: int
    dtype: torch.dtype
    device: torch.device
    tensor: Tensor | None = None

    def allocate(self, order: Sequence[int]) -> Tensor:
        """The first writer chooses the order of the dimensions in memory."""
        if self.tensor is None:
            self.tensor = torch.empty_permuted(self.shape, list(order), dtype=self.dtype, device=self.device)
        return self.tensor


@dataclass(eq=False)
class Place:
    """Where one piece goes. A writer that takes it must fill it; one that cannot leaves its result to be copied."""

    whole: _Whole
    start: int
    length: int
    taken: bool = False

    def __call__(self, order: Sequence[int]) -> Tensor:
        self.taken = True
        return self.whole.allocate(order).narrow(self.whole.axis, self.start, self.length)

    def matrix(self, columns: int, gaps: bool) -> Tensor | None:
        """Take it as rows that start at multiples of 16 bytes, if it is such. `gaps` allows room between them."""
        whole = self.whole.allocate(range(len(self.whole.shape)))
        part = whole.narrow(self.whole.axis, self.start, self.length)
        if part.is_contiguous():
            matrix = part.view(-1, columns)
        elif gaps and whole.is_contiguous() and self.whole.axis == whole.ndim - 1 and self.length == columns:
            matrix = whole.view(-1, whole.shape[-1]).narrow(1, self.start, columns)
        else:
            return None
        self.taken = int(matrix.storage_offset()) % 8 == matrix.stride(0) % 8 == 0
        return matrix if self.taken else None


def make_places(
    shape: Sequence[int], axis: int, lengths: Sequence[int], dtype: torch.dtype, device: torch.device, *_: Tensor
) -> list[Place]:
    """Graph operation. It is given the graph's inputs, so that every set of those gets a result of its own."""
    whole = _Whole(tuple(shape), axis, dtype, device)
    return [Place(whole, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


def join(places: Sequence[Place], pieces: Sequence[Tensor]) -> Tensor:
    """Graph operation: copy the pieces that are not yet in their places, and return the whole."""
    order = range(pieces[0].ndim)
    for place, piece in zip(places, pieces, strict=True):
        if not place.taken:
            rows.apply(("y0 = x0",), [piece], [place(order)], piece.shape)
    return places[0].whole.allocate(order)
