"""Decide what answers each call of a stage, and learn from the calls whose Python has to run.

1. If guards say that the Python would do what it did before, it is skipped and a route answers.
2. Otherwise it runs, without its arithmetic if it keeps to a route's recording. That route then answers.
3. Otherwise it runs for real, and the check makes a route from its recording.
"""

import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from stepfold.base import libraries, torch_private
from stepfold.base.calls import Call, Result, is_plain
from stepfold.base.lru import LRU
from stepfold.base.machine import fork_safe_lock
from stepfold.base.options import Options
from stepfold.capture.guards import Guards
from stepfold.capture.offloading import Tickets
from stepfold.capture.operations import switches
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Recording
from stepfold.capture.rewrites import Before
from stepfold.capture.selftest import recorder_fault
from stepfold.capture.tape import GRADIENTS, UNSETTLED
from stepfold.errors import StageError
from stepfold.reports import StageReport
from stepfold.runtime import trials
from stepfold.runtime.answers import Answer, Answers
from stepfold.runtime.check import Checker, is_slower
from stepfold.runtime.refusals import Refusal, Refusals
from stepfold.runtime.roles import Roles
from stepfold.runtime.run import Route, Run, route_key
from stepfold.runtime.sealing import UNSEALED, Sealer
from stepfold.runtime.ways import Ways
from stepfold.weights.inventory import Inventory

# A stage with fewer tensors is looked over in less time than an early start takes to arrange.
MIN_WEIGHTS_TO_OVERLAP = 200
# What the original's Python takes for each operation.
_SECONDS_PER_STEP = 1e-5
# One counts several times if the Python is known to be needed at every call.
_MAX_SLOW_DRY_RUNS, _LASTING = 16, 5
_WITHOUT_GRADIENTS = ("no_grad.__enter__", "inference_mode.__enter__")

# What a shortcut does in place of a run.
Instead = Callable[[Run], Sequence[Tensor]] | None


@dataclass(frozen=True)
class Attempt:
    """A call whose Python has to run."""

    call: Call
    kind: Hashable  # its arguments' structure and tensors' layouts, and torch's switches
    key: Hashable  # with its numbers and objects too
    roles: Roles
    before: Sequence[Before]  # the guards that hold as it starts
    known: Sequence[Recording] = ()  # the routes' that it may turn out to follow
    resizable: Collection[Recording] = ()  # those that it may follow at other sizes
    seal: tuple[Guards | None, Collection[type]] = (None, ())  # the classes of the layers to seal, under these guards


