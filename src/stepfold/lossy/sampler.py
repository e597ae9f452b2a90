"""Learn from a stage's calls what the code round it does with the results, and notice when that changes.

Nearly every sampler makes the next sample as a weighted sum of recent samples and guided results, and perhaps noise. A
guided result is the first branch's, plus a multiple of each other branch's difference from it: the *guidance*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from stepfold.lossy.traces import MEMORY, Trace

# For each step, the results that the sampler does not clip: those within a width of a multiple of the sample.
Bounds = Sequence[Sequence[float]]

SAMPLER, GUIDANCE = "the sampler differs", "the guidance differs"
# Smaller differences do no harm: in a step, as a share of its move; in the guidance, as a share of it.
_SLIGHT_MOVE, _SLIGHT_GUIDANCE = 2e-3, 0.03
_SELDOM, _TINY = 0.1, 1e-30


def moments(trace: Trace, step: int, bounds: Bounds, memory: int = MEMORY) -> np.ndarray:
    """Return the mean products of the next sample and, for each recent step, the sample, the result and differences."""
    sample, after, (first, *others) = trace.samples[step], trace.samples[step + 1], trace.given[step]
    rows = np.zeros((1 + memory * (2 + len(others)), len(sample)))
    rows[0] = after
    for block, past in zip(rows[1:].reshape(memory, -1, len(sample)), range(step, -1, -1), strict=False):
        block[0], block[1:] = trace.samples[past], trace.given[past]
        block[2:] -= block[1]
    counted = after != sample  # The rest is a picture to edit, or has moved by less than its rounding.
    if bounds:
        counted &= abs(first - bounds[step][0] * sample) <= 1.001 * bounds[step][1]
    rows *= counted
    return products_of(rows) / max(1, int(np.count_nonzero(counted)))


def products_of(rows: np.ndarray) -> np.ndarray:
    """NumPy's own product starts threads, which then spin on the cores that the next step needs."""
    tensor = torch.from_numpy(rows)
    return (tensor @ tensor.T).numpy()


def solve(products: np.ndarray, target: np.ndarray, ridge: float | np.ndarray = 1e-11) -> np.ndarray:
    """Solve normal equations, or a stack of them, with a ridge that is relative to each term's size."""
    damping = (ridge * np.einsum("...ii->...i", products) + _TINY)[..., None] * np.eye(products.shape[-1])
    columns = np.array(target[..., None], ndmin=products.ndim)  # With one axis fewer, NumPy 1 takes them for vectors.
    return np.linalg.solve(products + damping, columns)[..., 0]


def identify(products: np.ndarray, branches: int) -> tuple[np.ndarray, np.ndarray]:
    """From the moments of each request and step, return each step's weights and each request's guidance."""
    memory = (products.shape[-1] - 1) // (1 + branches)
    products, guidance = np.nan_to_num(products, posinf=0, neginf=0), np.zeros((len(products), branches - 1))
    for _ in range(30 if branches > 1 else 1):
        mixing = np.zeros((len(products), products.shape[-1], 1 + 2 * memory))
        mixing[:, 0, 0] = 1
        for past in range(memory):
            row = 1 + past * (1 + branches)
            mixing[:, row, 1 + 2 * past] = mixing[:, row + 1, 2 + 2 * past] = 1
            mixing[:, row + 2 : row + 1 + branches, 2 + 2 * past] = guidance
        pooled = (mixing.transpose(0, 2, 1)[:, None] @ products @ mixing[:, None]).sum(0)
        weights = solve(pooled[:, 1:, 1:], pooled[:, 1:, 0])
        forms = np.stack([_form(row, branches) for row in weights])
        sums = (forms @ products @ forms.transpose(0, 2, 1)).sum(1)
        guidance = solve(sums[:, 1:, 1:], sums[:, 1:, 0])
    return weights, guidance


def _form(weights: Sequence[float], branches: int) -> np.ndarray:
    """Return the sums that give what the first branch leaves unexplained, and what each difference could explain."""
    pairs = np.reshape(weights, (-1, 2))
    form = np.zeros((branches, len(pairs), 1 + branches))
    form[0, :, :2] = -pairs
    for branch in range(1, branches):
        form[branch, :, 1 + branch] = pairs[:, 1]
    return np.hstack([np.eye(branches, 1), form.reshape(branches, -1)])


