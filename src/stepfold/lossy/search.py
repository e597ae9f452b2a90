"""Find the fastest recipes that keep whole requests above the floor: narrow layers first, then reuse across steps."""

import bisect
import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from stepfold.base.timing import race
from stepfold.base.torch_private import without_autocast
from stepfold.errors import summarise
from stepfold.lossy.judge import Judge, Trial, listening
from stepfold.lossy.layout import Layout
from stepfold.lossy.precision import Narrowing, formats
from stepfold.lossy.quality import AMPLE, margin
from stepfold.lossy.recipe import FULL, METHOD_OF, SHALLOW, SKIP, Recipe
from stepfold.lossy.recording import Observer, Recorder
from stepfold.lossy.reuse import CUTS, Ladder, Reuse, Schedule
from stepfold.lossy.sampler import Bounds, mostly_within
from stepfold.lossy.sensitivity import narrowings
from stepfold.lossy.shortcut import Agreement, Shortcut
from stepfold.lossy.steering import Steering
from stepfold.lossy.variants import Variants, narrow_backend, step_graph
from stepfold.lossy.watch import Watch
from stepfold.passes.deep import find_cut
from stepfold.runtime.stage import Stage

# A stage with less of a request's time than this stays exact.
_LEAST_SHARE = 0.05
# A method must take this much off its stage's time, or off the best schedule's so far.
_LEAST_GAIN = 0.07
# Narrow layers leave reuse three quarters of the error that the floor allows, where a loop takes most of the time.
_SPARE_DB = 6
_PROBING_SEEDS, _BANDS = 3, 4
# What ten times as many full steps gain, about.
_DB_A_DECADE = 55
# What placing the full steps and fitting again gain over a first try, about.
_FITTING_GAIN_DB = 3
# A rung is fitted again this many times at most, if it is no further than this from the floor.
_REFITS, _WITHIN_REACH_DB = 2, 6
# With so few full steps left, partial ones have too little to go on.
_CHEAP = 0.25

Recipes = Mapping[Stage, Recipe]


@dataclass(frozen=True)
class _Rung:
    ladder: Ladder
    count: int
    schedule: Schedule


class _Unusable(Exception):
    """Says why a stage gains nothing from narrow layers."""


@contextlib.contextmanager
def _calibrating() -> Iterator[None]:
    """Run graphs outside a request, as a request would."""
    try:
        with torch.no_grad(), without_autocast():
            yield
    except Exception as error:  # Kernels and compilers raise what they like, and the exact engine is still there.
        raise _Unusable(summarise(error)) from error


def _guess(count: int, spare: float) -> float:
    """Return the number of full steps that would leave no margin, if `count` leave so many dB."""
    return float(count * 10 ** (-max(spare, -AMPLE) / _DB_A_DECADE))


