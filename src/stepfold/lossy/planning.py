"""From a floor to a plan in place: take it from the store or search for one, and confirm it on seeds held back."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from stepfold import __version__
from stepfold.base import machine
from stepfold.base.accuracy import relative_error
from stepfold.base.libraries import unclipped_results
from stepfold.base.progress import tell
from stepfold.base.tensors import text_digest
from stepfold.lossy.bench import Recipes
from stepfold.lossy.fewer import advise
from stepfold.lossy.judge import Judge, OutOfTime, Trial
from stepfold.lossy.layout import Layout
from stepfold.lossy.quality import AMPLE, Item, compare, margin, sketch
from stepfold.lossy.recipe import Recipe
from stepfold.lossy.recording import Recorder
from stepfold.lossy.search import Search
from stepfold.lossy.shortcut import Shortcut
from stepfold.lossy.whole import Whole, suits_one_program
from stepfold.reports import LossyReport
from stepfold.runtime.router import Router
from stepfold.runtime.stage import Stage
from stepfold.runtime.warmup import setting, warm_up

DEFAULT_SECONDS = 600.0
_FIRST_SEED = 100  # beyond those of the exact warm-up
# The pictures to choose on, and as many again to hold back; and the fewest requests for either.
_SAMPLES, _FEWEST_SEEDS = 8, 3
# It takes up to this many times as many if their requests last no longer than this.
_MORE, _BRIEF_SECONDS = 3, 10
# Fewer steps are worth advising if they take this share of a plan's time.
_FEWER = 0.9
# A search takes about this many requests for each seed that it chooses on.
_REQUESTS_PER_SEED = 8
_LEAST_SPEEDUP = 1.03
# For about this long, exact requests are timed with nothing following them.
_TIMED_SECONDS = 2
# This share of the seeds that were held back is made up again, as some are taken into the choice.
_HELD_BACK = 0.75

_reports: WeakKeyDictionary[Stage, LossyReport] = WeakKeyDictionary()


@dataclass(frozen=True)
class Goal:
    floor: float
    seconds: float
    methods: Collection[str]


class _NoPlan(Exception):
    """Says why the exact plan stays."""


def plan(target: Any, stages: Sequence[Stage], run: Callable[[int], Any], goal: Goal, exact: float) -> float:
    """Leave the stages with a lossy plan, if one holds. Return its worst relative error; `current` has the rest.

    `exact` is the PSNR of the exact engines, which stand in for the slower original if it is ample.
    """
    _warm_up_inside_loops(stages, run)
    planner = _Planner(target, stages, run, goal, eager=exact < goal.floor + AMPLE)
    shortcuts: Mapping[Stage, Shortcut | Whole] = {}
    try:
        shortcuts, report, error = planner.find()
    except _NoPlan as reason:
        report, error = LossyReport(goal.floor, reason=str(reason)), 0.0
    except OutOfTime:
        needed = _FEWEST_SEEDS * _REQUESTS_PER_SEED * planner.judge.request_seconds
        advice = (
            f"nothing was confirmed within {goal.seconds:g} s; give search_seconds={max(needed, 2 * goal.seconds):.0f}"
        )
        report, error = LossyReport(goal.floor, reason=advice), 0.0
    finally:
        planner.judge.install(shortcuts)
    report.seconds = time.monotonic() - planner.start
    _reports.update(dict.fromkeys(stages, report))
    return error


def _warm_up_inside_loops(stages: Sequence[Stage], run: Callable[[int], Any]) -> None:
    """A plan acts on each step of a whole loop, so the layers that the loop calls need engines of their own."""
    if any(stage.router and stage.router.speculates for stage in stages):
        try:
            for stage in stages:
                stage.is_open = True
            warm_up(lambda: list(stages), run)
        finally:
            remove(stages)


def remove(stages: Sequence[Stage]) -> None:
    for stage in stages:
        stage.shortcut, stage.is_open = None, False
        _reports.pop(stage, None)


def current(stages: Sequence[Stage]) -> LossyReport | None:
    """Return the latest search's report, with the reason if the latest request did not match its plan."""
    report = next((_reports[stage] for stage in stages if stage in _reports), None)
    idle = next((stage.shortcut.agreement.idle for stage in stages if isinstance(stage.shortcut, Shortcut)), None)
    return report and replace(report, reason=report.reason or idle)


