"""Find the cheapest schedule of reuse across steps that keeps whole requests above the floor."""

import bisect
import itertools
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stepfold.lossy.bench import LEAST_GAIN, Bench
from stepfold.lossy.judge import Trial, listening
from stepfold.lossy.quality import AMPLE, margin
from stepfold.lossy.recipe import FULL, METHOD_OF, SHALLOW, SKIP, Recipe
from stepfold.lossy.recording import Observer
from stepfold.lossy.reuse import CUTS, Ladder, Reuse, Schedule
from stepfold.lossy.sampler import Bounds, mostly_within
from stepfold.lossy.shortcut import Shortcut
from stepfold.lossy.steering import Steering
from stepfold.lossy.variants import step_graph
from stepfold.passes.deep import find_cut
from stepfold.runtime.run import Run
from stepfold.runtime.stage import Stage

_PROBING_SEEDS, _BANDS = 3, 4
# What ten times as many full steps gain, about.
_DB_A_DECADE = 55
# What placing the full steps and fitting again gain over a first try, about.
_FITTING_GAIN_DB = 3
# A rung is fitted again this many times at most, if it is no further than this from the floor.
_REFITS, _WITHIN_REACH_DB = 2, 6
# With so few full steps left, partial ones have too little to go on.
_CHEAP = 0.25
# Divided by the number of samples that a rung was fitted to, this is about how much worse it does on others.
_FLATTERY_DB = 40
# So many held-back seeds may be taken into a fit with no more full steps.
_RESCUES = 2


@dataclass(frozen=True)
class _Rung:
    ladder: Ladder
    count: int
    schedule: Schedule


def _guess(count: int, spare: float) -> float:
    """Return the number of full steps that would leave no margin, if `count` leave so many dB."""
    return float(count * 10 ** (-max(spare, -AMPLE) / _DB_A_DECADE))


