"""From a recording to a route: plan it, load its engines, and compare them with what the original gave."""

import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from stepfold import backends
from stepfold.backends.cpu import spots
from stepfold.backends.cpu.replay import PLAIN_CALLS
from stepfold.backends.profiles import Profile
from stepfold.base import background, machine
from stepfold.base.accuracy import all_finite, check
from stepfold.base.lru import LRU
from stepfold.base.options import Options
from stepfold.base.progress import announce
from stepfold.base.tensors import text_digest
from stepfold.base.timing import Stopwatch, race
from stepfold.capture.pattern import Pattern, Patterns, bind
from stepfold.capture.program import to_graph
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Recording
from stepfold.engines.load import Order
from stepfold.engines.plan import Plan
from stepfold.errors import MismatchError, UnavailableError, summarise
from stepfold.graph.exchanges import alone
from stepfold.passes import REASSOCIATING
from stepfold.reports import StageReport
from stepfold.runtime import readback, trials
from stepfold.runtime.refusals import Refusal, Refusals
from stepfold.runtime.roles import LONG, Roles
from stepfold.runtime.routes import MAX_ROUTES, Routes
from stepfold.runtime.run import Choice, Route, Run, name_weights, route_key
from stepfold.runtime.sizes import ELASTICITY, suits_one_engine, suits_spot_checks
from stepfold.weights.dense import Weights

logger = logging.getLogger("stepfold")

# The original must win by this factor and these seconds, since an engine gains more as its results are reused.
EAGER_MARGIN = (1.25, 1e-3)
# After this many calls in a row that found no route, numbers that change are inputs; and nothing more is loaded until
# two calls agree.
_RESTLESS, _UNSTEADY = 2, 5
_QUIET_SECONDS = 1.5
_BRIEF_WORK = 4e9


