"""From a recording to a route: plan it, load its engines, and compare them with what the original gave."""

import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor, nn

from stepfold import backends
from stepfold.backends.profiles import Profile
from stepfold.base import machine
from stepfold.base.accuracy import all_finite, check
from stepfold.base.calls import Call
from stepfold.base.lru import LRU
from stepfold.base.options import Options
from stepfold.base.tensors import text_digest
from stepfold.base.timing import Stopwatch, race
from stepfold.capture.pattern import Pattern, bind, exact, outline, widen
from stepfold.capture.program import to_graph
from stepfold.capture.recording import Recording, Values
from stepfold.engines.load import Held, Loaded, Loader, Order
from stepfold.engines.plan import Plan
from stepfold.errors import UnavailableError, summarise
from stepfold.passes import REASSOCIATING
from stepfold.passes.split import Part
from stepfold.reports import StageReport
from stepfold.runtime import readback, trials
from stepfold.runtime.refusals import Refusal, Refusals
from stepfold.runtime.roles import Roles
from stepfold.runtime.run import Choice, Kept, Route, Run, name_weights
from stepfold.weights.dense import Weights

logger = logging.getLogger("stepfold")

# The original must win by this factor and these seconds, since an engine gains more as its results are reused.
EAGER_MARGIN = (1.25, 1e-3)
# On a GPU each route holds a CUDA graph's buffers. Elsewhere its own size counts, which goes with its operations.
MAX_ROUTES, MAX_GPU_ROUTES, _MAX_OPERATIONS = 256, 16, 100_000


@dataclass(frozen=True)
class Evidence:
    """A call that the original has answered, with all its arithmetic."""

    call: Call
    recording: Recording
    values: Values
    outputs: Sequence[Tensor]
    seconds: float
    arguments: Mapping[int, int]  # the scalars that are one of the call's floats
    roles: Roles
    misses: int  # calls like it, in a row, that found no route


@dataclass(frozen=True)
class _Seen:
    """The latest call with some outline."""

    pattern: Pattern
    sizes: tuple[int, ...]
    held: Sequence[Hashable]
    changed: frozenset[int] = frozenset()  # the held tensors that have done so before
    scalars: Sequence[float] = ()


