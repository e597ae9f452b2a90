"""Fit a schedule's forecasts to the final output, as a learned solver does.

A full step shows how wrong the forecasts before it were. So each result up to the next full step also gets a
*correction*, which steers the sample back to where the exact request had it. Both are sums of the latest full steps'
results and samples, with weights for each of the sample's `bands`. They are fitted by least squares, step by step, in a
simulation that needs no model: it starts from requests that really ran, and follows each change through the sampler's
first-order weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stepfold.lossy.bands import find_bands
from stepfold.lossy.recipe import DEPTH, SKIP, Weights
from stepfold.lossy.sampler import Bounds, identify, moments, solve
from stepfold.lossy.traces import Spectra, Trace

_RIDGE = 1e-7
# A band with few values would be fitted to their accidents. Its ridge grows with the error that the floor allows.
_DOUBT = 1000
# A step whose result has less weight than this share of the usual one is not steered hard.
_WEAK = 0.15
# The simulated steps that choosing one schedule may take.
_EFFORT = 8_000
_TINY = 1e-30


@dataclass
class _Path:
    """Requests in a row for each step, band after band. The last sample is beyond the stage's sight, and inferred."""

    samples: np.ndarray
    given: np.ndarray
    computed: np.ndarray
    widths: np.ndarray

    def __post_init__(self) -> None:
        self.ends = self.widths.cumsum()
        self._starts = self.ends - self.widths

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Add up each band, along the last axis."""
        return np.add.reduceat(values, self._starts, -1)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Repeat each band's value over that band, along the last axis."""
        return values.repeat(self.widths, -1)

    def shortened(self, spare: int) -> "_Path":
        """Return the same geometry in fewer dimensions, with so many unused ones at the end of each band."""
        bands = np.split(np.vstack([self.samples, self.given]), self.ends[:-1], 1)
        short = [np.pad(np.linalg.qr(band.T, mode="r").T, ((0, 0), (0, spare))) for band in bands]
        samples, given = np.split(np.hstack(short), [len(self.samples)])
        return _Path(samples, given, given, np.array([band.shape[1] for band in short]))


class _Terms:
    """Rows of a path that can be added up, with a weight for each row and band."""

    def __init__(self, rows: np.ndarray, path: _Path, ridge: np.ndarray) -> None:
        self._rows, self._path = rows, path
        products = np.array([path.sums(rows * row) for row in rows]).T
        self._inverse = solve(products[:, None], np.eye(len(rows)), ridge[:, None, None])

    def nearest(self, target: np.ndarray) -> np.ndarray:
        weights: np.ndarray = np.einsum("bij,jb->ib", self._inverse, self._path.sums(self._rows * target))
        return weights

    def total(self, weights: np.ndarray) -> np.ndarray:
        values: np.ndarray = np.einsum("ij,ij->j", self._path.spread(weights), self._rows)
        return values


@dataclass
class Fit:
    """Weights for each step: of the latest results, latest first, and then of their samples."""

    forecasts: list[Weights] = field(default_factory=list)
    corrections: list[Weights] = field(default_factory=list)
    error: float = 0.0  # of the last sample, in the simulation


