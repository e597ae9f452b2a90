"""A sample's cosine spectrum, in bands of like strength.

A model settles a picture's strong, coarse parts early and its fine parts late, so no one set of weights forecasts both.
"""

import math
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from stepfold.base.torch_private import without_autocast

# A longer axis, such as a picture's tokens, is taken as two.
_LONGEST_AXIS = 256
_MOST_CELLS, _MOST_BANDS = 1024, 20
# Neighbouring bands differ in power by this natural logarithm.
_WIDTH = 0.8


class Spectrum:
    """Transforms each item of a batch along all its axes. A *cell* is the coefficients of like frequencies."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._sizes = [part for size in shape[1:] for part in _factors(size) if part > 1]
        self._cosines = [_cosines(size).to(device) if size <= _LONGEST_AXIS else None for size in self._sizes]

    def forward(self, tensor: Tensor) -> Tensor:
        """Return a row for each item."""
        rows = tensor.float()
        for size, cosines in zip(self._sizes, self._cosines, strict=True):  # Each turn moves the first axis last.
            rows = rows.reshape(len(tensor), size, -1).mT
            rows = rows if cosines is None else rows @ cosines.T
        return rows.reshape(len(tensor), -1)

    def inverse(self, rows: Tensor) -> Tensor:
        count = len(rows)
        for size, cosines in zip(self._sizes, self._cosines, strict=True):
            rows = rows.reshape(count, size, -1).mT
            rows = rows if cosines is None else rows @ cosines
        return rows.reshape(count, *self._shape[1:])

    @cached_property
    def cells(self) -> Tensor:
        """Each coefficient's, on the CPU. They span half an octave, or as much more as keeps them few."""
        fineness = 2.0
        while True:
            cells = torch.zeros((), dtype=torch.int64, device="cpu")
            for size in self._sizes:
                octaves = np.unique((fineness * np.log2(np.arange(size) + 1)).round(), return_inverse=True)[1]
                cells = cells[..., None] * int(octaves[-1] + 1) + torch.from_numpy(octaves)
            if cells.max() < _MOST_CELLS:
                return cells.flatten()
            fineness *= 0.8


class Probe:
    """About `limit` of a batch's coefficients, from every cell. Each is scaled to stand for those that are left out."""

    def __init__(self, spectrum: Spectrum, items: int, limit: int) -> None:
        cells = np.tile(spectrum.cells.numpy(), items)
        sizes = np.bincount(cells)
        totals = np.minimum(sizes, np.arange(1, limit + 1)[:, None]).sum(1)
        taken = np.minimum(sizes, max(1, int((totals <= limit).sum())))
        order = np.random.default_rng(0).permutation(len(cells))
        order = order[cells[order].argsort(kind="stable")]
        places = order[np.arange(len(cells)) - np.repeat(sizes.cumsum() - sizes, sizes) < np.repeat(taken, sizes)]
        self._spectrum, self._places, self.cells = spectrum, torch.from_numpy(places), cells[places]
        self.scales = np.sqrt(sizes / taken, dtype=np.float32)[self.cells]

    def read(self, tensor: Tensor) -> np.ndarray:
        with without_autocast():
            values: np.ndarray = self._spectrum.forward(tensor).flatten()[self._places].cpu().numpy()
        return values * self.scales


def spectrum_of(tensor: Tensor) -> Spectrum:
    return _spectrum((1, *tensor.shape[1:]), tensor.device)


_spectrum = lru_cache(maxsize=4)(Spectrum)
probe_for = lru_cache(maxsize=4)(Probe)


def find_bands(cells: np.ndarray, values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return each cell's band, strongest first, from the values that probes have read in finished samples."""
    power = np.log(np.bincount(cells, values**2) / np.bincount(cells, scales**2) + 1e-30)
    bands = np.minimum(np.ceil((power.max() - power) / _WIDTH), _MOST_BANDS - 1)
    return np.unique(bands, return_inverse=True)[1]


def _factors(size: int) -> list[int]:
    """A long side that is prime stays whole, and is not transformed."""
    if size <= _LONGEST_AXIS:
        return [size]
    inner = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    return [size] if inner == 1 else [*_factors(size // inner), *_factors(inner)]


def _cosines(size: int) -> Tensor:
    """The orthonormal DCT-II, with a row for each frequency."""
    rows = np.cos(np.pi * np.arange(size)[:, None] * (np.arange(size) + 0.5) / size)
    return torch.from_numpy(rows / np.linalg.norm(rows, axis=1, keepdims=True)).float()
