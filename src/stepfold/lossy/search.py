"""Find the fastest recipes that keep whole requests above the floor: narrow layers first, then reuse across steps."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from stepfold.base.timing import race
from stepfold.base.torch_private import without_autocast
from stepfold.errors import summarise
from stepfold.lossy.judge import Judge, Trial
from stepfold.lossy.layout import Layout
from stepfold.lossy.precision import Narrowing, formats
from stepfold.lossy.recipe import FULL, METHOD_OF, SHALLOW, SKIP, Recipe
from stepfold.lossy.recording import Observer, Recorder
from stepfold.lossy.reuse import CUTS, Reuse, Schedule
from stepfold.lossy.sensitivity import narrowings
from stepfold.lossy.shortcut import Agreement, Shortcut
from stepfold.lossy.variants import Variants, narrow_backend, step_graph
from stepfold.passes.deep import find_cut
from stepfold.runtime.stage import Stage

# A stage with less of a request's time than this stays exact.
_LEAST_SHARE = 0.05
# A method must take this much off its stage's time, or off the best schedule's so far.
_LEAST_GAIN = 0.07
# Narrow layers leave reuse three quarters of the error that the floor allows, where a loop takes most of the time.
_SPARE_DB = 6
_FITTING_SEEDS, _PROBING_SEEDS, _BANDS = 6, 3, 4

Recipes = Mapping[Stage, Recipe]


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


class Search:
    def __init__(
        self,
        judge: Judge,
        recorders: Mapping[Stage, Recorder],
        layouts: Mapping[Stage, Layout],
        floor: float,
        methods: Collection[str],
        say: Callable[[str], None],
    ) -> None:
        self._judge, self._recorders, self._layouts = judge, recorders, layouts
        self._floor, self._methods, self._say = floor, methods, say
        total = len(next(iter(recorders.values())).requests) * judge.request_seconds
        self._shares = {stage: recorder.seconds / total for stage, recorder in recorders.items()}
        by_time = sorted(layouts, key=self._shares.__getitem__, reverse=True)
        self._heavy = [stage for stage in by_time if self._shares[stage] >= _LEAST_SHARE and layouts[stage].forms]
        self._variants: dict[Stage, Variants] = {}
        self._reuse: dict[Stage, Reuse] = {}
        self._narrow: dict[Stage, Narrowing] = {}
        self._safer: list[Schedule] = []  # the rest of the best schedule's ladder
        self._schedule: Schedule | None = None
        self.seeds: list[int] = []  # those that choices are made on, hardest first
        self.trial = Trial()  # of the best recipes, on those seeds

    def install(self, recipes: Recipes) -> tuple[dict[Stage, Shortcut], Agreement]:
        agreement = Agreement()
        chosen = {stage: recipes.get(stage, Recipe()) for stage in self._layouts}
        return {
            stage: Shortcut(self._layouts[stage], recipe, self._variants_for(stage, recipe.narrowing), agreement)
            for stage, recipe in chosen.items()
        }, agreement

    @property
    def best(self) -> Recipes:
        return self._recipes(self._narrow, self._schedule)

    def run(self) -> None:
        """Improve `best` until nothing is left to try, or raise OutOfTime."""
        loops = [stage for stage in self._heavy if self._layouts[stage].ticks]
        loops = loops if set(METHOD_OF.values()).intersection(self._methods) else []
        spare = _SPARE_DB if sum(map(self._shares.__getitem__, loops)) > 0.5 else 0
        for stage in self._heavy:
            try:
                self._narrow_stage(stage, self._floor + spare)
            except _Unusable as error:
                self._say(f"{stage.tally.name} keeps its precision: {error}")
        if loops:
            self._observe(
                [stage for stage in loops if len(self._layouts[stage].ticks) == len(self._layouts[loops[0]].ticks)]
            )
        if self._reuse:
            self._weigh_steps()
            for ladder in next(iter(self._reuse.values())).ladders(self._methods):
                self._descend(ladder)

    def retreat(self) -> bool:
        """Step back after new seeds fell short. Return False if nothing lossy is left."""
        if self._schedule:
            for schedule in [item for item in self._safer if item.cost > 1.04 * self._schedule.cost]:
                if self._try(self._narrow, schedule, self._floor):
                    return True
            self._schedule = None
        elif self._narrow:
            self._narrow.popitem()
        while self._narrow and not self._try(self._narrow, None, self._floor):
            self._narrow.popitem()
        return bool(self._narrow)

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
            if self._try({**self._narrow, stage: narrowing}, None, floor):
                return

    def _observe(self, loops: Sequence[Stage]) -> None:
        """Record the series. The first stage leads: the others only skip the steps that it does."""
        graph = step_graph(self._recorders[loops[0]].examples[0][0])
        cuts = {most: find_cut(graph, most) for most in CUTS if METHOD_OF[SHALLOW] in self._methods}
        shares = {most: cut.share for most, cut in cuts.items() if cut}
        observers = {stage: Observer(len(self._layouts[stage].ticks)) for stage in loops}
        # Under the narrow layers, so that the forecasts allow for their rounding.
        shortcuts, _ = self.install(self._recipes(self._narrow, None))
        for stage, observer in observers.items():
            shortcuts[stage].observe(observer, tuple(shares) if stage is loops[0] else ())
        self._judge.score(shortcuts, self.seeds[:_FITTING_SEEDS], -math.inf)
        if SKIP in observers[loops[0]].series:
            self._reuse = {stage: Reuse(item, shares) for stage, item in observers.items() if SKIP in item.series}

    def _weigh_steps(self) -> None:
        """See how much errors in each part of the schedule cost the whole output."""
        reuse, seeds = next(iter(self._reuse.values())), self.seeds[: min(_PROBING_SEEDS, len(self.seeds) // 3)]
        bands = min(_BANDS, reuse.steps // 4)
        if bands < 2 or not seeds:
            return
        edges, weights = np.linspace(0, reuse.steps, bands + 1).round().astype(int), []
        for start, stop in itertools.pairwise(edges):
            schedule, expected = reuse.probe(range(start, stop))
            scores = self._judge.score(self.install(self._recipes({}, schedule))[0], seeds, -math.inf).samples
            weights.append(-statistics.fmean(np.clip(scores, 0, 120)) / 20 - math.log10(max(expected, 1e-9)))
        reuse.importance = 10 ** np.interp(range(reuse.steps), (edges[:-1] + edges[1:]) / 2, weights)

    def _descend(self, ladder: list[Schedule]) -> None:
        """Bisect a ladder. One that cannot beat the best so far on its safest useful rung is left at once."""
        ladder = sorted(ladder, key=lambda item: item.cost)
        limit = (1 - _LEAST_GAIN) * (self._schedule.cost if self._schedule else 1)
        low, high = 0, sum(item.cost <= limit for item in ladder)
        middle = high - 1 if self._schedule else high // 2
        while low < high:
            if self._try(self._narrow, ladder[middle], self._floor):
                high, self._safer = middle, ladder
            else:
                low = middle + 1
            middle = (low + high) // 2

    def _try(self, narrow: Mapping[Stage, Narrowing], schedule: Schedule | None, floor: float) -> bool:
        """Make these the best recipes if they hold."""
        recipes = self._recipes(narrow, schedule)
        shortcuts, agreement = self.install(recipes)
        trial = self._judge.score(shortcuts, list(self.seeds), floor)
        self.seeds.sort(key=lambda seed: min(trial.scores.get(seed, [math.inf])) >= floor)
        good = trial.holds(floor) and not agreement.misses
        if good:
            self._narrow, self._schedule, self.trial = dict(narrow), schedule, trial
        uses = "; ".join(f"{stage.tally.name} {recipe.methods}" for stage, recipe in recipes.items())
        self._say(f"{uses}: worst {min(trial.samples):.1f} dB, {'kept' if good else agreement.idle or 'dropped'}")
        return good

    def _recipes(self, narrow: Mapping[Stage, Narrowing], schedule: Schedule | None) -> dict[Stage, Recipe]:
        recipes = {}
        for place, (stage, reuse) in enumerate(self._reuse.items() if schedule else ()):
            assert schedule
            skips = "".join(mode if mode == SKIP else FULL for mode in schedule.modes)
            recipes[stage] = reuse.recipe(replace(schedule, modes=skips, cut=None) if place else schedule)
        return recipes | {
            stage: replace(recipes.get(stage, Recipe()), narrowing=item) for stage, item in narrow.items()
        }

    def _variants_for(self, stage: Stage, narrowing: Narrowing) -> Variants:
        """Only the latest choice of narrow layers stays loaded."""
        if stage not in self._variants or self._variants[stage].narrowing != narrowing:
            self._variants[stage] = Variants(stage, narrowing)
        return self._variants[stage]