class Checker:
    """Owns one stage's routes. Not thread-safe: the router holds a lock around `check`."""

    def __init__(self, options: Options, tally: StageReport, refusals: Refusals) -> None:
        self.options, self._tally, self._refusals = options, tally, refusals
        self.routes = LRU[str, Route](MAX_ROUTES, _MAX_OPERATIONS)
        self.loader, self.kept = Loader(tally), Kept()
        self.horizon = 1.0  # see `trials.worthwhile`
        self._seen = LRU[str, _Seen](64)
        self._choices = LRU[str, Choice](4 * MAX_ROUTES)
        self._loaded: WeakValueDictionary[Hashable, Loaded] = WeakValueDictionary()
        self._last: Hashable = None
        self._trying: Sequence[Choice] = ()
        self.doubted = WeakSet[Route]()

    @property
    def nbytes(self) -> int:
        return self._bytes_with({}) + sum(table.size for table in self.kept.parts.values())

    def check(self, evidence: Evidence) -> Run | Refusal | None:
        """Return a run whose outputs match the original's. None means that calls like it are too unsteady to try."""
        shape, sizes = outline(evidence.recording.steps)
        shape = text_digest(shape, evidence.recording.outputs)
        pattern, weights = self._learn(evidence, shape, sizes)
        exactly = evidence.recording.key, pattern, text_digest(weights.digests, evidence.values.scalars)
        last, self._last = self._last, exactly
        if refusal := self._refusals.find(shape) or self._refusals.find(exactly):
            return refusal
        if evidence.misses >= 5 and last != exactly:
            return None
        if not evidence.roles.decide(shape, waits=self._first_backend() != "torch"):
            return Refusal()
        options, retreats = self.options, list[str]()
        while True:
            try:
                verdict = self._try(evidence, shape, sizes, pattern, weights)
                break
            except UnavailableError:  # The user asked by name for something that cannot run.
                raise
            except Exception as error:  # Runtimes and compilers raise what they like.
                reason, exhausted = summarise(error), machine.is_exhausted(error)
            self.routes.discard(evidence.recording.key)
            if "differs" in reason and not all_finite(evidence.outputs):
                self.options = options
                return Refusal("the original gave infinities or NaNs, so there is nothing to check against")
            if not (retreat := self._retreat(exhausted, pattern)):
                self.options, refusal = options, Refusal(reason, fault=True, delegate=True)
                self._refusals.add(
                    exactly if exhausted or "differs" in reason else shape, refusal, None, 8 if exhausted else math.inf
                )
                return refusal
            pattern = replace(pattern, sizes=()) if "ranges" in self.options.skip else pattern
            retreats.append(f"{retreat}: {reason}")
            logger.info("%s %s", self._tally.name, retreats[-1])
        self._tally.retreats += retreats
        return self._refusals.add(exactly, verdict, None, math.inf) if isinstance(verdict, Refusal) else verdict

    def drop(self, routes: Sequence[Route]) -> None:
        for route in routes:
            self.routes.discard(route.recording.key)
        for table in self.kept.parts.values() if routes else ():
            table.clear()

    def _learn(self, evidence: Evidence, shape: str, sizes: tuple[int, ...]) -> tuple[Pattern, Weights]:
        """Widen the pattern of calls with this outline, so that it fits this one."""
        values, seen = evidence.values, self._seen.get(shape)
        scalars = exact(values.scalars)
        if seen is None:
            names = {i: f"number_{argument}" for i, argument in evidence.arguments.items()}
            pattern = Pattern(tuple(names.get(i, value) for i, value in enumerate(scalars)))
        else:
            pattern = seen.pattern
            if bind(pattern.scalars, scalars) is None:
                pattern = replace(pattern, scalars=widen(pattern.scalars, scalars, "number"))
            if evidence.misses >= 2 and values.scalars != seen.scalars:
                pattern = replace(pattern, restless=True)
            # A backend that takes seconds to build gets one graph for all sizes.
            ranged = backends.get(self._first_backend()).SIZES != "exact" and "ranges" not in self.options.skip
            if ranged and bind(pattern.sizes or seen.sizes, sizes) is None:
                pattern = pattern.with_sizes(seen.sizes, sizes, evidence.call.tensors)
        weights = self.watch(values.held)
        held = list(zip(map(id, values.held), weights.digests, strict=True))
        changed = {i for i, item in enumerate(seen.held if seen else ()) if item != held[i]}
        if seen and (again := {i for i in changed & seen.changed if not isinstance(values.held[i], nn.Parameter)}):
            pattern = replace(pattern, state=tuple(sorted({*pattern.state, *again})))
        changed |= seen.changed if seen else set()
        self._seen.put(shape, _Seen(pattern, sizes, held, frozenset(changed), values.scalars))
        return pattern, self.watch(pattern.divide(values.held)[0]) if pattern.state else weights

    def watch(self, tensors: Sequence[Tensor]) -> Weights:
        """Routes on the same weights share the watch on them, and so can share engines."""
        known = {route.weights for route in self.routes.values()}
        same = (item for item in known if list(map(id, item.tensors)) == list(map(id, tensors)) and item.unchanged())
        return next(same, None) or Weights(list(tensors))

    def _try(
        self, evidence: Evidence, shape: str, sizes: tuple[int, ...], pattern: Pattern, weights: Weights
    ) -> Run | Refusal:
        call, recording, values, outputs = evidence.call, evidence.recording, evidence.values, evidence.outputs
        plan, named = self._plan(evidence, shape, pattern), bind(pattern.sizes, sizes) if pattern.sizes else {}
        numbers = pattern.numbers(values.scalars)
        assert named is not None and numbers is not None
        merged = {name: numbers[name] for name in plan.merged}
        order = Order(plan, Profile.scaled(named, dict(pattern.degrees)), name_weights(pattern, weights, merged))
        self._trying = choices = tuple(self._choice(plan, part) for part in plan.parts)
        # Looking for overflow makes the host wait, and torch's own GPU kernels overflow only where the original does.
        trusted = choices[-1].backend in ("torch", "inductor") and any(map(readback.is_remote, outputs))
        rest = choices, self.kept, plan.work(named), not trusted and all_finite(outputs), evidence.seconds
        while True:
            engines = self._engines(order, choices, recording.key, shape, (weights, *merged.values()))
            route = Route(recording, shape, pattern, plan, named, weights, merged, engines, *rest)
            run = route.start(call, values)
            assert run
            run.checked = True
            with Stopwatch(call.tensors) as watch:
                actual = run.outputs(recall=False)
            if (trial := next(trials.worthwhile(route, self.horizon), None)) is None:
                break
            trials.hold(run, *trial, partial(self.loader.load, order, plan.parts[trial[0]], trial[1]))
        self._tally.checks += 1
        self._tally.error = max(self._tally.error or 0.0, check(actual, outputs, plan.limit))

        # Calls on a GPU return before their work is done, so this is the only time that it is measured.
        doubtful = is_slower(watch.seconds, evidence.seconds) or choices[-1].fastest == math.inf
        if self.options.backend == "auto" and doubtful:
            contenders = [partial(recording.replay, values, ()), partial(run.outputs, recall=False)]
            eager, engine = race(contenders, call.tensors)
            choices[-1].count(engine)
            if is_slower(engine, eager):
                self.routes.discard(recording.key)
                return Refusal(f"it takes {eager * 1e3:.1f} ms, and the engine {engine * 1e3:.1f} ms")
        self.routes.put(recording.key, route, min(len(recording.steps), _MAX_OPERATIONS // 4))
        for older in self.routes.values()[:-MAX_GPU_ROUTES] if plan.device.type != "cpu" else ():
            self.routes.discard(older.recording.key)
        return run

    def _plan(self, evidence: Evidence, shape: str, pattern: Pattern) -> Plan:
        roles = evidence.roles.current or {}
        for route in self.routes.values():
            fits = route.outline == shape if pattern.sizes else route.recording.key == evidence.recording.key
            if fits and route.pattern == pattern and route.plan.options is self.options:
                return route.plan if route.plan.roles == roles else route.plan.with_roles(roles)
        graph = to_graph(evidence.recording, pattern, evidence.values.scalars)
        return Plan.of(graph, roles, not pattern.restless, self.options, self.nbytes)

    def _choice(self, plan: Plan, part: Part) -> Choice:
        return self._choices.get(part.key) or self._choices.put(part.key, trials.recall(plan, part))

    def _engines(
        self, order: Order, choices: Sequence[Choice], key: str, shape: str, version: tuple[Hashable, ...]
    ) -> tuple[Loaded, ...]:
        plan, sizes, found, loads = order.plan, order.profile.usual, list[Loaded](), False

        def make_room(incoming: Held, limit: int) -> None:
            routes = self.routes.values()
            stale = {item for item in {route.weights for route in routes} if not item.unchanged()}
            older = [r for r in routes if r.outline == shape and (r.weights, *r.merged.values()) != version]
            self.drop([*older, *(route for route in routes if route.weights in stale)])
            self.routes.discard(key)
            for route in self.routes.values():
                if self._bytes_with(incoming, found) > limit:
                    self.routes.discard(route.recording.key)

        # The step goes first: it has the most constants to take over from engines for older weights.
        for part, choice in zip(reversed(plan.parts), reversed(choices), strict=True):
            serves = backends.get(choice.backend).SIZES if part.dynamic else "any"
            fitted = tuple(sizes.values()) if serves == "exact" else ()
            name = part.key, choice.backend, fitted, id(plan.options), machine.describe(plan.device), version
            loaded = self._loaded.get(name)
            if loaded is None or (serves == "bounded" and not loaded.profile.covers(sizes)):
                loaded = self._loaded[name] = self.loader.load(
                    replace(order, make_room=make_room), part, choice.backend
                )
                loads = True
            found.append(loaded)
        self._tally.loads += loads
        return tuple(reversed(found))

    def _retreat(self, exhausted: bool, pattern: Pattern) -> str | None:
        """Give up whatever is most likely to blame for a failure, and say what. None if there is nothing left."""
        options, choices = self.options, self._trying
        chosen = [choice for choice in choices if choice.backend != "torch"]
        rounding = sorted(name for name in REASSOCIATING - options.skip if self._tally.passes.get(name))
        if exhausted and options.memory != "low":
            self.options = replace(options, memory="low")
            self.drop(self.routes.values())
            return "changed to memory='low'"
        if rounding:
            self.options = replace(options, skip=options.skip | REASSOCIATING)
            return f"gave up {' and '.join(rounding)}"
        if self._tally.passes.get("triton") and "triton" not in options.skip:
            self.options = replace(options, skip=options.skip | {"triton"})
            return "gave up its Triton kernels"
        if pattern.sizes:
            self.options = replace(options, skip=options.skip | {"ranges"})
            return "gave up one graph for all sizes"
        if chosen and options.backend == "auto":
            names = sorted({choice.backend for choice in chosen})
            for choice in chosen:
                choice.trials[choice.backend], choice.backend = "it failed", "torch"
            return f"went from {' and '.join(names)} to torch"
        return None

    def recheck(self, route: Route, exhausted: str | bool) -> None:
        """A route has failed on a call. If that was for lack of memory, `exhausted` says how."""
        self.doubted.add(route)
        if exhausted and self.options.memory != "low":
            self._tally.retreats.append(f"{self._retreat(True, route.pattern)}: {exhausted}")
            logger.info("%s %s", self._tally.name, self._tally.retreats[-1])

    def _first_backend(self) -> str:
        return self.options.first_choice if self.options.backend == "auto" else self.options.backend

    def _bytes_with(self, incoming: Held, more: Sequence[Loaded] = ()) -> int:
        engines = {*more, *(item for route in self.routes.values() for item in route.engines)}
        return sum(({key: size for item in engines for key, size in item.held.items()} | incoming).values())


def is_slower(seconds: float, eager: float) -> bool:
    return seconds > EAGER_MARGIN[0] * eager + EAGER_MARGIN[1]
