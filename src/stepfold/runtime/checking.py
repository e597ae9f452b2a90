"""Make the engines for a call, and compare them with the original: capture, rewrite, split, build, check, time."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from stepfold.base import machine
from stepfold.base.accuracy import check
from stepfold.base.calls import Call, rebuild_arguments
from stepfold.base.options import Options
from stepfold.base.progress import announce
from stepfold.base.timing import Stopwatch, race
from stepfold.capture import Capture, Observation, capture
from stepfold.engines.load import Engines
from stepfold.engines.plan import Plan
from stepfold.errors import StageError, summarise
from stepfold.passes import REASSOCIATING
from stepfold.reports import StageReport
from stepfold.runtime import trials
from stepfold.runtime.family import Family
from stepfold.runtime.route import Route, Run
from stepfold.runtime.tracker import Tracker, weights_for
from stepfold.watch import Snapshot

# The original must win by this factor and these seconds, since an engine gains more as its results are reused.
EAGER_MARGIN = (1.25, 1e-3)


@dataclass
class Pending:
    """A call, with all that decides which engines can answer it."""

    call: Call
    state: Snapshot
    family: Family
    numbers: dict[str, float]
    key: Hashable  # its family and its exact shapes

    def version(self, plan: Plan) -> Hashable:
        """Identify the weights, and the numbers that the plan treats as weights."""
        return self.state.values, *map(self.numbers.__getitem__, plan.settled)


class Checker:
    def __init__(self, tracker: Tracker, options: Options, tally: StageReport) -> None:
        self._tracker, self._options, self._tally = tracker, options, tally
        self.engines = Engines(tally, self._building)
        self.foresight = 1.0  # see `trials.worthwhile`

    def start(self, route: Route, pending: Pending) -> Run:
        weights = partial(weights_for, route.plan.settled, pending.state, pending.numbers)
        engines = self.engines.get(route.plan, route.sizes, pending.version(route.plan), weights)
        return Run(route, engines, self.engines.memos, pending.call, pending.numbers)

    def checked_run(
        self, pending: Pending, seen: Observation, original: Callable[..., Any]
    ) -> tuple[Run, Sequence[Tensor]]:
        """Return a run whose outputs match what the original gave, or raise."""
        family = pending.family
        while True:
            found = family.find(pending.call, pending.numbers) or self._capture(pending, original)
            plan = family.plan(found, self._tracker.live, self.engines.nbytes)
            try:
                return self._check(plan, pending, seen, original)
            except Exception as error:
                if not self._retreat(plan, family, error):
                    raise
            self.engines.clear()

    def _retreat(self, plan: Plan, family: Family, error: Exception) -> bool:
        """Give up whatever is most likely to blame for a failure. Return False if there is nothing left to give up."""
        chosen = [choice for choice in plan.choices.values() if choice.backend != "torch"]
        if machine.is_exhausted(error) and plan.memory != "low":
            plan.memory = "low"
        elif any(self._tally.passes.get(name) for name in REASSOCIATING - plan.skip):
            plan.skip |= REASSOCIATING
        elif plan.device.type == "cuda" and "triton" not in plan.skip and len(chosen) < len(plan.choices):
            plan.skip |= {"triton"}
        elif chosen and self._options.backend == "auto":
            for choice in chosen:
                choice.trials[choice.backend], choice.backend = summarise(error), "torch"
        elif plan.capture in family.stored:  # The code may have changed in a way that the store's key misses.
            family.discard(plan.capture)
        else:
            return False
        return True

    def _capture(self, pending: Pending, original: Callable[..., Any]) -> Capture:
        with self._building("capturing"):
            dynamic = pending.family.varying_dimensions(pending.call)
            made = capture(original, self._tracker.current(), pending.call, dynamic)
        pending.family.add(made)
        return made

    def _check(
        self, plan: Plan, pending: Pending, seen: Observation, original: Callable[..., Any]
    ) -> tuple[Run, Sequence[Tensor]]:
        call, sizes = pending.call, plan.capture.bind(pending.call.tensors)
        if seen.result is None or sizes is None:
            raise StageError("the captured graph does not hold for the call that it was captured on")
        route = Route(plan, sizes, seen.result)

        def same_draws() -> AbstractContextManager[None]:
            return seen.random_state.replayed() if plan.step.random else contextlib.nullcontext()

        while True:
            run = self.start(route, pending)
            with same_draws(), Stopwatch(call.tensors) as watch:
                outputs = run.outputs(recall=False)
            trial = next(trials.worthwhile(route, self.foresight), None)
            if trial is None:
                break
            weights = weights_for(plan.settled, pending.state, pending.numbers)
            trials.hold(run, *trial, partial(self.engines.candidate, plan, *trial, sizes, weights))
        self._tally.checks += 1
        self._tally.error = max(self._tally.error or 0.0, check(outputs, seen.result.tensors, plan.limit))
        route.checked = pending.version(plan)

        (factor, slack), choice = EAGER_MARGIN, plan.choices[plan.step]
        # Calls on a GPU return before their work is done, so this is the only time that it is measured.
        doubtful = watch.seconds > factor * seen.seconds + slack or choice.fastest == math.inf
        if self._options.backend == "auto" and not plan.raced and doubtful:
            with same_draws():
                eager, engine = race(
                    [partial(_repeat, original, call), partial(run.outputs, recall=False)], call.tensors
                )
            plan.raced = True
            choice.count(engine)
            if engine > factor * eager + slack:
                plan.verdict = f"it takes {eager * 1e3:.1f} ms, and the engine {engine * 1e3:.1f} ms"
        return run, outputs

    @contextlib.contextmanager
    def _building(self, title: str) -> Iterator[None]:
        self._tally.builds += 1
        with Stopwatch() as watch, announce(f"{self._tally.name}: {title}", self._options.progress):
            yield
        self._tally.build_seconds += watch.seconds


def _repeat(original: Callable[..., Any], call: Call) -> None:
    args, kwargs = rebuild_arguments(call, call.tensors, call.numbers)
    original(*args, **kwargs)