class Search:
    def __init__(
        self,
        judge: Judge,
        recorders: Mapping[Stage, Recorder],
        layouts: Mapping[Stage, Layout],
        floor: float,
        methods: Collection[str],
        bounds: Bounds,
        say: Callable[[str], None],
    ) -> None:
        self._judge, self._recorders, self._layouts = judge, recorders, layouts
        self._floor, self._methods, self._bounds, self._say = floor, methods, bounds, say
        total = len(next(iter(recorders.values())).requests) * judge.request_seconds
        self._shares = {stage: recorder.seconds / total for stage, recorder in recorders.items()}
        by_time = sorted(layouts, key=self._shares.__getitem__, reverse=True)
        self._heavy = [stage for stage in by_time if self._shares[stage] >= _LEAST_SHARE and layouts[stage].forms]
        self._variants: dict[Stage, Variants] = {}
        self._reuse: dict[Stage, Reuse] = {}
        self._narrow: dict[Stage, Narrowing] = {}
        self._rung: _Rung | None = None  # of the best recipes
        self._exact = Trial()  # the requests that forecasts are fitted to
        self._has_retreated = False
        self.best: Recipes = {}
        self.seeds: list[int] = []  # those that choices are made on, hardest first
        self.trial = Trial()  # of the best recipes, on those seeds

    def install(self, recipes: Recipes) -> tuple[dict[Stage, Shortcut], Agreement]:
        agreement = Agreement()
        chosen = {stage: recipes.get(stage, Recipe()) for stage in self._layouts}
        return {
            stage: Shortcut(self._layouts[stage], recipe, self._variants_for(stage, recipe.narrowing), agreement)
            for stage, recipe in chosen.items()
        }, agreement

    def run(self) -> None:
        """Improve `best` until nothing is left to try, or raise OutOfTime."""
        loops = [stage for stage in self._heavy if self._layouts[stage].ticks]
        loops = loops if set(METHOD_OF.values()).intersection(self._methods) else []
        if loops:
            self._observe([stage for stage in loops if self._steps(stage) == self._steps(loops[0])])
        spare = _SPARE_DB if sum(map(self._shares.__getitem__, loops)) > 0.5 else 0
        for stage in self._heavy:
            try:
                self._narrow_stage(stage, self._floor + spare)
            except _Unusable as error:
                self._say(f"{stage.tally.name} keeps its precision: {error}")
        if self._reuse:
            ladders = self._leader.ladders(self._methods)
            if not (self._leader.steering and ladders[:1] == [Ladder(SKIP)]):
                self._weigh_steps()
            for ladder in ladders:
                if not (self._rung and self._rung.schedule.cost < _CHEAP):
                    self._descend(ladder)

    def retreat(self, spare: float) -> bool:
        """Step back after new seeds left this margin, which is too little. Return False if no plan is left."""
        if rung := self._rung:
            self._trace(self.install({})[0])
            for stage, reuse in self._reuse.items():
                reuse.aim_at(self._exact.traces_of(stage))
            # Fitting to the seed that fell short may be enough, once.
            again, self._has_retreated = not self._has_retreated and spare > -_FITTING_GAIN_DB, True
            count = rung.count if again else math.ceil(1.1 * rung.count)
            while count < self._leader.steps:
                if (spare := self._climb(rung.ladder, count)) >= 0:
                    return True
                count = max(count + 1, round(_guess(count, spare)))
            self._rung = None
        elif self._narrow:
            self._narrow.popitem()
        while self._narrow and not self._try(self._narrow, {}, self._floor).holds(self._floor):
            self._narrow.popitem()
        self.best = self.best if self._narrow else {}
        return bool(self._narrow)

    def watched(self, trials: Sequence[Trial]) -> Recipes:
        """Return the best recipes, each with a watch for requests unlike these under it."""
        recipes = dict(self.best)
        for stage, layout in self._layouts.items():
            if traces := [trace for trial in trials for trace in trial.traces_of(stage)]:
                recipe = recipes.get(stage, Recipe())
                bounds = self._bounds if len(self._bounds) == len(layout.ticks) else ()
                watch = Watch.learn(traces, len(layout.ticks), bounds, bool(recipe.modes))
                recipes[stage] = replace(recipe, bounds=bounds, watch=watch)
        return recipes

    @property
    def _leader(self) -> Reuse:
        return next(iter(self._reuse.values()))

    def _steps(self, stage: Stage) -> int:
        return len(self._layouts[stage].ticks)

    def _narrow_stage(self, stage: Stage, floor: float) -> None:
        examples = self._recorders[stage].examples
        plan = examples[0][0].route.plan
        kinds = [kind for kind in formats(plan.device) if kind in self._methods]
        # Narrow layers have one backend, which whoever named another runtime did not ask for.
        if not kinds or plan.options.backend not in ("auto", narrow_backend(plan.device)):
            return
        self._judge.check_time()
        with _calibrating():
            choices, (run, inputs) = narrowings(examples, kinds), examples[0]
        for narrowing in choices:
            self._judge.check_time()
            with _calibrating():
                engines = [run.engines[-1], self._variants_for(stage, narrowing).engine(run)]
                exact, narrow = race([partial(engine, *inputs) for engine in engines], inputs)
            if narrow > (1 - _LEAST_GAIN) * exact:
                raise _Unusable(f"narrow layers take {narrow * 1e3:.1f} ms, against {exact * 1e3:.1f} ms")
            if self._try({**self._narrow, stage: narrowing}, {}, floor).holds(floor):
                return

    def _observe(self, loops: Sequence[Stage]) -> None:
        """Record the series. The first stage leads: the others only skip the steps that it does."""
        graph = step_graph(self._recorders[loops[0]].examples[0][0])
        cuts = {most: find_cut(graph, most) for most in CUTS if METHOD_OF[SHALLOW] in self._methods}
        shares = {most: cut.share for most, cut in cuts.items() if cut}
        observers = {stage: Observer(len(self._layouts[stage].ticks)) for stage in loops}
        shortcuts = self.install({})[0]
        for stage, observer in observers.items():
            shortcuts[stage].observe(observer, tuple(shares) if stage is loops[0] else ())
        self._trace(shortcuts)
        self._bounds = self._bounds if mostly_within(self._exact.traces_of(loops[0]), self._bounds) else ()
        for stage, observer in observers.items():
            if SKIP in observers[loops[0]].series and SKIP in observer.series:
                self._reuse[stage] = Reuse(observer, shares, self._bounds)
                self._reuse[stage].aim_at(self._exact.traces_of(stage))

    def _trace(self, shortcuts: Mapping[Stage, Shortcut]) -> None:
        """Follow an exact request for each seed that is new to the search."""
        for seed in [seed for seed in self.seeds if seed not in self._exact.traces]:
            with listening(shortcuts) as traces:
                self._judge.watch(shortcuts, seed)
            self._exact.traces[seed] = traces

    def _weigh_steps(self) -> None:
        """See how much errors in each part of the schedule cost the whole output."""
        reuse, seeds = self._leader, self.seeds[: min(_PROBING_SEEDS, len(self.seeds) // 3)]
        bands = min(_BANDS, reuse.steps // 4)
        if bands < 2 or not seeds:
            return
        edges, weights = np.linspace(0, reuse.steps, bands + 1).round().astype(int), []
        for start, stop in itertools.pairwise(edges):
            schedule, expected = reuse.probe(range(start, stop))
            scores = self._judge.score(self.install(self._reusing(schedule))[0], seeds, -math.inf).samples
            weights.append(-statistics.fmean(np.clip(scores, 0, 120)) / 20 - math.log10(max(expected, 1e-9)))
        reuse.importance = 10 ** np.interp(range(reuse.steps), (edges[:-1] + edges[1:]) / 2, weights)

    def _descend(self, ladder: Ladder) -> None:
        """Find a ladder's lowest rung that holds. If its safest useful one does not, it is left at once."""
        reuse, rival = self._leader, self._rung
        limit = (1 - _LEAST_GAIN) * (rival.schedule.cost if rival else 1)
        # The highest rung that is known to fail, and the lowest that holds or is too dear
        low, high = 1, 2 + bisect.bisect(range(2, reuse.steps), limit, key=partial(reuse.cost, ladder))
        count = high - 1 if rival else min(high - 1, math.ceil(math.sqrt(reuse.steps)))
        if reuse.steering and ladder == Ladder(SKIP) and low < count:
            spare = self._first_steering(reuse.steering, reuse.schedule(ladder, count)) + _FITTING_GAIN_DB
            count = min(max(round(_guess(count, spare)), low + 1), high - 1)
        while low < count < high:
            spare = self._climb(ladder, count)
            low, high = (low, count) if spare >= 0 else (count, high)
            guess = _guess(count, spare)
            if high - low <= 0.05 * high or (spare >= 0 and guess > count - 0.25):
                break
            count = min(max(round(guess), low + 1), high - 1)

    def _climb(self, ladder: Ladder, count: int) -> float:
        """Fit a rung and try it, and fit it again to what happened. Return its best margin over the floor."""
        floor, steering = self._floor, self._leader.steering
        schedule, trial, best = self._leader.schedule(ladder, count), Trial(), -math.inf
        refits = _REFITS if steering and SKIP in schedule.modes else 0
        for attempt in range(1 + refits):
            recipes = self._reusing(schedule, trial)
            # Until the last fit, a trial runs to its end, to give the next one its requests.
            trial = self._try(self._narrow, recipes, floor, floor - AMPLE if attempt < refits else floor)
            if trial.holds(floor):
                self._rung = _Rung(ladder, count, schedule)
            best = max(best, margin(trial.samples, floor))
            if (attempt and best >= 0) or best < -_WITHIN_REACH_DB / (1 + attempt):
                break
        return best

    def _first_steering(self, steering: Steering, schedule: Schedule) -> float:
        """See whether corrections suit this sampler, and what the model makes of errors. Return the margin."""
        medians = {}
        for steering.strength in (0.0, 1.0):
            seeds = self.seeds if steering.strength else self.seeds[:_PROBING_SEEDS]
            trial = self._judge.score(self.install(self._reusing(schedule))[0], seeds, -math.inf)
            medians[steering.strength] = statistics.median(min(trial.scores[seed]) for seed in seeds[:_PROBING_SEEDS])
        steering.strength = max(medians, key=medians.__getitem__)
        if self._leader.matches(tried := trial.traces_of(next(iter(self._reuse)))):
            steering.learn_from(tried)
        return margin(trial.samples, self._floor)

    def _try(
        self, narrow: Mapping[Stage, Narrowing], reusing: Recipes, floor: float, worst: float | None = None
    ) -> Trial:
        """Make these the best recipes if they hold. The trial stops at a sample below `worst`, or else the floor."""
        recipes = {**reusing, **{key: replace(reusing.get(key, Recipe()), narrowing=x) for key, x in narrow.items()}}
        shortcuts, agreement = self.install(recipes)
        trial = self._judge.score(shortcuts, list(self.seeds), floor if worst is None else worst)
        self.seeds.sort(key=lambda seed: min(trial.scores.get(seed, [math.inf])) >= floor)
        lowest = min(trial.samples)
        if agreement.misses:
            trial.scores = {seed: [-math.inf] for seed in trial.scores}
        if good := trial.holds(floor):
            self._narrow, self.best, self.trial = dict(narrow), recipes, trial
        uses = "; ".join(f"{stage.tally.name} {recipe.methods}" for stage, recipe in recipes.items())
        self._say(f"{uses}: worst {lowest:.1f} dB, {'kept' if good else agreement.idle or 'dropped'}")
        return trial

    def _reusing(self, schedule: Schedule, tried: Trial | None = None) -> dict[Stage, Recipe]:
        # The leader finds a request out at its second step, by which time the others have taken theirs.
        skips = "".join(mode if mode == SKIP and step > 1 else FULL for step, mode in enumerate(schedule.modes))
        recipes = {}
        for stage, reuse in self._reuse.items():
            traces = tried.traces_of(stage) if tried else []
            own = schedule if reuse is self._leader else replace(schedule, modes=skips, cut=None)
            recipes[stage] = reuse.recipe(own, traces if reuse.matches(traces) else ())
        return recipes

    def _variants_for(self, stage: Stage, narrowing: Narrowing) -> Variants:
        """Only the latest choice of narrow layers stays loaded."""
        if stage not in self._variants or self._variants[stage].narrowing != narrowing:
            self._variants[stage] = Variants(stage, narrowing)
        return self._variants[stage]
