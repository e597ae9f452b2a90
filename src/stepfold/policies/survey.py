"""Find the method that runs a sampling loop, by counting the calls of the layers inside each method."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepfold.base.calls import Call
from stepfold.base.timing import now
from stepfold.capture.volatile import Glance
from stepfold.errors import StageError
from stepfold.runtime.context import context
from stepfold.runtime.stage import LOOP_CALLS, Stage

# A first call whose layers have taken this long stops waiting for the verdict, and lets them have engines meanwhile.
_PATIENT_SECONDS, _PATIENT_CALLS = 20.0, 1100
_MAX_WITHHELD = 64
_FLEETING = (FunctionType, MethodType, partial, np.ndarray)


@dataclass
class Visit:
    """One call of a method."""

    stage: Stage
    call: Call | None  # its arguments, if it may be the first that the stage hears of
    layers: Counter[Stage] = field(default_factory=Counter)
    inner: list["Visit"] = field(default_factory=list)  # those of other methods that called any layer
    loops: list[Stage] = field(default_factory=list)  # the first two that were called as stages
    queues: bool = False  # It has added to a queue of its module's, or taken from one.
    value: Any = None

    @property
    def repeats(self) -> bool:
        return max(self.layers.values(), default=0) >= LOOP_CALLS

    @property
    def is_long(self) -> bool:
        """Tell it from one step with guidance."""
        return max(self.layers.values(), default=0) > LOOP_CALLS

    def core(self) -> "Visit | None":
        """Return the outermost call inside this one that does all its repeating, and could be a stage."""
        most = max(self.layers.values(), default=0)
        found = [visit for visit in self.inner if max(visit.layers.values()) == most]
        return None if len(found) != 1 else found[0].core() if found[0].takes_objects else found[0]

    def hands_down(self) -> "Visit | None":
        """Return the core if it is the better stage. Queues of observations and actions must lie outside that."""
        core = self.core()
        return core if core and (core.layers == self.layers or self.queues or self.takes_objects) else None

    def without_tensors(self) -> "Visit":
        return replace(self, call=None, value=None, inner=[core.without_tensors()] if (core := self.core()) else [])

    @property
    def takes_objects(self) -> bool:
        """Guards know a closure or an array by its identity, and the next call will bring another."""
        return bool(self.call) and any(isinstance(item, _FLEETING) for item in self.call.objects)  # type: ignore[union-attr]

    def leads_to(self, later: Call | None) -> bool:
        """Tell a step and the next, which share a sample or its conditioning, from two chunks."""
        if not (self.call and later):
            return False
        mine = {id(item) for item in (*self.call.tensors, *tree_leaves(self.value)) if isinstance(item, Tensor)}
        return any(id(tensor) in mine and tensor.is_floating_point() for tensor in later.tensors)


class Survey:
    """Lasts for one call of an outermost method. If that is its `first`, no engine is made for the layers inside."""

    def __init__(self, first: bool) -> None:
        self.visits: list[Visit] = []  # under way
        self.has_found = False  # a loop that is a stage
        self._withheld: list[tuple[Stage, Call | None]] = []  # the layers' first calls
        self._patient, self._start = first, now()

    def run(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any], is_early: bool) -> Any:
        """Run a method's original code. Only if this `is_early` among its calls is it worth looking for queues."""
        outer = self.visits[-1] if self.visits else None
        before = Glance(visit.stage.module) if is_early and self._patient else None
        self.visits.append(visit)
        try:
            value = visit.stage.original(*args, **kwargs)
        finally:
            self.visits.pop()
        if visit.repeats:
            visit.queues, visit.value = bool(before and Glance(visit.stage.module).queued_since(before)), value
        if outer and visit.layers:
            _add(outer, visit)
        return value

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any], always: bool = False) -> Call | None:
        try:
            return Call(args, kwargs) if always or self._patient else None
        except StageError:  # The stage will say so, if it becomes one.
            return None

    def meet_loop(self, loop: Stage) -> None:
        self._patient, self.has_found = False, True
        for visit in self.visits:
            visit.loops[1:] = [loop]

    def note_withheld(self) -> None:
        """There was no loop, so the layers are the stages, and `export` needs to know how they were called."""
        for stage, call in self._withheld:
            if call:
                stage.routing().ways.add(call)

    def stands_aside(self, stage: Stage) -> bool:
        """Count a layer's call, and tell whether its original code is to answer."""
        layers = self.visits[-1].layers
        layers[stage] += 1
        self._patient &= layers[stage] < _PATIENT_CALLS and now() - self._start < _PATIENT_SECONDS
        return self._patient and not (stage.permanent or (stage.router and stage.router.latest))

    def watch(self, stage: Stage, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a layer's original code. A loop may lie inside it."""
        outer = self.visits[-1]
        call = self.describe(args, kwargs) if outer.layers[stage] < LOOP_CALLS else None
        if call and len(self._withheld) < _MAX_WITHHELD:
            self._withheld.append((stage, call))
        inner: dict[Stage, int] = {}
        try:
            context.inner = inner
            return stage.original(*args, **kwargs)
        finally:
            context.inner = None
            visit = Visit(
                stage, call, Counter({key: count for key, count in inner.items() if key.method == stage.method})
            )
            if stage.may_loop and visit.is_long and outer.layers[stage] == 1:
                outer.layers[stage], visit.layers[stage] = 0, 1
                _add(outer, visit)
            else:
                outer.layers += visit.layers


def _add(outer: Visit, visit: Visit) -> None:
    outer.layers += visit.layers
    outer.inner += [visit] if len(outer.inner) < _MAX_WITHHELD else []
