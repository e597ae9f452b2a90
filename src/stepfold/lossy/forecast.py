"""Forecast a series of tensors from its earlier values, and choose the steps that are worth computing.

A forecast is a weighted sum, fitted for each step by least squares over a few requests. Plain reuse and polynomial
extrapolation are two of the sums that it can find. Every fit, and its error, follows from one Gram matrix, so trying a
schedule costs no model call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

# Values kept from each tensor of a series.
SKETCH = 8192
# Earlier values are nearly parallel. Without this, their weights would amplify the errors of earlier forecasts.
_RIDGE = 1e-5
_TINY = 1e-30
_LONGEST_GAP = 40


class Series:
    def __init__(self, steps: int) -> None:
        self.steps, self.has_samples = steps, True
        self.gram = np.zeros((2 * steps, 2 * steps))  # of the values at each step, then of the samples

    def add(self, values: Sequence[Tensor], samples: Sequence[Tensor] | None) -> None:
        """Take one branch of one request. Samples help only if they line up with the values."""
        rows = torch.stack([*values, *(samples or ())]).double().nan_to_num(0, 0, 0)
        self.gram[: len(rows), : len(rows)] += (rows @ rows.T).numpy()
        self.has_samples &= samples is not None


@dataclass
class Forecaster:
    series: Series
    depth: int

    def fit(self, step: int, earlier: Sequence[int]) -> tuple[np.ndarray, float]:
        """Return the weights for a step and their relative error, given the latest computed steps, latest first.

        The weights are for those steps' values and then, if there are samples, for theirs and for this step's own.
        """
        count, steps = self.series.steps, np.array([*earlier, step])
        terms = np.concatenate([steps, count + steps]) if self.series.has_samples else steps
        gram, basis = self.series.gram[np.ix_(terms, terms)], np.eye(len(steps), len(terms))
        if self.series.has_samples:
            # Predicted noise is mostly the sample itself, so forecast only the rest. Free weights on the samples would
            # fit better, by reading skipped results out of them, and then diverge once those results are forecasts.
            basis[:, len(steps) :] = -np.diag(gram.diagonal(len(steps)) / (gram.diagonal()[len(steps) :] + _TINY))
        products = basis @ gram @ basis.T
        inner = products[:-1, :-1]
        weights = np.linalg.solve(inner + np.diag(_RIDGE * inner.diagonal() + _TINY), products[:-1, -1])
        miss = np.append(weights, -1) @ basis
        error = np.sqrt(max(miss @ gram @ miss, 0) / (self.series.gram[step, step] + _TINY))
        return np.delete(miss, len(earlier)), float(error)

    def along(self, computed: Sequence[bool]) -> dict[int, tuple[np.ndarray, float]]:
        """Fit each step that is not computed."""
        earlier: list[int] = []
        fits = {}
        for step, is_computed in enumerate(computed):
            if is_computed:
                earlier = [step, *earlier][: self.depth]
            else:
                fits[step] = self.fit(step, earlier)
        return fits

    def schedules(self, importance: np.ndarray) -> list[list[bool]]:
        """For each number of computed steps, fewest first, return the schedule with the least weighted error."""
        count = self.series.steps
        longest = len(self._errors[0])
        costs = np.full((count, longest + 1), np.inf)  # from a computed step to the next, by their distance
        for start, row in enumerate(self._errors):
            for gap, errors in enumerate(row, 1):
                costs[start, gap] = errors @ importance[start + 1 : start + gap]
        best, gaps, found = np.array([0, *[np.inf] * count]), [], []
        for _ in range(count - 1):
            options = np.full((longest + 1, count + 1), np.inf)
            for gap in range(1, longest + 1):
                options[gap, gap:] = (best[:count] + costs[:, gap])[: count + 1 - gap]
            best = options.min(0)
            gaps.append(options.argmin(0))
            if np.isfinite(best[count]):
                computed, step = [False] * count, count
                for choices in reversed(gaps):
                    step -= choices[step]
                    computed[step] = True
                found.append(computed)
        return found

    @cached_property
    def _errors(self) -> list[list[np.ndarray]]:
        """The errors inside each gap, as if the gaps before it had been as long."""
        count = self.series.steps
        longest = min(_LONGEST_GAP, max(8, count // 4))

        def inside(start: int, gap: int) -> np.ndarray:
            earlier = sorted({max(0, start - i * gap) for i in range(self.depth)}, reverse=True)
            # A long gap's errors change smoothly, so a few of them stand for the rest.
            known = np.unique(np.linspace(start + 1, start + gap - 1, min(gap - 1, 5)).astype(int))
            errors = [self.fit(int(step), earlier)[1] for step in known]
            return np.interp(range(start + 1, start + gap), known, errors) if errors else np.zeros(0)

        return [[inside(start, gap) for gap in range(1, min(longest, count - start) + 1)] for start in range(count)]
