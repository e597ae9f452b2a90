"""Find the checked engines for a call, or make them: record, capture, rewrite, split, build, check, time."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from stepfold import machine, trials
from stepfold.accuracy import all_finite, check
from stepfold.calls import Call, rebuild_arguments
from stepfold.capture import Capture, Observation, capture, number_names, observe
from stepfold.capture.observe import autocast_state
from stepfold.engines import Engines
from stepfold.errors import StageError, summarise
from stepfold.family import Family
from stepfold.options import Options
from stepfold.passes import REASSOCIATING
from stepfold.progress import announce
from stepfold.reports import StageReport
from stepfold.route import Route, Run
from stepfold.timing import Stopwatch, race
from stepfold.tracker import Tracker, weights_for
from stepfold.watch import Snapshot

MAX_FAMILIES = 12
MAX_SHAPES = 256
# A first call may fill a cache. A stage that changes itself on this many calls running has state.
_STRIKES = 3
_MAX_FAILURES = 3
# A stage that repeats a submodule and is longer than this is a loop, and its submodules are the stages.
_MAX_UNROLLED = 4000
# The original must win by this factor and these seconds, since an engine gains more as its results are reused.
_EAGER_MARGIN = (1.25, 1e-3)

T = TypeVar("T")


@dataclass
class Decline:
    """The original code answers this call."""

    reason: str | None = None  # None while the stage is being watched
    fault: bool = False  # it earns a warning, or an error under `strict`
    delegate: bool = False  # submodules may use engines of their own
    is_loop: bool = False


@dataclass
class Pending:
    """A call that must run on the original code, and on an engine to compare with it."""

    call: Call
    state: Snapshot
    family: Family
    numbers: dict[str, float]
    key: Hashable


class Tuner:
    """Not thread-safe: the stage holds a lock around each method."""

    def __init__(self, module: nn.Module, method: str, options: Options, tally: StageReport) -> None:
        self._options, self._tally = options, tally
        self.tracker = Tracker(module, method)
        self.engines = Engines(tally, self._building)
        self._families: OrderedDict[Any, Family] = OrderedDict()
        self._routes: OrderedDict[Hashable, list[Route]] = OrderedDict()
        self._failed: OrderedDict[Hashable, str] = OrderedDict()
        self._strikes: tuple[int, str, object] = (0, "", None)
        self._repeats: tuple[object, int] = (None, 0)
        self.foresight = 1.0  # see `trials.worthwhile`
        self.audit = False  # compare every call with the original
        self.preparations = 0  # calls that went to watching, or to the first check of a plan
        self.latest: Route | None = None

    def route(self, call: Call) -> Run | Pending | Decline:
        state = self.tracker.current()
        if state.walk.obstacle:
            return Decline(state.walk.obstacle, fault=True, delegate=not state.walk.managed)
        strikes, effect, classes = self._strikes
        if strikes >= _STRIKES and classes == state.walk.classes:
            return Decline(effect, fault=True, delegate=True)
        kinds = tuple((tensor.ndim, tensor.dtype, tensor.device) for tensor in call.tensors)
        identity = (state.structure, call.skeleton, kinds, autocast_state())
        family = _touch(self._families, identity, lambda: self._new_family(identity, call), MAX_FAMILIES)
        if family.is_loop or family.unfit:
            return Decline(family.unfit, fault=not family.is_loop, delegate=True, is_loop=family.is_loop)
        family.history.add(call)
        if family.is_learning:
            self.preparations += 1
            return Decline()
        numbers = number_names(call.numbers, state.dials)
        self.tracker.note_call(state, numbers, self._settled(numbers))
        if self.tracker.weights_are_restless:
            return Decline("its weights change before every call")
        pending = Pending(call, state, family, numbers, (family, *((t.shape, t.stride()) for t in call.tensors)))
        if reason := self._failed.get((pending.key, state.values)):
            return Decline(reason, fault=True)
        route = next((item for item in self._routes.get(pending.key, ()) if item.plan.capture.accepts(numbers)), None)
        if route is None:
            return self._wait_for_numbers(pending) or pending
        self._routes.move_to_end(pending.key)
        if route.plan.verdict:
            return Decline(route.plan.verdict)
        family.review_roles(route.plan, route.sizes, lambda: self.engines.nbytes)
        stale = route.checked != self._version(route, pending) or not family.is_current(route.plan, self.tracker.live)
        if stale or self.audit or any(trials.worthwhile(route, self.foresight)):
            return pending
        try:
            return self._start(route, pending)
        except Exception:  # An evicted engine failed to come back. The slow path knows what to do about that.
            return pending

    def settle(
        self, pending: Pending, original: Callable[..., Any], repeats_submodule: Callable[[], bool]
    ) -> tuple[Any, Run | Decline]:
        """Run the original and compare an engine with it. Returns the call's result, and who produced it."""
        seen = observe(original, pending.call, lambda: self.tracker.current().walk.tensors)
        family, repeats = pending.family, repeats_submodule()
        self._tally.eager_ms = seen.seconds * 1e3
        if repeats and (seen.operations > _MAX_UNROLLED or seen.effect):
            family.is_loop = True
            return seen.value, Decline(is_loop=True)
        if decline := self._side_effect(pending, seen):
            return seen.value, decline
        try:
            run, outputs = self._checked_run(pending, seen, original)
        except Exception as error:  # Runtimes and compilers raise what they like.
            reason = summarise(error)
            self.engines.clear()
            self._routes.pop(pending.key, None)
            captured = family.find(pending.call, pending.numbers) is not None
            if captured and not all_finite(seen.result.tensors if seen.result else ()):
                return seen.value, Decline("the original gave infinities or NaNs, so there is nothing to check against")
            family.failures.append(reason)
            _touch(self._failed, (pending.key, pending.state.values), lambda: reason, MAX_SHAPES)
            family.is_loop = repeats and not captured
            if not captured or len(family.failures) >= _MAX_FAILURES:
                family.unfit = reason
            return seen.value, Decline(is_loop=True) if family.is_loop else Decline(reason, fault=True)
        if run.route.plan.verdict:
            self.engines.clear()
            return seen.value, Decline(run.route.plan.verdict)
        return run.route.result(outputs, pending.call, edit_arguments=False), run

    def recover(self, run: Run, error: Exception) -> None:
        """An engine failed on a call that the original could answer, so check it again before the next one."""
        run.route.checked = None
        if machine.is_exhausted(error):
            run.route.plan.memory = "low"
            self.engines.clear()

    def _new_family(self, identity: tuple[Any, ...], call: Call) -> Family:
        earlier = [family.roles for key, family in self._families.items() if key[1:] == identity[1:]]
        return Family(identity, call, self._options, earlier[-1] if earlier else None)

    def _settled(self, numbers: Mapping[str, float]) -> tuple[str, ...]:
        return tuple(name for name in self.latest.plan.settled if name in numbers) if self.latest else ()

    def _wait_for_numbers(self, pending: Pending) -> Decline | None:
        """Code that needs a number's exact value is captured again only for a value that stays."""
        if pending.family.refusals(pending.call) < 2 or pending.family.find(pending.call, pending.numbers):
            return None
        count = self._repeats[1] + 1 if self._repeats[0] == pending.numbers else 1
        self._repeats = pending.numbers, count
        return Decline("it needs the exact value of a number that keeps changing") if count <= _STRIKES else None

    def _side_effect(self, pending: Pending, seen: Observation) -> Decline | None:
        """Decline a stage that does more than compute its result, since an engine would leave that undone."""
        before, after = pending.state, self.tracker.current()
        # Scaling a LoRA for one call and scaling it back can leave a rounding error.
        same = before.values == after.values and all(map(math.isclose, before.dials, after.dials))
        effect = seen.effect or ("" if same else "it changes its own attributes as it runs")
        strikes = (self._strikes[0] if self._strikes[2] == after.walk.classes else 0) + 1 if effect else 0
        self._strikes = strikes, effect, after.walk.classes
        self.preparations += bool(effect)
        return Decline(effect if strikes > 1 else None, fault=strikes >= _STRIKES) if effect else None

    def _checked_run(
        self, pending: Pending, seen: Observation, original: Callable[..., Any]
    ) -> tuple[Run, Sequence[Tensor]]:
        family = pending.family
        while True:
            found = family.find(pending.call, pending.numbers) or self._capture(pending, original)
            plan = family.plan(found, self.tracker.live, self.engines.nbytes)
            try:
                return self._check(found, pending, seen, original)
            except Exception as error:
                tried = [part for part, choice in plan.choices.items() if choice.backend != "torch"]
                if machine.is_exhausted(error) and plan.memory != "low":
                    plan.memory = "low"
                elif tried and self._options.backend == "auto":  # The winner of a trial no longer works.
                    for part in tried:
                        plan.choices[part].trials[plan.choices[part].backend] = summarise(error)
                        plan.choices[part].backend = "torch"
                elif any(self._tally.passes.get(name) for name in REASSOCIATING - plan.skip):
                    plan.skip |= REASSOCIATING
                elif found in family.stored:  # The code may have changed in a way that the store's key misses.
                    family.discard(found)
                else:
                    raise
            self.engines.clear()

    def _capture(self, pending: Pending, original: Callable[..., Any]) -> Capture:
        with self._building("capturing"):
            dynamic = pending.family.varying_dimensions(pending.call)
            made = capture(original, self.tracker.current(), pending.call, dynamic)
        pending.family.add(made)
        return made

    def _check(
        self, found: Capture, pending: Pending, seen: Observation, original: Callable[..., Any]
    ) -> tuple[Run, Sequence[Tensor]]:
        call, plan, sizes = pending.call, pending.family.plans[found], found.bind(pending.call.tensors)
        if seen.result is None or sizes is None:
            raise StageError("the captured graph does not hold for the call that it was captured on")
        route = Route(plan, sizes, seen.result)
        self.preparations += not plan.choices[plan.step].runs

        def attempt() -> tuple[Run, Sequence[Tensor], float]:
            run = self._start(route, pending)
            with seen.random_state.replayed() if plan.step.random else contextlib.nullcontext():
                with Stopwatch(call.tensors) as watch:
                    outputs = run.outputs(recall=False)
            return run, outputs, watch.seconds

        run, outputs, seconds = attempt()
        while trial := next(trials.worthwhile(route, self.foresight), None):
            weights = weights_for(plan, pending.state, pending.numbers)
            trials.hold(run, *trial, partial(self.engines.candidate, plan, *trial, sizes, weights))
            run, outputs, seconds = attempt()
        self._tally.checks += 1
        self._tally.error = max(self._tally.error or 0.0, check(outputs, seen.result.tensors, plan.limit))
        factor, slack = _EAGER_MARGIN
        if self._options.backend == "auto" and not plan.raced and seconds > factor * seen.seconds + slack:
            with seen.random_state.replayed() if plan.step.random else contextlib.nullcontext():
                eager, seconds = race(
                    [partial(_repeat, original, call), partial(run.outputs, recall=False)], call.tensors
                )
            plan.raced = True
            if seconds > factor * eager + slack:
                plan.verdict = f"it takes {eager * 1e3:.1f} ms, and the engine {seconds * 1e3:.1f} ms"
        route.checked = self._version(route, pending)
        others = _touch(self._routes, pending.key, list, MAX_SHAPES)
        others[:] = [route, *(item for item in others if item.plan.capture in pending.family.plans.keys() - {found})]
        return run, outputs

    def _start(self, route: Route, pending: Pending) -> Run:
        weights = partial(weights_for, route.plan, pending.state, pending.numbers)
        engines = self.engines.get(route.plan, route.sizes, self._version(route, pending), weights)
        self.latest = route
        return Run(route, engines, self.engines.memos, pending.call, pending.numbers)

    @staticmethod
    def _version(route: Route, pending: Pending) -> Hashable:
        return pending.state.values, *map(pending.numbers.__getitem__, route.plan.settled)

    @contextlib.contextmanager
    def _building(self, title: str) -> Iterator[None]:
        self._tally.builds += 1
        with Stopwatch() as watch, announce(f"{self._tally.name}: {title}", self._options.progress):
            yield
        self._tally.build_seconds += watch.seconds


def _repeat(original: Callable[..., Any], call: Call) -> None:
    args, kwargs = rebuild_arguments(call, call.tensors, call.numbers)
    original(*args, **kwargs)


def _touch(table: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T], limit: int) -> T:
    """Look a key up in a table that keeps only its most recently used entries."""
    value = table.get(key)
    if value is None:
        value = table[key] = make()
        if len(table) > limit:
            table.popitem(last=False)
    table.move_to_end(key)
    return value
