"""A few thousand values from each step of one request: of its sample, and of each guidance branch's result."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepfold.lossy.bands import probe_for, spectrum_of
from stepfold.lossy.quality import positions, sketch

# Values kept from each tensor, and at most from each series of them.
_VALUES, _SERIES_VALUES = 2048, 2**19
# A sampler's step reads the samples and results of up to this many steps.
MEMORY = 3


class _Rows:
    """Unless it is `whole`, it forgets what only a search needs."""

    def __init__(self, steps: int, copies: int, whole: bool) -> None:
        self.copies, self._whole = copies, whole  # of the sample in a guidance batch
        self._size = min(_VALUES, _SERIES_VALUES // steps)
        self.step = -1  # the latest that it has reached
        self.samples: dict[int, np.ndarray] = {}  # None are kept if the results do not line up with them.
        self.given = defaultdict[int, list[np.ndarray]](list)  # what each branch's call returned
        self.computed = defaultdict[int, list[np.ndarray]](list)  # what the model gave for it, at the steps that ran

    def add_sample(self, step: int, sample: Tensor, outputs: Sequence[Tensor]) -> None:
        self.step = step
        if pair := overlap(sample, outputs):
            self.samples[step] = self._read(pair[0])[0]

    def add_result(self, sample: Tensor, given: Sequence[Tensor], computed: Sequence[Tensor] | None) -> None:
        rows = self._branches(sample, given)
        self.given[self.step] += rows
        if computed is not None:
            self.computed[self.step] += rows if computed is given else self._branches(sample, computed)
        for series in () if self._whole else (self.samples, self.given, self.computed):
            if len(series) > MEMORY + 1:
                del series[min(series)]

    def _branches(self, sample: Tensor, outputs: Sequence[Tensor]) -> list[np.ndarray]:
        pair = overlap(sample, outputs)
        return self._read(pair[1]) if pair else [sketch(outputs, self._size).numpy()]

    def _read(self, tensor: Tensor) -> list[np.ndarray]:
        """Return a row for each copy."""
        return list(self._some_of(tensor).to("cpu", torch.float32).numpy())

    def _some_of(self, tensor: Tensor) -> Tensor:
        rows = tensor.reshape(self.copies, -1)
        size = rows.shape[1]
        return rows[:, positions(size, self._size / size).to(rows.device)] if size > self._size else rows


class Spectra(_Rows):
    """The same from each part of the spectrum."""

    def _read(self, tensor: Tensor) -> list[np.ndarray]:
        self.probe = probe_for(spectrum_of(tensor), len(tensor) // self.copies, self._size)
        return list(map(self.probe.read, tensor.chunk(self.copies)))


class Trace(_Rows):
    def __init__(self, steps: int, copies: int, whole: bool) -> None:
        super().__init__(steps, copies, whole)
        self.spectra = Spectra(steps, copies, whole) if whole else None
        self.settings: list[float] = []  # the floats that its first calls were given
        self.tally = np.zeros(0)  # see `Sampler.judge`
        self.verdict: str | None = None  # why the request no longer follows the plan
        self.stopped = False  # by that, or by another stage's
        self.corrected_until = 0  # the step before which a stopped request still gets the plan's corrections

    def add_sample(self, step: int, sample: Tensor, outputs: Sequence[Tensor]) -> None:
        super().add_sample(step, sample, outputs)
        if self.spectra:
            self.spectra.add_sample(step, sample, outputs)

    def add_result(self, sample: Tensor, given: Sequence[Tensor], computed: Sequence[Tensor] | None) -> None:
        super().add_result(sample, given, computed)
        if self.spectra and self.samples:
            self.spectra.add_result(sample, given, computed)


def overlap(sample: Tensor, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    """Return views of a sample and of its result, without the further channels of either: a mask, or a variance."""
    # diffusers' results hold their one tensor twice.
    if len(set(map(id, outputs))) != 1 or (result := outputs[0]).ndim != sample.ndim:
        return None
    if sample.shape == result.shape:
        return sample, result
    axes = [i for i, sizes in enumerate(zip(sample.shape, result.shape, strict=True)) if sizes[0] != sizes[1]]
    if axes[1:] or axes == [0]:
        return None
    size = min(sample.shape[axes[0]], result.shape[axes[0]])
    return sample.narrow(axes[0], 0, size), result.narrow(axes[0], 0, size)


def copies_in(sample: Tensor) -> int:
    """Count the guidance branches in a batch."""
    counts = (count for count in (4, 3, 2) if sample.ndim and len(sample) % count == 0)
    return next((n for n in counts if all(sample.chunk(n)[0].equal(piece) for piece in sample.chunk(n)[1:])), 1)
