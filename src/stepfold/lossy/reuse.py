"""The ways to reuse work across the steps of one stage: schedules from cheap to dear, and the recipes for them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stepfold.lossy.forecast import Forecaster
from stepfold.lossy.recipe import DEPTH, FULL, HALF, METHOD_OF, SHALLOW, SKIP, Recipe
from stepfold.lossy.recording import Observer
from stepfold.lossy.sampler import Bounds, is_regular
from stepfold.lossy.steering import Steering
from stepfold.lossy.traces import Trace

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


@dataclass(frozen=True)
class Ladder:
    """A kind of schedule. It has a rung for each number of steps that it does not fill with its first kind of step."""

    filler: str
    mixed: str = ""  # another kind, in place of every other computed step, or else of every other filler
    cut: float | None = None


class Reuse:
    def __init__(self, observer: Observer, shares: Mapping[float, float], bounds: Bounds, floor: float) -> None:
        """`shares` gives the work that each cut really keeps."""
        self._series, self._shares = observer.series, shares
        self.steps = len(observer.moves)
        self.importance = np.ones(self.steps)  # how much a relative error at each step costs the whole output
        self._reach = (3 * observer.moves + 0.05).tolist()
        self._bounds = bounds if len(bounds) == self.steps else ()
        self._spacings: dict[tuple[str, float | None], list[list[bool]]] = {}
        # Without it, as where results do not line up with the sample, each forecast is fitted to its own step.
        self.steering: Steering | None = Steering(self.steps, self._bounds, floor)

    def aim_at(self, exact: Sequence[Trace]) -> None:
        """Take the requests to fit to. This comes first."""
        self._exact, self.steering = exact, self.steering if is_regular(exact, self.steps) else None
        if self.steering:
            self.steering.aim_at(exact)

    def ladders(self, methods: Collection[str]) -> list[Ladder]:
        """Return the likeliest first."""
        partial: list[tuple[str, float | None]] = [(SHALLOW, cut) for cut in self._shares if cut in self._series]
        partial += [(HALF, None)] * (HALF in self._series)
        partial = [(mode, cut) for mode, cut in partial if METHOD_OF[mode] in methods]
        if METHOD_OF[SKIP] not in methods:
            return [Ladder(mode, "", cut) for mode, cut in partial]
        mixed = [Ladder(SKIP, *item) for item in partial]
        return [Ladder(SKIP), *mixed, *(Ladder(mode, SKIP, cut) for mode, cut in partial)]

    def schedule(self, ladder: Ladder, count: int) -> Schedule:
        if ladder.filler == SKIP and self.steering:
            return self._filled(ladder, self.steering.schedule(count))
        if (key := (ladder.filler, ladder.cut)) not in self._spacings:
            self._spacings[key] = self._forecaster(*key).schedules(self.importance)
        return self._filled(ladder, next(item for item in self._spacings[key] if sum(item) >= count))

    def cost(self, ladder: Ladder, count: int) -> float:
        """Estimate a rung's, without the work of placing its steps."""
        places = {i * self.steps // count for i in range(count)}
        return self._filled(ladder, [step in places for step in range(self.steps)]).cost

    def recipe(self, schedule: Schedule, tried: Sequence[Trace] = ()) -> Recipe:
        """`tried` are the exact requests again, under an earlier recipe for this schedule."""
        coefficients: list[Sequence[float]] = [()] * self.steps
        for step, (weights, _) in self._fits(schedule).items():
            coefficients[step] = weights.tolist()
        recipe = Recipe(schedule.modes, coefficients, schedule.cut, self._reach, bounds=self._bounds)
        if not (SKIP in schedule.modes and self.steering):
            return recipe
        fit = self.steering.fit([mode != SKIP for mode in schedule.modes], tried)
        bands, shares = self.steering.bands.tolist(), self.steering.shares.tolist()
        return replace(recipe, bands=bands, forecasts=fit.forecasts, corrections=fit.corrections, shares=shares)

    def matches(self, tried: Sequence[Trace]) -> bool:
        """Tell whether these are the exact requests again, each followed to its end."""
        return len(tried) == len(self._exact) and is_regular([*tried, *self._exact], self.steps)

    def probe(self, band: range) -> tuple[Schedule, float]:
        """Return a schedule that skips two steps in three within a band, and the sum of their expected errors."""
        computed = [not (i in band and i % 3 != 1 and i > 1) for i in range(self.steps)]
        schedule = self._filled(Ladder(SKIP), computed)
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

    def _filled(self, ladder: Ladder, computed: Sequence[bool]) -> Schedule:
        modes = "".join(FULL if item else ladder.filler for item in computed)
        if ladder.mixed == SKIP:
            modes = modes.replace(2 * ladder.filler, SKIP + ladder.filler)
        elif ladder.mixed:
            partial = set([i for i, item in enumerate(computed) if item][_WHOLE::2])
            modes = "".join(ladder.mixed if i in partial else item for i, item in enumerate(modes))
        shallow = self._shares.get(ladder.cut or 0, 0)
        costs = {FULL: 1.0, SKIP: _OVERHEAD, HALF: 0.5 + _OVERHEAD, SHALLOW: shallow + _OVERHEAD}
        return Schedule(
            modes, sum(map(costs.__getitem__, modes)) / self.steps, ladder.cut if SHALLOW in modes else None
        )