class Checker:
    """Not thread-safe: the router holds a lock around `check`."""

    def __init__(self, options: Options, tally: StageReport, refusals: Refusals) -> None:
        self.options, self._tally, self._refusals = options, tally, refusals
        self.routes, self.doubted = Routes(tally), WeakSet[Route]()
        self.horizon = 1.0  # see `trials.worthwhile`
        self._patterns, self._choices = Patterns(), LRU[str, Choice](4 * MAX_ROUTES)
        self._trying: Sequence[Choice] = ()
        self._on_triton = False
        self._last: object = None

    def check(self, recorder: Recorder, recording: Recording, roles: Roles, misses: int) -> Run | Refusal:
        """Return a run whose outputs match those of a real call, which `misses` calls with no route came before."""
        options, values = self.options, recorder.values
        first = self.options.starts_on
        # One graph serves all sizes if a backend takes seconds to build, or if planning costs as much as many calls.
        hasty = any(route.outline == recording.outline and suits_one_engine(route) for route in self.routes.values())
        ranged = (backends.get(first).SIZES != "exact" or hasty) and "ranges" not in options.skip
        ranged = ranged and not (recorder.speculates or recording.exchanges)
        weights = self.routes.watch(values.held)
        pattern = self._patterns.fit(
            recording, values, weights.digests, recorder.from_arguments, ranged, misses >= _RESTLESS, recorder.inventory
        )
        weights = self.routes.watch(pattern.divide(values.held)[0]) if pattern.state else weights
        exactly = recording.key, pattern, text_digest(weights.digests, values.scalars)
        steady, self._last = misses < _UNSTEADY or self._last == exactly, exactly
        if refusal := self._refusals.find(recording.outline) or self._refusals.find(exactly):
            return refusal
        if not steady:  # After each pause two calls are recorded, to see whether they agree.
            return Refusal("its weights or its operations change at every call" if misses % 2 == 0 else None)
        # A call that fills a cache is not like the next one, and to plan a long one takes time.
        fills_cache = recorder.keeps_tensors and not misses and roles.suggest_loop and len(recording.steps) >= LONG
        if (fills_cache and not recorder.speculates) or not roles.decide(recording, waits=first != "torch"):
            return Refusal()
        if recorder.following and (run := self._try_cheaply(recorder, recording, roles, pattern, weights)):
            return run
        recorder.catch_up()
        self._tally.eager_ms = self._tally.eager_ms if background.is_worker() else recorder.seconds * 1e3
        retreats: list[str] = []
        while True:
            try:
                with alone():
                    verdict = self._try(recorder, recording, roles, pattern, weights)
            except Exception as error:  # Runtimes and compilers raise what they like.
                if isinstance(error, UnavailableError) and options.backend != "auto":
                    raise  # The user asked by name for something that cannot run.
                reason, exhausted = summarise(error), machine.is_exhausted(error)
                differs = isinstance(error, MismatchError)
            else:
                self._tally.retreats += retreats
                if isinstance(verdict, Refusal):
                    return self._refusals.add(exactly, verdict, math.inf)
                return Refusal() if recording.exchanges else verdict  # Only the original's run had the others' values.
            self.routes.discard(route_key(recording, values.held))
            if differs and not all_finite(recorder.outputs):
                self.options = options
                return Refusal("the original gave infinities or NaNs, so there is nothing to check against")
            if not (retreat := self._retreat(reason, exhausted, bool(pattern.sizes))):
                self.options, key = options, exactly if exhausted or differs else recording.outline
                return self._refusals.add(key, Refusal(reason, fault=True, delegate=True), 8 if exhausted else math.inf)
            pattern = replace(pattern, sizes=()) if "ranges" in self.options.skip else pattern
            retreats.append(retreat)

    def doubt(self, route: Route, error: Exception) -> None:
        """A route has failed on a call, so it is checked again before the next."""
        self.doubted.add(route)
        if machine.is_exhausted(error) and self.options.memory != "low":
            self._tally.retreats.append(self._retreat(summarise(error), True, False))

    def vouches(self, route: Route) -> bool:
        """Tell whether a route lets its operations do with spot checks at other sizes."""
        is_sound = route.plan.options is self.options and route not in self.doubted
        return is_sound and not route.plan.is_loop and suits_spot_checks(route)

    def _try_cheaply(
        self, recorder: Recorder, recording: Recording, roles: Roles, pattern: Pattern, weights: Weights
    ) -> Run | None:
        """Check a new size of operations that have passed with these weights. The original does no arithmetic."""
        alike = (route for route in self.routes.values() if route.outline == recording.outline and self.vouches(route))
        known = next((route for route in alike if (route.weights, route.pattern) == (weights, pattern)), None)
        if not known or known.plan.roles != roles.current or self.routes.get(route_key(recording, weights.tensors)):
            return None
        try:
            _, route = self._prepare(recorder, recording, roles, pattern, weights)
            if route.merged != known.merged or any(choice.backend != "torch" for choice in route.choices):
                return None
            seconds = known.eager_seconds * sum(route.work) / sum(known.work)
            run = (route := replace(route, finite=True, eager_seconds=seconds)).start(recorder.call, recorder.values)
            assert run
            with spots.checking():
                actual, run.checked = run.outputs(recall=False), True
            kinds = [[(item.shape, item.dtype) for item in tensors] for tensors in (actual, recorder.outputs)]
            if kinds[0] != kinds[1] or not all_finite(actual):
                raise MismatchError("the engine's results are not finite, or have other shapes than the original's")
        except Exception as error:  # The full check meets it again, and retreats.
            logger.info("%s gets a full check at a new size: %s", self._tally.name, summarise(error))
            self.routes.kept.clear()
            return None
        self._tally.checks += 1
        self._tally.spot_checks += 1
        self.routes.add(route)
        return run

    def _prepare(
        self, recorder: Recorder, recording: Recording, roles: Roles, pattern: Pattern, weights: Weights
    ) -> tuple[Order, Route]:
        """Return a route that has not been checked."""
        scalars, self._trying = recorder.values.scalars, ()
        title, shown = (
            f"{self._tally.name}: preparing its engines",
            self.options.progress and not background.is_worker(),
        )
        with announce(title, shown, _QUIET_SECONDS), contextlib.ExitStack() as pause:
            pause.enter_context(machine.collector_paused())
            plan, numbers = self._plan(recorder, recording, roles, pattern), pattern.numbers(scalars) or {}
            sizes = (pattern.sizes and bind(pattern.sizes, recording.sizes)) or {}
            merged = {name: numbers[name] for name in plan.merged}
            twin = next((route for route in self.routes.values() if route.plan is plan), None)
            elastic = bool(sizes) and self.options.starts_on == "torch"
            profile = Profile.near(sizes, ELASTICITY) if elastic else Profile.scaled(sizes, dict(pattern.degrees))
            order = Order(plan, profile, name_weights(pattern, weights, merged), elastic=elastic)
            self._trying = choices = [
                self._choices.get(part.key) or self._choices.put(part.key, trials.recall(plan, part))
                for part in plan.parts
            ]
            if any(backends.get(choice.backend).build for choice in choices):  # A build can take minutes.
                pause.close()
            self._on_triton = plan.device.type == "cuda" and any(choice.backend == "torch" for choice in choices)
            way = recording.outline, route_key(recording, weights.tensors)[1]
            engines = self.routes.engines(order, choices, way, (weights, *merged.values()))
            work = twin.work if twin and elastic else plan.work(sizes)
            rest = choices, self.routes.kept, work, False, recorder.seconds
            return order, Route(recording, pattern, plan, sizes, weights, merged, engines, *rest)

    def _try(
        self, recorder: Recorder, recording: Recording, roles: Roles, pattern: Pattern, weights: Weights
    ) -> Run | Refusal:
        call, values, expected = recorder.call, recorder.values, recorder.outputs
        if recording.exchanges:
            expected = list(map(recording.replay(values, recording.outputs).__getitem__, recording.outputs))
        order, route = self._prepare(recorder, recording, roles, pattern, weights)
        plan, choices = route.plan, route.choices
        # Looking for overflow makes the host wait, and torch's own GPU kernels overflow only where the original does.
        trusted = choices[-1].backend in ("torch", "inductor") and any(map(readback.is_remote, expected))
        route = replace(route, finite=not (trusted or recording.exchanges) and all_finite(expected))
        while True:
            run = route.start(call, values)
            assert run
            with Stopwatch(call.tensors) as watch:
                actual, run.checked = run.confirmed(recall=False), True
            if (trial := next(trials.worthwhile(route, self.horizon), None)) is None:
                break
            trials.hold(run, *trial, partial(self.routes.loader.load, order, plan.parts[trial[0]], trial[1]))
            route = replace(route, engines=self.routes.engines(order, choices, route.way, route.version))
        self._tally.checks += 1
        self._tally.error = max(self._tally.error or 0.0, check(actual, expected, plan.limit))

        if (
            background.is_worker()
            and plan.device.type == "cpu"
            and not plan.is_remote
            and sum(route.work) < _BRIEF_WORK
        ):
            run.repeat(PLAIN_CALLS + 1)  # A small engine records its launches on one of its first calls.

        # Calls on a GPU return before their work is done, so this is the only time that it is measured.
        timed = self.options.backend == "auto" and not background.is_worker()  # It is stopped at any moment.
        if timed and is_slower(watch.seconds, recorder.seconds):
            with Stopwatch(call.tensors) as watch:  # A first run may have loaded kernels.
                run.outputs(recall=False)
        doubtful = is_slower(watch.seconds, recorder.seconds) or choices[-1].fastest == math.inf
        if timed and doubtful:
            eager, engine = race(
                [lambda: recording.replay(values, ()), lambda: run.outputs(recall=False)], call.tensors
            )
            choices[-1].count(engine)
            if is_slower(engine, eager):
                self.routes.discard(route_key(recording, values.held))
                return Refusal(f"it takes {eager * 1e3:.1f} ms, and the engine {engine * 1e3:.1f} ms")
        self.routes.add(route)
        return run

    def _plan(self, recorder: Recorder, recording: Recording, roles: Roles, pattern: Pattern) -> Plan:
        current = roles.current or {}
        for known, its_pattern, plan in self.routes.plans():
            fits = known.outline == recording.outline if pattern.sizes else known.key == recording.key
            if fits and its_pattern == pattern and plan.options is self.options:
                return plan if plan.roles == current else plan.with_roles(current)
        graph = to_graph(recording, pattern, recorder.values.scalars)
        if recorder.speculates:
            remote = any(map(readback.is_remote, (*recorder.values.input, *recorder.values.held)))
            return Plan.of_loop(graph, current, remote, self.options, self.routes.nbytes)
        return Plan.of(graph, current, not pattern.restless, self.options, self.routes.nbytes)

    def _retreat(self, reason: str, exhausted: bool, ranged: bool) -> str:
        """Give up whatever is most likely to blame for a failure, and say what; or nothing, if nothing is left."""
        options, used = self.options, self._tally.passes.keys() - self.options.skip
        chosen = [choice for choice in self._trying if choice.backend != "torch" and options.backend == "auto"]
        if exhausted and options.memory != "low":
            self.options, action = replace(options, memory="low"), "changed to memory='low'"
            self.routes.drop(self.routes.values())
            self.routes.loader.forget_stored()
        elif used & REASSOCIATING:
            self.options = replace(options, skip=options.skip | REASSOCIATING)
            action = f"gave up {' and '.join(sorted(used & REASSOCIATING))}"
        elif "single_frame" in used:  # In bf16, a 2-D convolution's sums round otherwise than a 3-D one's.
            self.options, action = replace(options, skip=options.skip | {"single_frame"}), "gave up single_frame"
        elif self._on_triton and "triton" not in options.skip:
            self.options, action = replace(options, skip=options.skip | {"triton"}), "gave up its Triton kernels"
        elif ranged:
            self.options, action = replace(options, skip=options.skip | {"ranges"}), "gave up one graph for all sizes"
        elif chosen:
            action = f"went from {chosen[-1].backend} to torch"
            for choice in chosen:
                choice.trials[choice.backend], choice.backend = reason, "torch"
        else:
            return ""
        logger.info("%s %s: %s", self._tally.name, action, reason)
        return f"{action}: {reason}"


def is_slower(seconds: float, eager: float) -> bool:
    return seconds > EAGER_MARGIN[0] * eager + EAGER_MARGIN[1]