class Descent:
    def __init__(self, bench: Bench, methods: Collection[str], bounds: Bounds) -> None:
        self._bench, self._methods, self.bounds = bench, methods, bounds
        self._reuse: dict[Stage, Reuse] = {}
        self._rung: _Rung | None = None  # of the best recipes
        self._exact = Trial()  # the requests that forecasts are fitted to, or may be
        self._rescues = 0

    def observe(self, loops: Sequence[Stage], example: Run) -> None:
        """Record the series. The first stage leads: the others only skip the steps that it does."""
        graph = step_graph(example)
        cuts = {most: find_cut(graph, most) for most in CUTS if METHOD_OF[SHALLOW] in self._methods}
        shares = {most: cut.share for most, cut in cuts.items() if cut}
        observers = {stage: Observer(len(self._bench.layouts[stage].ticks)) for stage in loops}
        shortcuts = self._bench.install({})[0]
        for stage, observer in observers.items():
            shortcuts[stage].observe(observer, tuple(shares) if stage is loops[0] else ())
        self._trace(shortcuts, self._bench.seeds)
        self.bounds = self.bounds if mostly_within(self._exact.traces_of(loops[0]), self.bounds) else ()
        for stage, observer in observers.items():
            if SKIP in observers[loops[0]].series and SKIP in observer.series:
                self._reuse[stage] = Reuse(observer, shares, self.bounds, self._bench.floor)
                self._reuse[stage].aim_at(self._exact.traces_of(stage))

    def run(self) -> None:
        ladders = self._leader.ladders(self._methods) if self._reuse else []
        if ladders and not (self._leader.steering and ladders[0] == Ladder(SKIP)):
            self._weigh_steps()
        for ladder in ladders:
            if not (self._rung and self._rung.schedule.cost < _CHEAP):
                self._descend(ladder)

    def hold_back(self, seeds: Sequence[int]) -> None:
        """Make these seeds' exact requests in such a way that a retreat need not repeat one."""
        if self._rung:
            self._trace(self._bench.install({})[0], seeds)

    def retreat(self, held: Trial, seed: int) -> bool | None:
        """Take in a seed that fell short in a trial, and tell whether a rung holds. Return None if none was in use."""
        if not (rung := self._rung):
            return None
        bench, self._rung = self._bench, None
        self._trace(bench.install({})[0], [seed])
        exact = Trial(traces={seed: self._exact.traces[seed] for seed in bench.seeds})
        for stage, reuse in self._reuse.items():
            reuse.aim_at(exact.traces_of(stage))
        # A near miss by one sample is an outlier, which more full steps help less than a fit to it does.
        spare = min(held.scores[seed]) - bench.floor
        if self._leader.steering and -_WITHIN_REACH_DB < spare < 0 and self._rescues < _RESCUES:
            self._rescues += 1
            if self._climb(rung, Trial(traces={**bench.trial.traces, seed: held.traces[seed]})) >= 0:
                return True
        count = math.ceil(1.1 * rung.count)
        while count < self._leader.steps:
            if (spare := self._climb(self._rung_at(rung.ladder, count), Trial())) >= 0:
                return True
            count = max(count + 1, round(_guess(count, spare)))
        return False

    @property
    def _leader(self) -> Reuse:
        return next(iter(self._reuse.values()))

    def _trace(self, shortcuts: Mapping[Stage, Shortcut], seeds: Sequence[int]) -> None:
        """Follow an exact request for each of these seeds that has had none."""
        for seed in [seed for seed in seeds if seed not in self._exact.traces]:
            with listening(shortcuts) as traces:
                self._bench.judge.watch(shortcuts, seed)
            self._exact.traces[seed] = traces

    def _weigh_steps(self) -> None:
        """See how much errors in each part of the schedule cost the whole output."""
        reuse, seeds = self._leader, self._bench.seeds[: min(_PROBING_SEEDS, len(self._bench.seeds) // 3)]
        bands = min(_BANDS, reuse.steps // 4)
        if bands < 2 or not seeds:
            return
        edges, weights = np.linspace(0, reuse.steps, bands + 1).round().astype(int), []
        for start, stop in itertools.pairwise(edges):
            schedule, expected = reuse.probe(range(start, stop))
            scores = self._bench.judge.score(self._bench.install(self._reusing(schedule))[0], seeds, -math.inf).samples
            weights.append(-statistics.fmean(np.clip(scores, 0, 120)) / 20 - math.log10(max(expected, 1e-9)))
        reuse.importance = 10 ** np.interp(range(reuse.steps), (edges[:-1] + edges[1:]) / 2, weights)

    def _descend(self, ladder: Ladder) -> None:
        """Find a ladder's lowest rung that holds. If its safest useful one does not, it is left at once."""
        reuse, rival = self._leader, self._rung
        limit = (1 - LEAST_GAIN) * (rival.schedule.cost if rival else 1)
        # The highest rung that is known to fail, and the lowest that holds or is too dear
        low, high = 1, 2 + bisect.bisect(range(2, reuse.steps), limit, key=partial(reuse.cost, ladder))
        count = high - 1 if rival else min(high - 1, math.ceil(math.sqrt(reuse.steps)))
        if reuse.steering and ladder == Ladder(SKIP) and low < count:
            spare = self._first_steering(reuse.steering, reuse.schedule(ladder, count)) + _FITTING_GAIN_DB
            count = min(max(round(_guess(count, spare)), low + 1), high - 1)
        while low < count < high:
            spare = self._climb(self._rung_at(ladder, count), Trial())
            low, high = (low, count) if spare >= 0 else (count, high)
            flattery = _FLATTERY_DB / len(self._bench.trial.samples) if reuse.steering and spare >= 0 else 0
            guess = _guess(count, spare - flattery)
            if high - low <= 0.05 * high or (spare >= 0 and guess > count - 0.5):
                break
            count = min(max(round(guess), low + 1), high - 1)

    def _rung_at(self, ladder: Ladder, count: int) -> _Rung:
        return _Rung(ladder, count, self._leader.schedule(ladder, count))

    def _climb(self, rung: _Rung, trial: Trial) -> float:
        """Fit a rung to what happened in its last trial, if any, and try it again. Return its best margin."""
        bench, best, floor = self._bench, -math.inf, self._bench.floor
        refits = _REFITS if self._leader.steering and SKIP in rung.schedule.modes else 0
        for attempt in range(min(refits, bool(trial.traces)), 1 + refits):
            recipes = self._reusing(rung.schedule, trial)
            # Until the last fit, a trial runs to its end, to give the next one its requests.
            trial = bench.attempt(bench.narrow, recipes, floor, floor - AMPLE if attempt < refits else floor)
            if trial.holds(floor):
                self._rung = rung
            best = max(best, margin(trial.samples, floor))
            if (attempt and best >= 0) or best < -_WITHIN_REACH_DB / (1 + attempt):
                break
        return best

    def _first_steering(self, steering: Steering, schedule: Schedule) -> float:
        """See whether corrections suit this sampler, and what the model makes of errors. Return the margin."""
        medians = {}
        for steering.strength in (0.0, 1.0):
            seeds = self._bench.seeds if steering.strength else self._bench.seeds[:_PROBING_SEEDS]
            trial = self._bench.judge.score(self._bench.install(self._reusing(schedule))[0], seeds, -math.inf)
            medians[steering.strength] = statistics.median(min(trial.scores[seed]) for seed in seeds[:_PROBING_SEEDS])
        steering.strength = max(medians, key=medians.__getitem__)
        if self._leader.matches(tried := trial.traces_of(next(iter(self._reuse)))):
            steering.learn_from(tried)
        return margin(trial.samples, self._bench.floor)

    def _reusing(self, schedule: Schedule, tried: Trial | None = None) -> dict[Stage, Recipe]:
        # The leader finds a request out at its second step, by which time the others have taken theirs.
        skips = "".join(mode if mode == SKIP and step > 1 else FULL for step, mode in enumerate(schedule.modes))
        recipes = {}
        for stage, reuse in self._reuse.items():
            traces = tried.traces_of(stage) if tried else []
            own = schedule if reuse is self._leader else replace(schedule, modes=skips, cut=None)
            recipes[stage] = reuse.recipe(own, traces if reuse.matches(traces) else ())
        return recipes
