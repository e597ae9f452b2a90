"""Answer a whole loop's calls with programs that have the plan inside, and exactly where they are not the plan's."""

import math
from collections.abc import Hashable, Iterable, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from stepfold.backends.cpu.replay import PLAIN_CALLS
from stepfold.base import background
from stepfold.base.lru import LRU
from stepfold.base.timing import now
from stepfold.errors import summarise
from stepfold.lossy.forms import Forms
from stepfold.lossy.recipe import METHOD_OF, SKIP
from stepfold.lossy.shortcut import Shortcut
from stepfold.lossy.splice import Program, copy_of, splice
from stepfold.runtime import stage as stages
from stepfold.runtime.refusals import Refusal, Refusals
from stepfold.runtime.run import Route, Run

PREPARING = "a program with the plan inside is being prepared"
# For each exact program there is one for each set of its numbers, such as guidance scales.
_MAX_PROGRAMS = 8
# One that could not be made may have failed for that call's values, and is tried again after at most so many calls.
_LONGEST_PAUSE = 64


def suits_one_program(shortcuts: Iterable[Shortcut]) -> bool:
    """Tell whether a plan only skips steps, by forecasts in bands."""
    recipes = [shortcut.recipe for shortcut in shortcuts if shortcut.recipe.methods]
    return all(recipe.bands and list(recipe.methods) == [METHOD_OF[SKIP]] for recipe in recipes)


class Whole(stages.Shortcut):
    is_whole = True

    def __init__(self, stage: stages.Stage, shortcuts: Iterable[Shortcut]) -> None:
        self._stage, self._shortcuts = stage, {shortcut.name: shortcut for shortcut in shortcuts}
        self._skipping = {name: item for name, item in self._shortcuts.items() if item.recipe.methods}
        self._forms = Forms({name: item.layout for name, item in self._shortcuts.items()})
        self._known = WeakKeyDictionary[Route, tuple[LRU[Hashable, Program], Refusals]]()
        self.learns = False  # The calls are those that the plan was made for.
        self.is_used = False

    def outputs(self, run: Run) -> Sequence[Tensor]:
        if run.instead is None:  # If the loop has guards, the router has asked already.
            run.instead = self._answer(run)
        return run.instead

    def bypassed(self) -> None:
        """The stages inside then follow the plan for themselves, or nothing does."""

    def _answer(self, run: Run) -> Sequence[Tensor]:
        names = dict.fromkeys(span.module for span in run.values.spans)
        inside = [self._shortcuts[name] for name in names if name in self._shortcuts]
        leader = next((item for item in inside if item.name in self._skipping), None)
        # A stage before the loop may have changed.
        if not (leader and all(item.agreement.admits(item, None, starts=True) for item in inside)):
            return run.confirmed()
        found = self._program_for(run)
        results, verdict = ((), (leader, found)) if isinstance(found, str) else found.run(run)
        if verdict:
            results = run.confirmed()
            leader.agreement.admits(*verdict)
        else:
            self._stage.tally.lossy_calls += 1
            self.is_used = True
        return results

    def _program_for(self, run: Run) -> Program | str:
        """Return why there is none, if so."""
        route, key, router = run.route, tuple(run.values.scalars), self._stage.routing()
        programs, refusals = self._known.get(route) or self._known.setdefault(route, (LRU(_MAX_PROGRAMS), Refusals()))
        if found := programs.get(key) or refusals.find(key):
            return found if isinstance(found, Program) else str(found.reason)
        start, (call, values) = now(), copy_of(run)
        run.confirmed()  # If a guard fails, the call goes another way, and this program is not wanted.

        def make() -> None:
            if self.learns:
                self._forms.learn(route, values)
            elif reason := self._forms.mismatch(route, values):
                refusals.add(key, Refusal(reason), math.inf)
                return
            try:
                program = splice(self._stage, route, call, values, self._skipping)
                # A small engine records its launches on one of its first calls.
                for _ in range(0 if background.is_worker() else PLAIN_CALLS + 1):
                    program.run(run)
                if route.weights.unchanged():  # Another thread may have edited them meanwhile, and may put them back.
                    programs.put(key, program)
            except Exception as error:  # Runtimes raise what they like. The report says why the exact program runs.
                refusals.add(key, Refusal(summarise(error)), _LONGEST_PAUSE)

        router.prepare((route.key, key), [*call.tensors, *route.weights.tensors], make, start)
        found = programs.get(key) or refusals.find(key) or Refusal(PREPARING)
        return found if isinstance(found, Program) else str(found.reason)
