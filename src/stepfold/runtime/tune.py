"""Decide what answers each call of a stage: checked engines, a check, or the original code."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from stepfold.base import machine
from stepfold.base.accuracy import all_finite
from stepfold.base.calls import Call, copy_call
from stepfold.base.options import Options
from stepfold.capture import Observation, number_names, observe
from stepfold.capture.observe import autocast_state
from stepfold.errors import UnavailableError, summarise
from stepfold.reports import StageReport
from stepfold.runtime import trials
from stepfold.runtime.checking import Checker, Pending
from stepfold.runtime.family import Family
from stepfold.runtime.overlap import HeadStart
from stepfold.runtime.route import Route, Run
from stepfold.runtime.tracker import Tracker

MAX_FAMILIES = 12
MAX_SHAPES = 256
# A first call may fill a cache. A stage that changes itself on this many calls running has state.
_STRIKES = 3
_MAX_FAILURES = 3
# A stage that repeats a submodule and is longer than this is a loop, and its submodules are the stages.
_MAX_UNROLLED = 4000

T = TypeVar("T")


@dataclass
class Decline:
    """The original code answers this call."""

    reason: str | None = None  # None while the stage is being watched
    fault: bool = False  # it earns a warning, or an error under `strict`
    delegate: bool = False  # submodules may use engines of their own
    is_loop: bool = False


class Tuner:
    """Not thread-safe: the stage holds a lock around each method."""

    def __init__(self, module: nn.Module, method: str, options: Options, tally: StageReport) -> None:
        self._options, self._tally = replace(options, backend=options.backend_for(tally.name)), tally
        self.tracker = Tracker(module, method)
        self.checker = Checker(self.tracker, self._options, tally)
        self.head_start = HeadStart()
        self._families: OrderedDict[Any, Family] = OrderedDict()
        self._routes: OrderedDict[Hashable, list[Route]] = OrderedDict()
        self._failed: OrderedDict[Hashable, str] = OrderedDict()
        self._strikes: tuple[int, str, object] = (0, "", None)
        self._repeats: tuple[object, int] = (None, 0)
        self.audit = False  # compare every call with the original
        self.preparations = 0  # calls that went to watching, or to the first check of a plan
        self.latest: Route | None = None
        self.example: tuple[Call, Family] | None = None  # the latest call of a new kind or shape, for `export`

    def route(self, call: Call) -> Run | Pending | Decline:
        state = self.tracker.current()
        if state.walk.obstacle:
            return Decline(state.walk.obstacle, fault=True, delegate=not state.walk.managed)
        strikes, effect, classes = self._strikes
        if strikes >= _STRIKES and classes == state.walk.classes:
            return Decline(effect, fault=True, delegate=True)
        kinds = tuple((tensor.ndim, tensor.dtype, tensor.device) for tensor in call.tensors)
        identity = (state.structure, call.skeleton, kinds, autocast_state(), machine.tf32())
        family = _touch(self._families, identity, lambda: self._new_family(identity, call), MAX_FAMILIES)
        if family.is_loop or family.unfit:
            return Decline(family.unfit, fault=not family.is_loop, delegate=True, is_loop=family.is_loop)
        family.history.add(call)
        if family.is_learning:
            self.preparations += 1
            self.example = copy_call(call), family
            return Decline()
        numbers = number_names(call.numbers, state.dials)
        self.tracker.note_call(state, numbers, self.latest.plan.settled if self.latest else ())
        if self.tracker.weights_are_restless:
            return Decline("its weights change before every call")
        return self._route_by_shape(
            Pending(call, state, family, numbers, (family, *((t.shape, t.stride()) for t in call.tensors)))
        )

    def _route_by_shape(self, pending: Pending) -> Run | Pending | Decline:
        family, routes = pending.family, self._routes.get(pending.key, ())
        if reason := self._failed.get((pending.key, pending.state.values)):
            return Decline(reason, fault=True)
        route = next((item for item in routes if item.plan.capture.accepts(pending.numbers)), None)
        if route is None:
            return self._wait_for_numbers(pending) or pending
        self._routes.move_to_end(pending.key)
        if route.plan.verdict:
            return Decline(route.plan.verdict)
        family.review_roles(route.plan, route.sizes, lambda: self.checker.engines.nbytes)
        stale = route.checked != pending.version(route.plan) or not family.is_current(route.plan, self.tracker.live)
        if stale or self.audit or any(trials.worthwhile(route, self.checker.foresight)):
            return pending
        try:
            run = self.checker.start(route, pending)
        except Exception:  # An evicted engine failed to come back. A check knows what to do about that.
            return pending
        self.latest = route
        return run

    def settle(
        self, pending: Pending, original: Callable[..., Any], repeats_submodule: Callable[[], bool]
    ) -> tuple[Any, Run | Decline]:
        """Run the original and compare an engine with it. Returns the call's result, and who produced it."""
        self.example = copy_call(pending.call), pending.family
        seen = observe(original, pending.call, lambda: self.tracker.current().walk.tensors)
        family, repeats = pending.family, repeats_submodule()
        self._tally.eager_ms = seen.seconds * 1e3
        if repeats and (seen.operations > _MAX_UNROLLED or seen.effect):
            family.is_loop = True
            return seen.value, Decline(is_loop=True)
        if decline := self._side_effect(pending, seen):
            return seen.value, decline
        known = list(family.plans.values())
        try:
            run, outputs = self.checker.checked_run(pending, seen, original)
        except UnavailableError:  # The user asked by name for something that cannot run.
            raise
        except Exception as error:  # Runtimes and compilers raise what they like.
            return seen.value, self._give_up(pending, seen, summarise(error), repeats)
        route = self.latest = run.route
        self.preparations += route.plan not in known or route.plan.choices[route.plan.step].runs == 1
        routes = _touch(self._routes, pending.key, list, MAX_SHAPES)
        routes[:] = [
            route,
            *(item for item in routes if item.plan.capture in family.plans.keys() - {route.plan.capture}),
        ]
        if route.plan.verdict:
            self.checker.engines.clear()
            return seen.value, Decline(route.plan.verdict)
        return route.result(outputs, pending.call, edit_arguments=False), run

    def recover(self, run: Run, error: Exception) -> None:
        """An engine failed on a call that the original could answer, so check it again before the next one."""
        run.route.checked = None
        if machine.is_exhausted(error):
            run.route.plan.memory = "low"
            self.checker.engines.clear()

    def _new_family(self, identity: tuple[Any, ...], call: Call) -> Family:
        earlier = [family.roles for key, family in self._families.items() if key[1:] == identity[1:]]
        return Family(identity, call, self._options, earlier[-1] if earlier else None)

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

    def _give_up(self, pending: Pending, seen: Observation, reason: str, repeats: bool) -> Decline:
        family = pending.family
        self.checker.engines.clear()
        self._routes.pop(pending.key, None)
        captured = family.find(pending.call, pending.numbers) is not None
        if captured and not all_finite(seen.result.tensors if seen.result else ()):
            return Decline("the original gave infinities or NaNs, so there is nothing to check against")
        family.failures += 1
        _touch(self._failed, (pending.key, pending.state.values), lambda: reason, MAX_SHAPES)
        family.is_loop = repeats and not captured
        if not captured or family.failures >= _MAX_FAILURES:
            family.unfit = reason
        return Decline(is_loop=True) if family.is_loop else Decline(reason, fault=True)


def _touch(table: OrderedDict[Any, T], key: Hashable, make: Callable[[], T], limit: int) -> T:
    """Look a key up in a table that keeps only its most recently used entries."""
    value = table.get(key)
    if value is None:
        value = table[key] = make()
        if len(table) > limit:
            table.popitem(last=False)
    table.move_to_end(key)
    return value