class Steering:
    def __init__(self, steps: int, bounds: Bounds, floor: float) -> None:
        self._doubt = _DOUBT * 10 ** (-floor / 10)
        self._steps, self._bounds, self.strength = steps, bounds, 1.0  # of the corrections
        self.bands = np.zeros(0, int)  # of each cell
        # How much each band of a result changes with an error in its sample: in step with its own, and with the whole
        self._responses = self._echoes = np.zeros(0)

    def aim_at(self, exact: Sequence[Trace]) -> None:
        """Take the requests to fit to. This comes first."""
        steps, bounds = self._steps, self._bounds
        products = np.array([[moments(trace, step, bounds, 1) for step in range(steps - 1)] for trace in exact])
        weights, self._guidance = identify(products, len(exact[0].given[0]))
        self._keep, self._push = np.vstack([weights, weights[-1:]]).T  # the weights of the sample and of the result
        probes = [spectra.probe for spectra in _spectra(exact)]
        cells, scales = np.concatenate([x.cells for x in probes]), np.concatenate([x.scales for x in probes])
        if not len(self.bands):
            self.bands = find_bands(cells, self._series(exact)[0][-1], scales)
            self._responses = self._echoes = np.zeros((steps, self.bands.max() + 1))
        self._places = self.bands[cells]
        self._exact = path = self._path(exact)
        # Predicted noise is mostly the sample itself, so only the rest is forecast.
        along, sizes = path.sums(path.given * path.samples[:-1]), path.sums(path.samples[:-1] ** 2) + _TINY
        self._band_shares, self.shares = along / sizes, along.sum(1) / sizes.sum(1)

    def fit(self, computed: Sequence[bool], tried: Sequence[Trace] = ()) -> Fit:
        """`tried` are the exact requests again, under an earlier fit for these steps."""
        return self._simulate(computed, self._exact, self._path(tried) if tried else self._exact, None)

    def learn_from(self, tried: Sequence[Trace]) -> None:
        """See what errors in the sample have done to the model's results."""
        path, steps = self._path(tried), sorted(tried[0].computed)[1:]
        errors = (path.samples - self._exact.samples)[steps]
        changes = (path.computed - self._exact.given)[steps] - path.spread(self._band_shares[steps]) * errors
        sizes = np.linalg.norm(errors, axis=1)
        if not (steps and (known := sizes > 1e-2 * sizes.mean()).any()):
            return
        errors, changes = errors[known] / sizes[known, None], changes[known] / sizes[known, None]
        along = path.sums(changes * errors) / (path.sums(errors**2) + _TINY)
        across = np.sqrt(path.sums((changes - path.spread(along) * errors) ** 2))
        self._responses, self._echoes = (
            np.transpose([np.interp(range(self._steps), np.array(steps)[known], band) for band in item.T])
            for item in (along, across)
        )

    def schedule(self, count: int) -> list[bool]:
        """Place so many full steps: start from even gaps, and move one step at a time while that helps."""
        steps = self._steps
        places = [i * steps // count for i in range(count)]

        def flags(chosen: Sequence[int]) -> list[bool]:
            return np.isin(range(steps), chosen).tolist()

        if not self._echoes.any():  # With nothing to fear from errors, it would put all the steps late.
            return flags(places)
        short = self._exact.shortened(count)

        def error(chosen: Sequence[int]) -> float:
            return self._simulate(flags(chosen), short, short, self._echoes).error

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
        order = self._places.argsort(kind="stable")
        samples, given, computed = (rows[:, order] for rows in self._series(traces))
        return _Path(samples, given, computed, np.bincount(self._places))

    def _series(self, traces: Sequence[Trace]) -> list[np.ndarray]:
        """Return the spectra of the samples, of the guided results that they were given, and of the model's."""
        spectra = _spectra(traces)

        def guided(name: str, step: int) -> np.ndarray:
            branches = (getattr(trace, name).get(step) or trace.given[step] for trace in spectra)
            shares = ([1 - guidance.sum(), *guidance] for guidance in self._guidance)
            return np.concatenate([np.dot(*pair) for pair in zip(shares, branches, strict=True)])

        samples = [np.concatenate([trace.samples[step] for trace in spectra]) for step in range(self._steps)]
        given, computed = ([guided(name, step) for step in range(self._steps)] for name in ("given", "computed"))
        samples.append(self._keep[-1] * samples[-1] + self._push[-1] * given[-1])
        return [np.nan_to_num(np.array(rows, float), posinf=0, neginf=0) for rows in (samples, given, computed)]

    def _simulate(self, computed: Sequence[bool], exact: _Path, ran: _Path, echoes: np.ndarray | None) -> Fit:
        """With `echoes`, an error in a full step's sample puts another into its result, in a spare dimension."""
        full, spread = np.flatnonzero(computed), exact.spread
        fit, sample, history = Fit(), exact.samples[0], list[tuple[np.ndarray, np.ndarray, np.ndarray]]()
        damping = (_WEAK * np.median(abs(self._push))) ** 2 + _TINY
        ridge = _RIDGE + self._doubt / self._exact.widths**2
        for number, (start, stop) in enumerate(zip(full, [*full[1:], self._steps], strict=True)):
            rest = ran.computed[start] - spread(self._band_shares[start]) * ran.samples[start]
            rest += spread(self._responses[start]) * (sample - ran.samples[start])
            if echoes is not None:
                rest[exact.ends - 1 - number] = echoes[start] * math.sqrt(((sample - exact.samples[start]) ** 2).sum())
            history = [(rest, sample, self._band_shares[start]), *history][: DEPTH[SKIP]]
            rests, samples, shares = zip(*history, strict=True)
            terms = _Terms(np.array([*rests, *samples]), exact, ridge)
            for step in range(start, stop):
                share, keep, push = self.shares[step], self._keep[step], self._push[step]
                # The fit starts from the latest result, as it is.
                forecast = np.zeros((2 * len(rests), len(ridge)))
                forecast[0], forecast[len(rests)] = 1, self._band_shares[step] - share
                result = rest + spread(forecast[len(rests)]) * samples[0]
                if step > start:
                    change = terms.nearest(exact.given[step] - share * exact.samples[step] - result)
                    forecast, result = forecast + change, result + terms.total(change)
                result += share * sample
                after = ran.samples[step + 1] + keep * (sample - ran.samples[step]) + push * (result - ran.given[step])
                # Each step until the next full one takes an equal part of the error away.
                left = 1 - 1 / max(1, min(stop, self._steps - 1) - step)
                wanted = exact.samples[step + 1] + left * (sample - exact.samples[step])
                # The first step is left as it is, so that a request which the plan does not fit can still be exact.
                # Nothing shows what the last one's result does.
                gain = self.strength * push / max(push**2, damping) if 0 < step < self._steps - 1 else 0.0
                correction = gain * terms.nearest(wanted - after)
                sample = after + push * terms.total(correction)
                if echoes is None:
                    fit.forecasts.append(_on_results(forecast, shares))
                    fit.corrections.append(_on_results(correction, shares))
        fit.error = math.sqrt(((sample - exact.samples[-1]) ** 2).sum())
        fit.error = fit.error if math.isfinite(fit.error) else math.inf
        return fit


def _spectra(traces: Sequence[Trace]) -> list[Spectra]:
    return [trace.spectra for trace in traces if trace.spectra]


def _on_results(weights: np.ndarray, shares: Sequence[np.ndarray]) -> list[list[float]]:
    rests, samples = np.split(weights, 2)
    return [*rests.tolist(), *(samples - rests * shares).tolist()]
