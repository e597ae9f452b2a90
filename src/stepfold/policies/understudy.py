"""Make a loop's program for a new length or branch from a replica of its model, so that the real call runs unwatched.

A recorded call of a small model takes ten times as long as a plain one, and a control loop cannot spare that.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from stepfold.base import torch_private
from stepfold.base.accuracy import check
from stepfold.base.calls import Call, Result, rebuild_arguments
from stepfold.base.tensors import exact_copy
from stepfold.capture.draws import Streams
from stepfold.capture.guards import Guards
from stepfold.capture.recorder import Recorder
from stepfold.capture.rehearsal import Rehearsal, Shows
from stepfold.capture.replica import Replicator
from stepfold.capture.rewrites import Before
from stepfold.capture.state import Place
from stepfold.errors import StageError
from stepfold.policies.router import LoopRouter
from stepfold.reports import StageReport
from stepfold.runtime.answers import Answer
from stepfold.runtime.router import Attempt, keys
from stepfold.runtime.spans import is_network
from stepfold.runtime.stage import Stage
from stepfold.weights.inventory import Inventory

_SHARED = "its code reaches its layers by a way that a replica would share"


@dataclass
class Script:
    """A call as it was before the original answered it, under guards that held at both its ends."""

    key: Hashable
    call: Call
    guards: Guards
    state: Sequence[Tensor]
    streams: Streams
    expected: Sequence[Tensor] = ()


class Understudy:
    """A stage on a replica of another's module, as that was under some guards."""

    def __init__(self, stage: Any, script: Script) -> None:
        self.guards, self._real, shared = script.guards, stage, set[int]()
        for _ in range(2):  # What the code also reaches by a global must be one object for both.
            replicator = Replicator(self.guards.seen.keys() - shared)
            module, replaced = replicator.copy(stage.module), replicator.copy(stage.replaced)
            self._stage = type(stage)(module, stage.method, stage.tally.name, stage.options, replaced)
            self._twins = replicator.twins
            _add_stages(stage.module, replicator)
            places = [Place(self._twins[id(table)], key) for table, key in self.guards.state.places]
            self._own = Guards([*self._stage.roots, *script.call.objects], self.guards, places)
            reached = {key for key in self._twins if key in self._own.seen}
            if not reached or any(isinstance(self.guards.seen[key], nn.Module) for key in reached):
                break
            shared |= reached
        if reached or self._own.opaque:
            raise StageError(self._own.opaque or _SHARED)
        self._router = self._stage.router = _ReplicaRouter(module, stage.router, self._own)

    def learn(self, script: Script) -> tuple[Guards, Answer]:
        """Return an answer for calls like the script's, with guards for it on the real module."""
        for _ in range(2):  # Code that has not run before needs new guards, and a call that they hold across.
            self._own.state.write(range(len(self._own.state.places)), list(map(exact_copy, script.state)))
            call = Call(*rebuild_arguments(script.call, script.call.tensors, script.call.numbers))
            try:
                value = self._stage.record(self._router, self._router.attempt(call, script))
            except Shows as error:
                raise StageError(str(error)) from None
            if found := self._router.take_answer(call, script.key):
                break
            if reason := self._stage.tally.reason or self._stage.tally.dry_reason:
                raise StageError(reason)
        else:
            raise StageError("it changes its state")
        own, answer = found
        route = self._router.routes.get(answer.route)
        check(Result(value, call).tensors, script.expected, route.plan.limit if route else 0.0)
        guards = script.guards if own is self._own else self._translate(own, script)
        return guards, replace(answer, writes=answer.writes and answer.writes._replace(state=guards.state))

    def _translate(self, own: Guards, script: Script) -> Guards:
        originals: Any = {id(twin): script.guards.seen.get(key) for key, twin in self._twins.items()}
        places = [Place(originals[id(table)], key) for table, key in own.state.places]
        guards = Guards([*self._real.roots, *script.call.objects], own, places)
        if guards.opaque or not self._twins.keys().isdisjoint(own.seen):
            raise StageError(guards.opaque or _SHARED)
        return guards


def _add_stages(module: nn.Module, replicator: Replicator) -> None:
    """Give a replica's networks stages, as the real ones have, so that their calls are recorded as spans."""
    for inner in list(module.modules())[1:]:
        real, twin = vars(inner).get("forward"), replicator.twins.get(id(inner))
        if isinstance(real, Stage) and twin is not None and is_network(inner):
            vars(twin)["forward"] = Stage(
                twin, "forward", real.tally.name, real.options, replicator.copy(real.replaced)
            )


class _ReplicaRouter(LoopRouter):
    """It adds to the routes of the real module's."""

    def __init__(self, module: nn.Module, real: LoopRouter, guards: Guards) -> None:
        super().__init__(module, real.checker.options, StageReport(""))
        self.checker, self.routes, self.lock, self._roles = real.checker, real.routes, real.lock, real._roles
        self._answers.under(guards)

    def attempt(self, call: Call, script: Script) -> Attempt:
        """It knows no recording, since the real module might see the empty tensors of a dry run."""
        self._script = script
        self._misses.clear()
        kind, key = keys(call, torch_private.default_devices() or [])
        if key != script.key:
            raise StageError("another thread cannot make the same call")
        before = [Before(guards, True) for guards in self._answers.holding(call)]
        return Attempt(call, kind, key, self._roles_for(call), before)

    def recorder_for(self, attempt: Attempt) -> Recorder:
        return Rehearsal(attempt.call, Inventory(self._module), self._script.streams, self._script.guards)

    def take_answer(self, call: Call, key: Hashable) -> tuple[Guards, Answer] | None:
        if found := next(self._answers.find(call, key), None):
            self._answers.under(found[0]).discard(key)
        return found