class _Planner:
    def __init__(
        self, target: Any, stages: Sequence[Stage], run: Callable[[int], Any], goal: Goal, eager: bool
    ) -> None:
        self.start, self._goal, self._options = time.monotonic(), goal, stages[0].options
        self.judge = Judge(stages, run, self.start + goal.seconds, eager)
        self._target, self._seeds = target, itertools.count(_FIRST_SEED)
        self._spare: list[int] = []  # the seeds that only showed what the calls look like

    def find(self) -> tuple[Mapping[Stage, Shortcut | Whole], LossyReport, float]:
        goal, store = self._goal, self._options.store
        self._spare = self._new_seeds(2)
        recorders, output = self._record(self._spare)
        layouts = {stage: recorder.layout() for stage, recorder in recorders.items()}
        bounds = unclipped_results(getattr(self._target, "scheduler", None))
        # Kernels in fp16 gain less than a plan that fits inside a whole loop's program.
        methods = set(goal.methods) - ({"fp16"} if self._whole_loops() else set())
        search = Search(self.judge, recorders, layouts, goal.floor, methods, bounds, self._say)
        # The layouts say nothing of the sampler or the guidance. A plan's watch does, and otherwise an output.
        key, glimpse = self._key(layouts), sketch([item.values for item in output], 64).nan_to_num(0, 0, 0)
        if stored := store.get_json(key):
            rows, fields, seen = stored
            report = LossyReport(**fields | {"from_store": True})
            if not rows and relative_error(glimpse, torch.tensor(seen, device="cpu")) < 1e-2:
                return {}, report, 0.0
            known, agreement = search.install(dict(zip(layouts, map(Recipe.from_json, rows), strict=False)))
            trial = self.judge.score(known, self._spare[:1], goal.floor) if rows else None
            if trial and min(trial.samples) >= goal.floor and not agreement.misses:
                return self._with_whole_loops(known), report, trial.error

        try:
            shortcuts, report, error = self._search(search, len(compare(output, output)[0]))
        except _NoPlan as reason:
            shortcuts, report, error = {}, LossyReport(goal.floor, reason=str(reason)), 0.0
        steps = max(len(layout.ticks) for layout in layouts.values())
        if fewer := int(_FEWER * steps / report.speedup):
            report.advice = advise(self._target, self.judge, search.seeds, goal.floor, fewer)
        rows = [asdict(shortcut.recipe) for shortcut in shortcuts.values() if isinstance(shortcut, Shortcut)]
        store.put_json(key, [rows, asdict(report), glimpse.tolist()])
        return shortcuts, report, error

    def _search(self, search: Search, each: int) -> tuple[Mapping[Stage, Shortcut | Whole], LossyReport, float]:
        """A request has `each` samples."""
        goal, seconds = self._goal, self.judge.request_seconds
        samples = min(max(_SAMPLES, each * _BRIEF_SECONDS / seconds), _MORE * _SAMPLES)
        count = max(_FEWEST_SEEDS, min(math.ceil(samples / each), int(goal.seconds / seconds / _REQUESTS_PER_SEED)))
        search.seeds = self._new_seeds(count)
        # Enough to confirm a choice, and to step back and confirm again.
        self.judge.reserve = min(goal.seconds / 2, 4 * count * seconds)
        finished = False
        with contextlib.suppress(OutOfTime):
            search.run()
            finished = True
        self.judge.reserve = 0.0
        if not search.best and not finished:
            raise OutOfTime
        held = self._confirm(search, count)
        shortcuts = self._with_whole_loops(search.install(search.watched([search.trial, held]))[0])
        report = _describe(goal.floor, search.best, search.trial, held)
        with self.judge.overtime():
            report.speedup = self.judge.speedup(shortcuts)
        if report.speedup < _LEAST_SPEEDUP:
            raise _NoPlan("what keeps to the floor is no faster")
        return shortcuts, report, max(search.trial.error, held.error)

    def _whole_loops(self) -> dict[Stage, Router]:
        routers = {stage: stage.router for stage in self.judge.stages if stage.router}
        return {stage: router for stage, router in routers.items() if router.speculates and router.latest}

    def _with_whole_loops(self, shortcuts: Mapping[Stage, Shortcut]) -> Mapping[Stage, Shortcut | Whole]:
        """Put the plan inside the programs of the loops that have one, if the requests then come out as well."""
        routers = self._whole_loops()
        loops = {stage: Whole(stage, shortcuts.values()) for stage in routers}
        if not (loops and suits_one_program(shortcuts.values())):
            return shortcuts
        agreement, both = next(iter(shortcuts.values())).agreement, dict[Stage, Shortcut | Whole](shortcuts) | loops
        with (
            self.judge.overtime(),
            setting([*routers.values()], "is_warm", False),
            setting([*loops.values()], "learns", True),
        ):
            trial = self.judge.score(both, self._spare, self._goal.floor)
        is_used = any(item.is_used for item in loops.values()) and not agreement.misses
        if is_used and min(trial.samples) >= self._goal.floor:
            return both
        self._say(f"the loop's Python runs at each request: {agreement.idle or 'no program has the plan inside'}")
        agreement.idle = None
        return shortcuts

    def _record(self, seeds: Sequence[int]) -> tuple[dict[Stage, Recorder], list[Item]]:
        """Return the recorders of the stages that ran, in the order of a request, and the first output."""
        recorders, outputs = {stage: Recorder(stage) for stage in self.judge.stages if stage.router}, []
        for seed in seeds:
            for recorder in recorders.values():
                recorder.requests.append([])
            outputs.append(self.judge.watch(recorders, seed))
        if compare(*outputs)[1] == 0:
            raise _NoPlan("`run` gives the same output for every seed, so quality cannot be measured; use its seed")
        called = sorted((item for item in recorders.values() if item.first_call), key=lambda item: item.first_call)
        if not any(recorder.examples for recorder in called):
            raise _NoPlan("no stage runs on an engine without state or random numbers")
        return {recorder.stage: recorder for recorder in called}, outputs[0]

    def _confirm(self, search: Search, count: int) -> Trial:
        floor, seeds = self._goal.floor, [*self._spare, *self._new_seeds(count - len(self._spare))]
        timed = math.ceil(min(_FEWEST_SEEDS, _TIMED_SECONDS / self.judge.request_seconds))
        search.descent.hold_back(seeds[len(self._spare) : -timed])
        while search.best:
            shortcuts, agreement = search.install(search.best)
            held = self.judge.score(shortcuts, seeds, floor)
            good = margin(held.samples, floor, search.trial.samples) >= 0 and not agreement.misses
            self._say(f"held-back seeds: worst {min(held.samples):.1f} dB, {'kept' if good else 'stepping back'}")
            if good:
                return held
            worst = min(held.scores, key=lambda seed: min(held.scores[seed]))
            # The worst now has a part in the choice. Another takes its place if few are left.
            seeds.remove(worst)
            seeds += self._new_seeds(len(seeds) < max(_FEWEST_SEEDS, _HELD_BACK * count))
            if not search.retreat(held, worst):
                break
        raise _NoPlan("no lossy method that is faster keeps to it")

    def _key(self, layouts: Mapping[Stage, Layout]) -> str:
        plans = [stage.router.latest.plan for stage in layouts if stage.router and stage.router.latest]
        settings = [(machine.describe(item.device), item.options.backend, item.options.memory) for item in plans]
        goal, named = self._goal, [(stage.tally.name, layout) for stage, layout in layouts.items()]
        form = __version__, *asdict(Recipe())
        return text_digest(form, float(goal.floor), float(goal.seconds), sorted(goal.methods), settings, named)

    def _new_seeds(self, count: int) -> list[int]:
        return list(itertools.islice(self._seeds, count))

    def _say(self, text: str) -> None:
        tell(f"search, {time.monotonic() - self.start:.0f} of {self._goal.seconds:g} s: {text}", self._options.progress)


def _describe(floor: float, recipes: Recipes, tuned: Trial, held: Trial) -> LossyReport:
    named = {stage.tally.name: recipe for stage, recipe in recipes.items() if recipe.methods}
    scores = [min(score, 999.0) for score in (*tuned.samples, *held.samples)]
    return LossyReport(
        floor,
        methods={name: dict(recipe.methods) for name, recipe in named.items()},
        schedules={name: recipe.modes for name, recipe in named.items() if recipe.modes},
        median_psnr=statistics.median(scores),
        worst_psnr=min(scores),
        samples=len(scores),
        held_back=len(held.samples),
    )
