"""The ways to reuse work across the steps of one stage, each as a ladder of schedules from cheap to dear."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stepfold.lossy.forecast import Forecaster
from stepfold.lossy.recipe import DEPTH, FULL, HALF, METHOD_OF, SHALLOW, SKIP, Recipe
from stepfold.lossy.recording import Observer

# The most work that a shallow step may keep, for each cut that is tried.
CUTS = (0.12, 0.3)
# What each kind of step costs beyond its arithmetic, as a share of a full one.
_OVERHEAD = 0.04
# The first steps have little to extrapolate from, so a mixed schedule computes them whole.
_WHOLE = 3


@dataclass(frozen=True)
class Schedule:
    modes: str
    cost: float  # as a share of computing every step
    cut: float | None = None


class Reuse:
    def __init__(self, observer: Observer, shares: Mapping[float, float]) -> None:
        """`shares` gives the work that each cut really keeps."""
        self._series, self._shares = observer.series, shares
        self.steps = len(observer.moves)
        self.importance = np.ones(self.steps)  # how much a relative error at each step costs the whole output
        self._reach = (3 * observer.moves + 0.05).tolist()

    def ladders(self, methods: Collection[str]) -> Iterator[list[Schedule]]:
        """Yield the likeliest first."""
        partial: list[tuple[str, float | None]] = [(SHALLOW, cut) for cut in self._shares if cut in self._series]
        partial += [(HALF, None)] * (HALF in self._series)
        partial = [(mode, cut) for mode, cut in partial if METHOD_OF[mode] in methods]
        if METHOD_OF[SKIP] in methods:
            skipping = self._spaced(SKIP, None)
            yield [self._schedule(modes, None) for modes in skipping]
            for mode, cut in partial:
                yield [self._schedule(_mixed(modes, mode), cut) for modes in skipping]
        for mode, cut in partial:
            spaced = self._spaced(mode, cut)
            yield [self._schedule(modes, cut) for modes in spaced]
            if METHOD_OF[SKIP] in methods:  # Skip every other partial step.
                yield [self._schedule(modes.replace(2 * mode, SKIP + mode), cut) for modes in spaced]

    def recipe(self, schedule: Schedule) -> Recipe:
        coefficients: list[Sequence[float]] = [()] * self.steps
        for step, (weights, _) in self._fits(schedule).items():
            coefficients[step] = weights.tolist()
        return Recipe(schedule.modes, coefficients, schedule.cut, self._reach)

    def probe(self, band: range) -> tuple[Schedule, float]:
        """Return a schedule that skips two steps in three within a band, and the sum of their expected errors."""
        modes = "".join(SKIP if i in band and i % 3 != 1 and i > 1 else FULL for i in range(self.steps))
        schedule = self._schedule(modes, None)
        return schedule, sum(error for _, error in self._fits(schedule).values())

    def _fits(self, schedule: Schedule) -> dict[int, tuple[np.ndarray, float]]:
        fits: dict[int, tuple[np.ndarray, float]] = {}
        for mode in set(schedule.modes) - {FULL}:
            computed = [item != SKIP if mode == SKIP else item == FULL for item in schedule.modes]
            found = self._forecaster(mode, schedule.cut).along(computed)
            fits |= {step: fit for step, fit in found.items() if schedule.modes[step] == mode}
        return fits

    def _forecaster(self, mode: str, cut: float | None) -> Forecaster:
        return Forecaster(self._series[cut if mode == SHALLOW else mode], DEPTH[mode])

    def _spaced(self, mode: str, cut: float | None) -> list[str]:
        found = self._forecaster(mode, cut).schedules(self.importance)
        return ["".join(FULL if item else mode for item in computed) for computed in found]

    def _schedule(self, modes: str, cut: float | None) -> Schedule:
        costs = {FULL: 1.0, SKIP: _OVERHEAD, HALF: 0.5 + _OVERHEAD, SHALLOW: self._shares.get(cut or 0, 0) + _OVERHEAD}
        cost = sum(map(costs.__getitem__, modes)) / self.steps
        return Schedule(modes, cost, cut if SHALLOW in modes else None)


def _mixed(modes: str, mode: str) -> str:
    """Make every other computed step a partial one."""
    partial = set([i for i, item in enumerate(modes) if item == FULL][_WHOLE::2])
    return "".join(mode if i in partial else item for i, item in enumerate(modes))
