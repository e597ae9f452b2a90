"""Find the method that runs a sampling loop, by counting the calls of the layers inside each method."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from stepfold.base.calls import Call
from stepfold.base.timing import now
from stepfold.errors import StageError
from stepfold.runtime.context import context
from stepfold.runtime.stage import LOOP_CALLS, Stage

# A first call whose layers have taken this long stops waiting for the verdict, and lets them have engines meanwhile.
_PATIENT_SECONDS, _PATIENT_CALLS = 20.0, 1100
_MAX_WITHHELD = 64


@dataclass
class Visit:
    """One call of a method."""

    stage: Stage
    call: Call | None  # its arguments, if it may be the first that the stage hears of
    layers: Counter[Stage] = field(default_factory=Counter)
    inner: list["Visit"] = field(default_factory=list)  # those of other methods that called any layer
    loops: list[Stage] = field(default_factory=list)  # the first two that were called as stages

    @property
    def repeats(self) -> bool:
        return max(self.layers.values(), default=0) >= LOOP_CALLS

    @property
    def is_long(self) -> bool:
        """Tell it from one step with guidance."""
        return max(self.layers.values(), default=0) > LOOP_CALLS

    def sole_inner(self) -> "Visit | None":
        """Return the call inside this one that holds all its layers, if there is one."""
        return self.inner[0] if len(self.inner) == 1 and self.inner[0].layers == self.layers else None


class Survey:
    """Lasts for one call of an outermost method. If that is its `first`, no engine is made for the layers inside."""

    def __init__(self, first: bool) -> None:
        self.visits: list[Visit] = []  # under way
        self.has_found = False  # a loop that is a stage
        self._withheld: list[tuple[Stage, Call | None]] = []  # the layers' first calls
        self._patient, self._start = first, now()

    def enter(self, stage: Stage, args: tuple[Any, ...], kwargs: dict[str, Any], describe: bool) -> Visit:
        self.visits.append(visit := Visit(stage, _describe(args, kwargs) if describe or self._patient else None))
        return visit

    def leave(self) -> None:
        visit = self.visits.pop()
        if self.visits and visit.layers:
            self.visits[-1].layers += visit.layers
            self.visits[-1].inner += [visit] if len(self.visits[-1].inner) < _MAX_WITHHELD else []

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
        if len(self._withheld) < _MAX_WITHHELD and self.visits[-1].layers[stage] < LOOP_CALLS:
            self._withheld.append((stage, _describe(args, kwargs)))
        inner: dict[Stage, int] = {}
        try:
            context.inner = inner
            return stage.original(*args, **kwargs)
        finally:
            context.inner = None
            self.visits[-1].layers.update({key: count for key, count in inner.items() if key.method == stage.method})


def _describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    try:
        return Call(args, kwargs)
    except StageError:  # The stage will say so, if it becomes one.
        return None
