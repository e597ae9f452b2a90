"""Decide what answers each call of a stage, and learn from the calls whose Python has to run.

1. If guards say that the Python would do what it did before, it is skipped and a route answers.
2. Otherwise it runs, without its arithmetic if it keeps to a route's recording. That route then answers.
3. Otherwise it runs for real, and the check makes a route from its recording.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.base import libraries, torch_private
from stepfold.base.calls import Call, Result, Skeleton, copy_call, is_plain, rebuild_result
from stepfold.base.lru import LRU
from stepfold.base.machine import fork_safe_lock
from stepfold.base.options import Options
from stepfold.capture.guards import Guards
from stepfold.capture.operations import switches
from stepfold.capture.recorder import GRADIENTS, Recorder
from stepfold.capture.recording import Recording, Values
from stepfold.errors import StageError
from stepfold.reports import StageReport
from stepfold.runtime import trials
from stepfold.runtime.check import Checker, Evidence, is_slower
from stepfold.runtime.refusals import Refusal, Refusals
from stepfold.runtime.roles import Roles
from stepfold.runtime.run import Route, Run

# A stage that repeats a submodule and has more operations than this is a loop, and its submodules are the stages.
_MAX_UNROLLED = 4000
# A stage with fewer tensors is looked over in less time than an early start takes to arrange.
MIN_WEIGHTS_TO_OVERLAP = 200
# What the original's Python takes for each operation.
_SECONDS_PER_STEP = 1e-5


@dataclass(frozen=True)
class Answer:
    """What the Python did on a call that changed nothing, so that it need not run on the next such call."""

    route: str
    values: Values  # with no inputs, and no noise
    draws: Sequence[Callable[[], Tensor]]
    learnt: Sequence[str]  # the values that it looked at
    skeleton: Skeleton
    edits: Skeleton
    tensors: Sequence[tuple[int, torch.Size, Sequence[int]]]  # where each first occurs, its shape and its strides

    def result(self, outputs: Sequence[Tensor], call: Call) -> Any:
        """Copy an engine's tensors into ones that the caller owns, laid out and wrapped as the original's are."""
        owned: list[Tensor] = []
        for output, (first, shape, strides) in zip(outputs, self.tensors, strict=False):
            owned.append(owned[first] if first < len(owned) else output.new_empty_strided(shape, strides).copy_(output))
        return rebuild_result(self.skeleton, self.edits, owned, call)


@dataclass(frozen=True)
class Attempt:
    """A call whose Python has to run."""

    call: Call
    kind: Hashable  # its arguments' structure and tensors' layouts, and torch's switches
    key: Hashable  # with its numbers and objects too
    roles: Roles
    holding: Sequence[Guards]  # before it runs
    routes: Sequence[Route]  # that it may turn out to follow
    start: float = field(default_factory=time.perf_counter)


class Router:
    def __init__(self, module: nn.Module, options: Options, tally: StageReport) -> None:
        self._module, self._tally, self._refusals = module, tally, Refusals()
        self.checker = Checker(replace(options, backend=options.backend_for(tally.name)), tally, self._refusals)
        self.lock = fork_safe_lock()
        self.audit = False  # compare every call with the original
        self.preparations = 0  # calls that went to watching, or to a plan's first check
        self.max_unrolled: float = _MAX_UNROLLED
        self.example: tuple[Call, Roles] | None = None  # the latest call that was recorded, for `export`
        self._answers = LRU[Guards, LRU[Hashable, list[Answer]]](4)
        self._roles = LRU[Hashable, Roles](16)
        self._misses = LRU[Hashable, int](256)
        self._futile = self._slow = 0  # calls in a row for which no guards held, and whose dry run was too slow

    @property
    def latest(self) -> Route | None:
        return next(reversed(self.checker.routes.values()), None)

    def route(self, call: Call, overlap: bool) -> tuple[Run, Answer] | Attempt | Refusal:
        """`overlap` allows a step to be queued on a GPU before its guards are tested."""
        devices = torch_private.default_devices()
        if devices is None or not all(map(is_plain, call.tensors)):
            return Refusal("it is being traced, or was given a tensor that is not an ordinary dense one")
        layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, *t.__dict__) for t in call.tensors]
        kind = call.skeleton, *layouts, switches(), *devices
        key = kind, repr(call.numbers), *map(id, call.objects)
        roles = self.roles_for(call)
        roles.add(call)
        failed = []
        for guards, answers in self._answers.items():
            for answer in answers.get(key) or ():
                route = self.checker.routes.get(answer.route)
                values = Values(call.tensors, answer.values.held, [], answer.values.scalars)
                if route is None or any(guards.reach(call.tensors)):
                    continue
                early = overlap and len(values.held) >= MIN_WEIGHTS_TO_OVERLAP and not (answer.draws or answer.learnt)
                if run := route.start(call, values) if early else None:
                    run.start_early()
                if guards in failed or not guards.hold():
                    failed.append(guards)
                elif not answer.learnt or route.recording.learn(values) == answer.learnt:
                    if not self._is_current(route, roles):
                        return Attempt(call, kind, key, roles, [guards], ())
                    if run := run or route.start(call, values, answer.draws):
                        self._misses.discard(kind)
                        self._slow = 0
                        return run, answer
        return self._refusals.find(kind, key) or self._obstacle(call) or self._attempt(call, kind, key, roles)

    def conclude(
        self, attempt: Attempt, recorder: Recorder, value: Any, roots: list[Any], repeats: bool
    ) -> Run | Refusal:
        """Take a call whose Python has run. `roots` are what guards start from. It `repeats` a submodule."""
        call, kind = attempt.call, attempt.kind
        try:
            result: Result | None = Result(value, call)
        except StageError as error:
            result, recorder.profile.opaque = None, str(error)
        recording = recorder.finish(result.tensors if result else ())
        with self.lock:
            guards, unchanged = self._guards(attempt, recorder, [*roots, *call.objects])

            def lasts(key: Hashable) -> bool:
                return guards is not None and not guards.opaque and key == attempt.key and guards.hold()

            if repeats and (recording is None or len(recording.steps) > self.max_unrolled):
                loop = Refusal(delegate=True, is_loop=True)
                return self._refusals.add(kind, loop, guards and (lambda _: guards.hold()), 256)
            if recording is None:
                self.example, graded = (copy_call(call), attempt.roles), recorder.fault != GRADIENTS
                refusal = Refusal(recorder.fault, fault=graded, delegate=graded)
                return self._refusals.add(kind, refusal, None if recorder.learnt else lasts)
            verdict = self._follow(attempt, recorder, recording) or self._check(attempt, recorder, recording)
            if isinstance(verdict, Run):
                self._refusals.discard(kind)
                if guards and unchanged and result:
                    self._remember(guards, attempt, recorder, result, recording)
                return verdict
            if verdict.reason:
                watch, lasting = self.checker.watch(recorder.values.held), verdict.fault and not recorder.learnt
                self._refusals.add(
                    kind,
                    verdict,
                    (lambda key: lasts(key) and watch.unchanged()) if lasting else None,
                    8 if lasting else 64,
                )
            return verdict

    def roles_for(self, call: Call) -> Roles:
        key = tuple([(tensor.ndim, tensor.dtype, tensor.device) for tensor in call.tensors])
        return self._roles.get(key) or self._roles.put(key, self._new_roles(call))

    def _new_roles(self, call: Call) -> Roles:
        return Roles(call, self.checker.options)

    def _is_current(self, route: Route, roles: Roles) -> bool:
        roles.review(route)
        return (
            not (self.audit or route in self.checker.doubted)
            and route.plan.roles == roles.current
            and all(item.backend == choice.backend for item, choice in zip(route.engines, route.choices, strict=True))
            and not any(trials.worthwhile(route, self.checker.horizon))
            and route.weights.unchanged()
        )

    def _obstacle(self, call: Call) -> Refusal | None:
        """Find what would make a recording a waste of time."""
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*call.tensors, *self._module.parameters())):
            return Refusal(GRADIENTS)
        if libraries.is_managed(self._module):
            return Refusal("an offloading or caching hook has to run between its layers", fault=True)
        return None

    def _attempt(self, call: Call, kind: Hashable, key: Hashable, roles: Roles) -> Attempt:
        holding = []
        for guards, _ in self._answers.items():
            if all(guards.reach(call.objects)):
                holding.append(guards) if guards.hold() else self._answers.discard(guards)
        inputs = [(tuple(tensor.shape), tensor.stride()) for tensor in call.tensors]
        routes = [route for route in self.checker.routes.values() if route.recording.inputs == inputs]
        return Attempt(call, kind, key, roles, holding, [] if self.audit else routes)

    def _guards(self, attempt: Attempt, recorder: Recorder, roots: list[Any]) -> tuple[Guards | None, bool]:
        """Return guards on what the call could read, and whether the call left all that as it was."""
        profile = recorder.profile
        self._tally.dry_reason = profile.opaque or (None if profile.whole else "a profiler took over while it ran")
        if self._tally.dry_reason:
            return None, False
        if guards := next((item for item in attempt.holding if item.cover(profile) and item.hold()), None):
            hidden = not all(guards.reach(recorder.values.held)) or any(guards.reach(attempt.call.tensors))
            self._tally.dry_reason = guards.opaque or (
                "it reaches a tensor by a way that cannot be followed" if hidden else None
            )
            self._futile = 0
            return guards, not self._tally.dry_reason
        self._futile += 1
        self._tally.dry_reason = "its state or its settings change at every call" if self._futile > 3 else None
        if self._futile > 3 and self._futile % 8:  # A walk takes longer than a dry run.
            return None, False
        self.preparations += self._futile == 1
        self._answers.put(guards := Guards(roots, profile), LRU(1024))
        gone = [r for r in self.checker.routes.values() if not all(guards.reach(_parameters(r)))]
        self.checker.drop(gone if all(guards.reach(recorder.values.held)) else ())
        return guards, False

    def _follow(self, attempt: Attempt, recorder: Recorder, recording: Recording) -> Run | Refusal | None:
        """Return a run for a call that has kept to a route's recording."""
        route = self.checker.routes.get(recording.key) if recorder.following else None
        run = route and route.start(attempt.call, recorder.values)
        if not (route and run and self._is_current(route, attempt.roles)):
            return None
        self._misses.discard(attempt.kind)
        eager = route.eager_seconds + _SECONDS_PER_STEP * len(recording.steps)
        taken = time.perf_counter() - attempt.start + route.choices[-1].fastest
        self._slow = self._slow + 1 if self.checker.options.backend == "auto" and is_slower(taken, eager) else 0
        if self._slow > 16:
            return Refusal(f"it takes {eager * 1e3:.1f} ms, and following its Python {taken * 1e3:.1f} ms")
        self._tally.dry_calls += 1
        return run

    def _check(self, attempt: Attempt, recorder: Recorder, recording: Recording) -> Run | Refusal:
        recorder.catch_up()
        call, misses = attempt.call, self._misses.get(attempt.kind) or 0
        self._misses.put(attempt.kind, misses + (not self.audit))
        self.example, self._tally.eager_ms = (copy_call(call), attempt.roles), recorder.seconds * 1e3
        attempt.roles.note_shapes(call)
        known = getattr(self.checker.routes.get(recording.key), "plan", None)
        facts = recorder.values, recorder.outputs, recorder.seconds, recorder.from_arguments, attempt.roles, misses
        verdict = self.checker.check(Evidence(call, recording, *facts))
        self.preparations += verdict == Refusal() or (isinstance(verdict, Run) and verdict.route.plan is not known)
        if verdict is None:
            # After a pause, two calls in a row are recorded, to see whether they agree.
            return Refusal("its weights or its operations change at every call" if misses % 2 == 0 else None)
        return verdict

    def _remember(self, guards: Guards, attempt: Attempt, recorder: Recorder, result: Result, made: Recording) -> None:
        marked = any(tensor.requires_grad or vars(tensor) for tensor in result.tensors)
        if marked or (recorder.draws and (recorder.learnt or attempt.call.generators)):
            return
        first: dict[int, int] = {}
        tensors = [
            (first.setdefault(id(tensor), i), tensor.shape, torch.empty_like(tensor, device="meta").stride())
            for i, tensor in enumerate(result.tensors)
        ]
        values = recorder.values._replace(input=(), noise=())
        answer = Answer(made.key, values, recorder.draws, recorder.learnt, result.skeleton, result.edits, tensors)
        if (answers := self._answers.get(guards)) is not None:
            others = [item for item in answers.get(attempt.key) or () if item.learnt != answer.learnt]
            answers.put(attempt.key, [answer, *others[:3]])


def _parameters(route: Route) -> list[Tensor]:
    return [tensor for tensor in route.weights.tensors if isinstance(tensor, nn.Parameter)]
