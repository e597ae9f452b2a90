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

from stepfold.lossy.sampler import solve

# Values kept from each tensor of a series.
SKETCH = 8192
# Earlier values are nearly parallel. Without this, their weights would amplify the errors of earlier forecasts.
_RIDGE = 1e-5
_TINY = 1e-30
_LONGEST_GAP = 40


class Series:
    def __init__(self, steps: int) -> None:
        self.steps, self.gram = steps, np.zeros((steps, steps))

    def add(self, values: Sequence[Tensor]) -> None:
        """Take one branch of one request."""
        rows = torch.stack(list(values)).double().nan_to_num(0, 0, 0)
        self.gram += (rows @ rows.T).numpy()


@dataclass
class Forecaster:
    series: Series
    depth: int

    def fit(self, step: int, earlier: Sequence[int]) -> tuple[np.ndarray, float]:
        """Return the weights for a step and their relative error, given the latest computed steps, latest first."""
        gram = self.series.gram[np.ix_([*earlier, step], [*earlier, step])]
        weights = solve(gram[:-1, :-1], gram[:-1, -1], _RIDGE)
        miss = np.append(weights, -1)
        return weights, float(np.sqrt(max(miss @ gram @ miss, 0) / (gram[-1, -1] + _TINY)))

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
