"""Route the calls of a whole sampling loop. What its code reads from tensors is assumed, and confirmed by the graph."""

import math
from collections.abc import Hashable
from typing import Any

from stepfold.base import libraries
from stepfold.base.calls import Call
from stepfold.capture import draws
from stepfold.capture.guards import Guards
from stepfold.capture.recorder import Recorder
from stepfold.capture.tape import GRADIENTS
from stepfold.capture.volatile import Glance
from stepfold.graph.guards import GuardError
from stepfold.passes.dependence import Role
from stepfold.runtime.answers import Answer
from stepfold.runtime.refusals import Refusal
from stepfold.runtime.roles import Roles
from stepfold.runtime.router import Attempt, Instead, Router
from stepfold.runtime.run import Run

# Programs that one call may run. Each that fails shows which way the code goes at one more branch.
_MAX_TRIES = 3
# A loop that cannot be one program is tried again after this many calls.
PAUSE = 128


class LoopRouter(Router):
    """To plan so long a program again, or to try another backend on it, would stall a control loop."""

    max_unrolled, speculates = math.inf, True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.checker.horizon = 0.0  # `warmup` raises it for a while.
        self._seals = None
        self._declined: Refusal | None = None  # the latest recorded call's
        self._was_fit = False
        self._volatile, self._glance = frozenset[str](), Glance(self._module)

    @property
    def is_unfit(self) -> bool:
        """Tell whether the recorded calls so far show that the Python cannot be skipped."""
        is_declined = self._declined is not None and self._declined.reason != GRADIENTS
        return not self._was_fit and (is_declined or bool(self._tally.dry_reason))

    def route(self, call: Call, instead: Instead) -> tuple[Run, Answer] | Attempt | Refusal:
        verdict = super().route(call, instead)
        is_new = isinstance(verdict, Attempt) and not verdict.before  # Guards that hold vouch for the hooks.
        return Refusal(reason) if is_new and (reason := libraries.hook_obstacle(self._module)) else verdict

    def recorder_for(self, attempt: Attempt) -> Recorder:
        self._glance, before = Glance(self._module), self._glance
        self._volatile |= self._glance.changed_since(before)
        recorder = super().recorder_for(attempt)
        recorder.profile.volatile = self._volatile
        return recorder

    def conclude(self, attempt: Attempt, recorder: Recorder, *arguments: Any) -> Run | Refusal:
        self._glance, before = Glance(self._module), self._glance
        recorder.profile.volatile |= self._glance.queued_since(before)
        self._volatile = recorder.profile.volatile
        verdict, self._declined = super().conclude(attempt, recorder, *arguments), None
        self._was_fit |= isinstance(verdict, Run) and not (self._answers.futile or self._tally.dry_reason)
        if isinstance(verdict, Refusal) and verdict.reason:
            self._declined = verdict
            self._refusals.extend(attempt.kind, verdict, PAUSE)
        return verdict

    def _recall(self, call: Call, key: Hashable, roles: Roles, instead: Instead) -> tuple[Run, Answer] | Guards | None:
        holds: dict[Guards, bool] = {}
        failed: list[tuple[Answer, int]] = []
        for guards, answer in self._answers.find(call, key):
            route = self.routes.get(answer.route)
            if not (route and all(_parts_at(answer, *failure) for failure in failed)):
                continue
            holds[guards] = holds[guards] if guards in holds else guards.hold()
            if not holds[guards]:
                continue
            if not self._is_current(route, roles):
                return guards
            rewind = draws.before(answer.draws, call.generators) if route.plan.is_guarded else None
            if (run := route.start(call, answer.values_for(call), answer.draws)) is None:
                continue
            try:
                (instead or Run.confirmed)(run) if rewind else None
            except Exception as error:  # On the CPU, an operation may meet the wrong values before their guard does.
                assert rewind
                rewind()
                failed.append((answer, error.number if isinstance(error, GuardError) else -1))
                if failed[-1][1] < 0 or len(failed) == _MAX_TRIES:
                    return None
            else:
                if failed:
                    self._answers.file(guards, key, answer)
                return run, answer
        return None

    def _new_roles(self, call: Call) -> Roles:
        """Ids and masks are the conditioning, whatever later calls show."""
        ids = [i for i, tensor in enumerate(call.tensors) if not tensor.is_floating_point()]
        return Roles(call, self.checker.options, {f"input_{i}": Role.CONDITIONING for i in ids})

    def _obstacle(self, call: Call) -> Refusal | None:
        """Gradients are none, since such a method often turns them off for itself."""
        return None


def _parts_at(answer: Answer, other: Answer, number: int) -> bool:
    """Tell whether two calls' code saw the same values up to this read, and there saw different ones."""
    return answer.learnt[:number] == other.learnt[:number] and answer.learnt[number:][:1] != other.learnt[number:][:1]