def is_regular(traces: Sequence[Trace], steps: int) -> bool:
    """Tell whether every step of these requests has a sample and the same number of branches."""
    counts = {len(trace.given.get(step, ())) for trace in traces for step in range(steps)}
    return len(counts) == 1 and all(len(trace.samples) == steps for trace in traces)


def mostly_within(traces: Sequence[Trace], bounds: Bounds) -> bool:
    """Tell whether these requests' results keep to the bounds, so that forecasts should too."""
    outside = [
        np.mean(abs(trace.given[step][0] - slope * trace.samples[step]) > width)
        for trace in traces
        for step, (slope, width) in enumerate(bounds)
        if step in trace.samples
    ]
    return bool(outside) and bool(np.mean(outside) < _SELDOM)


@dataclass(frozen=True)
class Sampler:
    """What a search's requests had in common. Its fields are JSON data."""

    weights: Sequence[Sequence[float]]
    unexplained: Sequence[Sequence[float]]  # for each step, the least and the most that the weights may miss by
    guidance: Sequence[Sequence[float]]  # the least and the most, for each branch but the first
    doubt: Sequence[Sequence[float]]  # for each step, how far off the estimate of those may still be

    @classmethod
    def learn(cls, traces: Sequence[Trace], looks: Sequence[bool], bounds: Bounds) -> "Sampler":
        """It `looks` at some steps only."""
        steps, branches = len(looks), len(traces[0].given[0])
        products = np.array([[moments(trace, step, bounds) for step in range(steps - 1)] for trace in traces])
        weights, guidance = identify(products, branches)
        forms = np.stack([_form(row, branches) for row in weights])
        sums = forms @ products @ forms.transpose(0, 2, 1)
        so_far = (sums * np.array(looks[1:])[:, None, None]).cumsum(1)
        estimates = solve(so_far[..., 1:, 1:], so_far[..., 1:, 0])
        misses = _unexplained(sums, estimates)
        moves = np.sqrt(abs(products[..., 0, 0] - 2 * products[..., 0, 1] + products[..., 1, 1]).mean(0))
        slack = 2 * np.ptp(misses, axis=0) + 0.1 * misses.max(0) + _SLIGHT_MOVE * moves
        doubt = 3 * abs(estimates - guidance[:, None]).max(0) + _SLIGHT_GUIDANCE * (1 + abs(guidance).min(0))
        ranges = (
            np.stack([misses.min(0) - slack, misses.max(0) + slack], 1),
            np.stack([guidance.min(0), guidance.max(0)]),
        )
        return cls(weights.tolist(), ranges[0].tolist(), ranges[1].tolist(), doubt.tolist())

    @cached_property
    def _forms(self) -> list[np.ndarray]:
        return [_form(row, 1 + len(self.guidance[0])) for row in self.weights]

    def judge(self, trace: Trace, bounds: Bounds) -> str | None:
        """Say what is new in the way that a request has reached its latest step."""
        step, branches = trace.step - 1, 1 + len(self.guidance[0])
        if len(trace.given[step]) != branches:
            return GUIDANCE
        form = self._forms[step]
        sums = form @ moments(trace, step, bounds) @ form.T
        trace.tally = trace.tally + sums if step else sums
        estimate = solve(trace.tally[1:, 1:], trace.tally[1:, 0]) if branches > 1 else np.zeros(0)
        if not self.unexplained[step][0] <= _unexplained(sums, estimate) <= self.unexplained[step][1]:
            return SAMPLER
        limits = zip(estimate, *self.guidance, self.doubt[step], strict=True)
        return None if all(low - doubt <= value <= high + doubt for value, low, high, doubt in limits) else GUIDANCE


def _unexplained(sums: np.ndarray, guidance: np.ndarray) -> np.ndarray:
    signs = np.concatenate([np.ones((*guidance.shape[:-1], 1)), -guidance], -1)
    return np.sqrt(abs(signs[..., None, :] @ sums @ signs[..., None]))[..., 0, 0]
