"""Fit a schedule's forecasts to the final output, as a learned solver does.

A full step shows how wrong the forecasts before it were. So each result up to the next full step also gets a
*correction*, which steers the sample back to where the exact request had it. Both are sums of the latest full steps'
results and samples. They are fitted by least squares, step by step, in a simulation that needs no model: it starts from
requests that really ran, and follows each change through the sampler's first-order weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stepfold.lossy.recipe import DEPTH, SKIP
from stepfold.lossy.sampler import Bounds, identify, moments, solve
from stepfold.lossy.traces import Trace

_RIDGE = 1e-7
# A step whose result has less weight than this share of the usual one is not steered hard.
_WEAK = 0.15
# The simulated steps that choosing one schedule may take.
_EFFORT = 12_000


@dataclass
class _Path:
    """Requests laid end to end, in a row for each step. The last sample is beyond the stage's sight, and inferred."""

    samples: np.ndarray
    given: np.ndarray
    computed: np.ndarray


@dataclass
class Fit:
    """Weights for each step: of the latest results, latest first, then of their samples, then of the step's own."""

    forecasts: list[Sequence[float]] = field(default_factory=list)
    corrections: list[Sequence[float]] = field(default_factory=list)
    error: float = 0.0  # of the last sample, in the simulation


class Steering:
    def __init__(self, steps: int, bounds: Bounds) -> None:
        self._steps, self._bounds, self.strength = steps, bounds, 1.0  # of the corrections
        # How much the rest of a result changes with an error in its sample: in step with that, and otherwise
        self._responses, self._echoes = np.zeros((2, steps))

    def aim_at(self, exact: Sequence[Trace]) -> None:
        """Take the requests to fit to. This comes first."""
        steps, bounds = self._steps, self._bounds
        products = np.array([[moments(trace, step, bounds, 1) for step in range(steps - 1)] for trace in exact])
        weights, self._guidance = identify(products, len(exact[0].given[0]))
        self._keep, self._push = np.vstack([weights, weights[-1:]]).T  # the weights of the sample and of the result
        self._exact = path = self._path(exact)
        # Predicted noise is mostly the sample itself, so only the rest is forecast.
        self._share = (path.given * path.samples[:-1]).sum(1) / np.maximum((path.samples[:-1] ** 2).sum(1), 1e-30)
        # The same geometry in fewer dimensions
        short = np.linalg.qr(np.vstack([path.samples, path.given]).T, mode="r").T
        self._short = _Path(short[: steps + 1], short[steps + 1 :], short[steps + 1 :])

    def fit(self, computed: Sequence[bool], tried: Sequence[Trace] = ()) -> Fit:
        """`tried` are the exact requests again, under an earlier fit for these steps."""
        return self._simulate(computed, self._exact, self._path(tried) if tried else self._exact, None)

    def learn_from(self, tried: Sequence[Trace]) -> None:
        """See what errors in the sample have done to the model's results."""
        path, steps = self._path(tried), sorted(tried[0].computed)[1:]
        errors = (path.samples - self._exact.samples)[steps]
        changes = (path.computed - self._exact.given)[steps] - self._share[steps, None] * errors
        sizes = np.linalg.norm(errors, axis=1)
        if not (steps and (known := sizes > 1e-2 * sizes.mean()).any()):
            return
        errors, changes, places = (
            errors[known] / sizes[known, None],
            changes[known] / sizes[known, None],
            np.array(steps)[known],
        )
        along = (changes * errors).sum(1)
        across = np.linalg.norm(changes - along[:, None] * errors, axis=1)
        self._responses, self._echoes = (np.interp(range(self._steps), places, item) for item in (along, across))

    def schedule(self, count: int) -> list[bool]:
        """Place so many full steps: start from even gaps, and move one step at a time while that helps."""
        steps = self._steps
        places = [i * steps // count for i in range(count)]

        def flags(chosen: Sequence[int]) -> list[bool]:
            return np.isin(range(steps), chosen).tolist()

        def error(chosen: Sequence[int]) -> float:
            return self._simulate(flags(chosen), self._short, self._short, self._echoes).error

        if not self._echoes.any():  # With nothing to fear from errors, it would put all the steps late.
            return flags(places)
        best, effort, stride = error(places), _EFFORT, max(1, steps // count // 2)
        while stride and effort > 0:
            before = best
            for i, move in [(i, move) for i in range(1, count) for move in (stride, -stride)]:
                moved = [*places[:i], places[i] + move, *places[i + 1 :]]
                if effort > 0 and places[i - 1] < moved[i] < [*places, steps][i + 1]:
                    effort -= steps
                    best, places = min((best, places), (error(moved), moved))
            stride //= 1 if best < 0.99 * before else 2
        return flags(places)

    def _path(self, traces: Sequence[Trace]) -> _Path:
        def guided(branches: Sequence[np.ndarray], guidance: np.ndarray) -> np.ndarray:
            return np.array([1 - guidance.sum(), *guidance]) @ np.array(branches)

        def series(name: str) -> np.ndarray:
            pairs = list(zip(traces, self._guidance, strict=True))
            rows = (
                [guided(getattr(trace, name).get(step) or trace.given[step], guidance) for trace, guidance in pairs]
                for step in range(self._steps)
            )
            return np.nan_to_num(np.array(list(map(np.concatenate, rows))), posinf=0, neginf=0)

        samples = [np.concatenate([trace.samples[step] for trace in traces]) for step in range(self._steps)]
        given = series("given")
        samples.append(self._keep[-1] * samples[-1] + self._push[-1] * given[-1])
        return _Path(np.nan_to_num(np.array(samples, float), posinf=0, neginf=0), given, series("computed"))

    def _simulate(self, computed: Sequence[bool], exact: _Path, ran: _Path, echoes: np.ndarray | None) -> Fit:
        """With `echoes`, an error in a full step's sample puts another into its result, in a direction of its own."""
        full = np.flatnonzero(computed)
        width = exact.samples.shape[1]
        extra = np.zeros(len(full) if echoes is not None else 0)
        fit, sample, history = Fit(), np.append(exact.samples[0], extra), list[tuple[np.ndarray, np.ndarray, float]]()
        damping = (_WEAK * np.median(abs(self._push))) ** 2 + 1e-30
        for number, (start, stop) in enumerate(zip(full, [*full[1:], self._steps], strict=True)):
            rest = self._responses[start] * sample
            rest[:width] += ran.computed[start] - (self._share[start] + self._responses[start]) * ran.samples[start]
            if echoes is not None:
                rest[width + number] = echoes[start] * np.linalg.norm(sample - np.append(exact.samples[start], extra))
            history = [(rest, sample, self._share[start]), *history][: DEPTH[SKIP]]
            rests, samples, shares = zip(*history, strict=True)
            terms = np.array([*rests, *samples])
            products = terms @ terms.T
            inverse = solve(products, np.eye(len(terms)), _RIDGE)
            for step in range(start, stop):
                share, keep, push = self._share[step], self._keep[step], self._push[step]
                forecast = np.eye(len(terms))[0]
                if step > start:
                    forecast = inverse @ (terms[:, :width] @ (exact.given[step] - share * exact.samples[step]))
                after = (keep + push * share) * sample + push * (forecast @ terms)
                after[:width] += ran.samples[step + 1] - keep * ran.samples[step] - push * ran.given[step]
                # Each step until the next full one takes an equal part of the error away.
                left = 1 - 1 / max(1, min(stop, self._steps - 1) - step)
                wanted = left * sample
                wanted[:width] += exact.samples[step + 1] - left * exact.samples[step]
                # The first step is left as it is, so that a request which the plan does not fit can still be exact.
                # Nothing shows what the last one's result does.
                gain = self.strength * push / max(push**2, damping) if 0 < step < self._steps - 1 else 0.0
                correction = gain * (inverse @ (terms @ (wanted - after)))
                sample = after + push * (correction @ terms)
                if echoes is None:
                    fit.forecasts.append([*_on_results(forecast, shares), share] if step > start else ())
                    fit.corrections.append([*_on_results(correction, shares), 0.0] if gain else ())
        fit.error = float(np.linalg.norm(sample - np.append(exact.samples[-1], extra)))
        fit.error = fit.error if math.isfinite(fit.error) else math.inf
        return fit


def _on_results(weights: np.ndarray, shares: Sequence[float]) -> list[float]:
    rests, samples = np.split(weights, 2)
    return [*rests.tolist(), *(samples - rests * shares).tolist()]