class Router:
    # A stage that repeats a submodule and has more operations than this is a loop, and its submodules are the stages.
    max_unrolled: float = 4000
    speculates = False  # See `Tape`.

    def __init__(self, module: nn.Module, options: Options, tally: StageReport) -> None:
        self._module, self._tally, self._refusals, self._answers = module, tally, Refusals(), Answers()
        self.checker = Checker(replace(options, backend=options.backend_for(tally.name)), tally, self._refusals)
        self.routes, self.lock = self.checker.routes, fork_safe_lock()
        self.audit = False  # compare every call with the original
        self.is_warm = False  # `warmup` has finished with it
        self.reason_when_warm: str | None = None  # why the original was running then
        self.preparations = 0  # calls that went to watching, to new guards, or to a plan's first check
        self.ways, self.tickets = Ways(), Tickets()
        self._roles = LRU[Hashable, Roles](16)
        self._misses = LRU[Hashable, int](256)
        self._faulted = False
        self._seals: WeakKeyDictionary[Guards, set[type]] | None = WeakKeyDictionary()
        self._slow = 0  # dry runs in a row that took longer than the original would

    @property
    def latest(self) -> Route | None:
        return next(reversed(self.routes.values()), None)

    @property
    def turns_gradients_off(self) -> bool:
        return any(code.co_qualname in _WITHOUT_GRADIENTS for code in self._answers.code())

    def route(self, call: Call, instead: Instead) -> tuple[Run, Answer] | Attempt | Refusal:
        """With nothing to do `instead`, a step may be queued on a GPU before its guards are tested."""
        devices = torch_private.default_devices()
        if devices is None or not all(map(is_plain, call.tensors)):
            return Refusal("it is being traced, or was given a tensor that is not an ordinary dense one")
        if fault := recorder_fault():
            return Refusal(fault, fault=True)
        kind, key = keys(call, devices)
        (roles := self._roles_for(call)).add(call)
        if isinstance(found := self._recall(call, key, roles, instead), Guards):
            return Attempt(call, kind, key, roles, [Before(found, self.speculates)], seal=self._seal([found]))
        if found:
            self._misses.discard(kind)
            self._slow = 0
            return found
        if refusal := self._refusals.find(kind, key) or self._obstacle(call):
            return refusal
        inputs, routes = [(t.shape, t.stride()) for t in call.tensors], [] if self.audit else self.routes.values()
        routes = [route for route in routes if not route.recording.seals]  # A sealed layer needs real values.
        resizable = [route.recording for route in routes if self.checker.vouches(route)]
        known = [route.recording for route in routes if route.recording.inputs == inputs]
        if not known and (refusal := self._refusals.find(_form(call))):
            return refusal
        known = known or list({recording.outline: recording for recording in resizable}.values())
        holding = self._answers.holding(call)
        before = [Before(guards, self.speculates) for guards in holding]
        return Attempt(call, kind, key, roles, before, known, set(resizable), self._seal(holding))

    def glance(self, call: Call) -> tuple[Run, Answer] | None:
        """Find a run for a call that will use no engine, with only the quick tests for changes."""
        if (devices := torch_private.default_devices()) is None or not all(map(is_plain, call.tensors)):
            return None
        for guards, answer in self._answers.find(call, keys(call, devices)[1]):
            route = None if answer.draws or answer.learnt or self.audit else self.routes.get(answer.route)
            if route and guards.hold_at_a_glance() and route.weights.unchanged(at_a_glance=True):
                run = route.start(call, answer.values_for(call))
                return (run, answer) if run and not run.extras else None
        return None

    def _recall(self, call: Call, key: Hashable, roles: Roles, instead: Instead) -> tuple[Run, Answer] | Guards | None:
        """Find a run that needs no Python; or the guards of an answer whose route has to be checked again."""
        for guards, answer in self._answers.find(call, key):
            if (route := self.routes.get(answer.route)) is None:
                continue
            values = answer.values_for(call)
            early = len(values.held) >= MIN_WEIGHTS_TO_OVERLAP and not (instead or answer.draws or answer.learnt)
            if run := route.start(call, values) if early else None:
                run.start_early()
            if guards.hold() and (not answer.learnt or route.recording.tells(values, answer.learnt)):
                if not self._is_current(route, roles):
                    return guards
                if run := run or route.start(call, values, answer.draws):
                    return run, answer
        return None

    def prepare(self, key: Hashable, tensors: Sequence[Tensor], work: Callable[[], None], start: float) -> None:
        """Have slow work on these tensors done, for a call that began at `start`. A control loop's may wait."""
        work()

    def recorder_for(self, attempt: Attempt) -> Recorder:
        return Recorder(attempt.call, attempt.known, attempt.resizable, Inventory(self._module), self.speculates)

    def conclude(
        self, attempt: Attempt, recorder: Recorder, value: Any, roots: list[Any], repeats: bool, sealer: Sealer
    ) -> Run | Refusal:
        """Take a call whose Python has run. `roots` are what guards start from. It `repeats` a submodule."""
        try:
            result: Result | None = Result(value, attempt.call)
        except StageError as error:
            result, recorder.profile.opaque = None, str(error)
        recording = recorder.finish(result.tensors if result else ())
        with self.lock, contextlib.ExitStack() as ending:
            ending.callback(self.routes.retired.clear)
            guards, state, dry_reason = self._answers.guard(recorder, [*roots, *attempt.call.objects], attempt.before)
            self._tally.dry_reason, new = dry_reason, guards is not None and state is None
            self.preparations += new and self._answers.futile == 1
            if guards and new and guards.reach_all(recorder.values.held):  # Let replaced layers go.
                self.routes.retire(item for item in self.routes.values() if not guards.reach_all(item.parameters))
            is_loop = repeats and (recording is None or len(recording.steps) > self.max_unrolled)
            if way := self.ways.add(attempt.call):
                way.is_loop = is_loop
                if recording and result and len(recording.outputs) == len(result.tensors):  # It has filled no cache.
                    way.note_recording(attempt.call, recording)
            if is_loop:
                # A loop that keeps a cache breaks its guards at every call, and is a loop at other sizes too.
                return self._refusals.add(_form(attempt.call), Refusal(delegate=True, is_loop=True), 256)
            if self._tries_sealing(sealer, recorder, recording, None if dry_reason else guards, new):
                return Refusal()
            if sealer.kinds and self._seals is None:
                recording, recorder.fault = None, recorder.fault or UNSEALED
            if recording is None:
                # A quantiser may repack its weights, or recast its biases, in the first call after a change.
                first, self._faulted = not self._faulted, True
                if recorder.fault == UNSETTLED or (first and recorder.inventory.packed and recorder.fault != GRADIENTS):
                    return Refusal()
                graded = recorder.fault != GRADIENTS
                refusal = Refusal(recorder.fault, fault=graded, delegate=graded)
                return self._refusals.add(attempt.kind, refusal, 4, self._cause(attempt, recorder, guards))
            verdict = self._follow(attempt, recorder, recording) or self._check(attempt, recorder, recording)
            if isinstance(verdict, Run):
                self._refusals.discard(attempt.kind)
                self._faulted = False
                if guards and result and state and not dry_reason:
                    self._answers.add(guards, attempt.key, recording, recorder, result, state)
            elif verdict.reason:
                cause = self._cause(attempt, recorder, guards) if verdict.fault else None
                self._refusals.add(attempt.kind, verdict, 8 if verdict.fault else 16, cause)
            return verdict

    def let_go(self, gone: set[int]) -> None:
        """Drop all that refers to the tensors with these ids, which the model no longer has."""
        with self.lock:
            self.routes.vacate(item for item in self.routes.values() if gone & set(map(id, item.weights.tensors)))
            self._answers, self.tickets = Answers(), Tickets()
            self._refusals.forget_causes()

    def note_refused(self, call: Call, refusal: Refusal) -> None:
        """Take a call that the original code has answered, unrecorded."""
        if (way := self.ways.add(call)) and refusal.is_loop:
            way.is_loop = way.reached_submodules = True

    def _seal(self, holding: Sequence[Guards]) -> tuple[Guards | None, Collection[type]]:
        seals = self._seals
        return next(((guards, seals[guards]) for guards in holding if seals and guards in seals), (None, ()))

    def _tries_sealing(
        self, sealer: Sealer, recorder: Recorder, recording: Recording | None, guards: Guards | None, new: bool
    ) -> bool:
        """Tell whether the next call will seal the layers that this one stopped at. One failure is enough."""
        if sealer.kinds:
            self._seals = self._seals if recording and guards and not new else None
        if sealer.kinds or recording or self._seals is None or not guards or guards.opaque:
            return False
        if kinds := sealer.find(self._module):
            self._seals[guards] = kinds
        return bool(kinds)

    def _roles_for(self, call: Call) -> Roles:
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
        reason = libraries.hook_obstacle(self._module)
        return Refusal(reason, fault=True) if reason else None

    def _cause(self, attempt: Attempt, recorder: Recorder, guards: Guards | None) -> Callable[[Hashable], bool] | None:
        """Return a test for calls that are certain to fail as this one did."""
        if guards is None or guards.opaque or recorder.learnt or recorder.raised:
            return None
        key, weights = attempt.key, self.routes.watch(() if recorder.fault else recorder.values.held)
        return lambda other: other == key and guards.hold() and weights.unchanged()

    def _follow(self, attempt: Attempt, recorder: Recorder, recording: Recording) -> Run | Refusal | None:
        """Return a run for a call that has kept to a route's recording."""
        route = self.routes.get(route_key(recording, recorder.values.held)) if recorder.following else None
        run = route and route.start(attempt.call, recorder.values)
        if not (route and run and self._is_current(route, attempt.roles)):
            return None
        self._misses.discard(attempt.kind)
        eager = route.eager_seconds + _SECONDS_PER_STEP * len(recording.steps)
        taken = recorder.watch.seconds + route.choices[-1].fastest
        is_slow = self.checker.options.backend == "auto" and is_slower(taken, eager)
        self._slow = self._slow + (_LASTING if self._tally.dry_reason else 1) if is_slow else 0
        if self._slow > _MAX_SLOW_DRY_RUNS:
            return Refusal(f"it takes {eager * 1e3:.1f} ms, and a dry run with the engine {taken * 1e3:.1f} ms")
        self._tally.dry_calls += 1
        return run

    def _check(self, attempt: Attempt, recorder: Recorder, recording: Recording) -> Run | Refusal:
        misses, known = (
            self._misses.get(attempt.kind) or 0,
            getattr(self.routes.get(route_key(recording, recorder.values.held)), "plan", None),
        )
        self._misses.put(attempt.kind, misses + (not self.audit))
        # Guards let replaced layers go, but not every stage has them.
        present = set(map(id, (*self._module.parameters(), *recorder.values.held)))
        alike = [route for route in self.routes.values() if route.outline == recording.outline]
        self.routes.retire(route for route in alike if not present.issuperset(map(id, route.parameters)))
        verdict = self.checker.check(recorder, recording, attempt.roles, misses)
        self.preparations += verdict == Refusal() or (isinstance(verdict, Run) and verdict.route.plan is not known)
        return verdict


def keys(call: Call, devices: Sequence[torch.device]) -> tuple[Hashable, Hashable]:
    """Return an attempt's `kind` and `key`. `devices` are the default ones."""
    layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, *t.__dict__) for t in call.tensors]
    kind = call.skeleton, *layouts, switches(), *devices, *[item.device for item in call.generators]
    return kind, (kind, repr(call.numbers), *map(id, call.objects))


def _form(call: Call) -> Hashable:
    """Return what a call has in common with the same call at other sizes."""
    return call.skeleton, *[(tensor.ndim, tensor.dtype, tensor.device) for tensor in call.tensors]
