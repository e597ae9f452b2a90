"""Run requests under a trial plan, and score them against exact ones, within the search's time."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepfold.base.timing import Stopwatch
from stepfold.lossy.quality import Item, compare, holds, items_in
from stepfold.lossy.traces import Trace
from stepfold.runtime.context import standing_aside
from stepfold.runtime.stage import Shortcut, Stage
from stepfold.runtime.warmup import perform

_TIMED = 3


class OutOfTime(Exception):
    """The next request would end after the deadline."""


@dataclass
class Trial:
    scores: dict[int, list[float]] = field(default_factory=dict)  # by seed
    error: float = 0.0  # the worst relative one
    traces: dict[int, dict[Stage, list[Trace]]] = field(default_factory=dict)  # by seed

    @property
    def samples(self) -> list[float]:
        return [score for scores in self.scores.values() for score in scores]

    def holds(self, floor: float) -> bool:
        return holds(self.samples, floor)

    def traces_of(self, stage: Stage) -> list[Trace]:
        """Return them in the order of their seeds."""
        return [trace for seed in sorted(self.traces) for trace in self.traces[seed].get(stage, ())]


@contextlib.contextmanager
def listening(shortcuts: Mapping[Stage, Any]) -> Iterator[dict[Stage, list[Trace]]]:
    """Collect the traces of the requests that end in a block."""
    traces: dict[Stage, list[Trace]] = {stage: [] for stage in shortcuts}
    try:
        for stage, shortcut in shortcuts.items():
            shortcut.traces = traces[stage]
        yield traces
    finally:
        for shortcut in shortcuts.values():
            shortcut.traces = None


class Judge:
    def __init__(self, stages: Sequence[Stage], run: Callable[[int], Any], deadline: float, eager: bool) -> None:
        """With `eager`, the references come from the original code rather than from the exact engines."""
        self.stages, self.deadline, self._run, self._eager = stages, deadline, run, eager
        self._references: dict[int, list[Item]] = {}
        self._exact_seconds: dict[int, float] = {}
        self._plain: dict[int, float] = {}  # those that were taken with nothing watching, and whole loops whole
        self.reserve = 0.0  # seconds before the deadline that are spoken for

    @property
    def request_seconds(self) -> float:
        return statistics.median(self._exact_seconds.values()) if self._exact_seconds else 0.0

    def check_time(self) -> None:
        if time.monotonic() + self.request_seconds > self.deadline - self.reserve:
            raise OutOfTime

    @contextlib.contextmanager
    def overtime(self) -> Iterator[None]:
        """A confirmed plan is not given up for want of a few more requests."""
        try:
            self.reserve = -math.inf
            yield
        finally:
            self.reserve = 0.0

    def install(self, shortcuts: Mapping[Stage, Shortcut]) -> None:
        is_open = bool(shortcuts) and not any(item.is_whole for item in shortcuts.values())
        for stage in self.stages:
            stage.shortcut, stage.is_open = shortcuts.get(stage), is_open

    def watch(self, shortcuts: Mapping[Stage, Shortcut], seed: int) -> list[Item]:
        """Perform a request under shortcuts that change nothing."""
        items, self._exact_seconds[seed] = self._request(shortcuts, seed)
        self._plain |= {} if shortcuts else {seed: self._exact_seconds[seed]}
        if not self._eager:
            self._references[seed] = items
        return items

    def score(self, shortcuts: Mapping[Stage, Shortcut], seeds: Iterable[int], floor: float) -> Trial:
        """Stop at the first sample below the floor."""
        trial = Trial()
        for seed in seeds:
            expected = self._reference(seed)
            with listening(shortcuts) as trial.traces[seed]:
                actual, _ = self._request(shortcuts, seed)
            trial.scores[seed], error = compare(actual, expected)
            trial.error = max(trial.error, error)
            if min(trial.scores[seed]) < floor:
                break
        return trial

    def speedup(self, shortcuts: Mapping[Stage, Shortcut]) -> float:
        """Time a few requests with nothing listening, as a user would get them."""
        lossy = [self._request(shortcuts, seed)[1] for seed in list(self._exact_seconds)[:_TIMED]]
        return statistics.median(self._plain.values()) / statistics.median(lossy)

    def _reference(self, seed: int) -> list[Item]:
        if seed not in self._exact_seconds:
            self.watch({}, seed)
        if seed not in self._references:
            self._references[seed], _ = self._request({}, seed, eager=True)
        return self._references[seed]

    def _request(self, shortcuts: Mapping[Stage, Shortcut], seed: int, eager: bool = False) -> tuple[list[Item], float]:
        self.check_time()
        self.install(shortcuts)
        routers = [stage.router for stage in self.stages if stage.router]
        for router in routers:  # A seed comes round many times here, and must cost what a new one would.
            for part in ("conditioning", "step"):
                router.routes.kept.parts[part].clear()
        weights = [tensor for router in routers if router.latest for tensor in router.latest.weights.tensors[:1]]
        with standing_aside() if eager else contextlib.nullcontext(), Stopwatch(weights) as watch:
            output = perform(self._run, seed)
        return items_in(output), watch.seconds
