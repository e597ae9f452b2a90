"""After a warm-up, the original answers the calls that a loop has no program for, and another thread makes one.

For each kind of call there are three ways, and one that fails gives way to the next:

1. An understudy repeats the call. That needs guards which hold, so it serves new arguments and new branches.
2. The real call is recorded, and only planned and checked on the other thread.
3. It is all done in the call, as it is without a warm-up.
"""

import contextlib
import contextvars
import copy
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepfold.base import background, torch_private
from stepfold.base.calls import Call, Result, rebuild_arguments
from stepfold.base.lru import LRU
from stepfold.base.tensors import exact_copy
from stepfold.base.timing import now
from stepfold.capture.draws import Streams
from stepfold.capture.guards import Guards
from stepfold.capture.operations import autocasts
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Recording
from stepfold.errors import StageError, summarise
from stepfold.policies.router import PAUSE, LoopRouter
from stepfold.policies.understudy import Script, Understudy
from stepfold.runtime.answers import Answer
from stepfold.runtime.refusals import Refusal
from stepfold.runtime.router import Attempt, Instead
from stepfold.runtime.run import Run

logger = logging.getLogger("stepfold")

PREPARING = "a program for such calls is being prepared"
_REHEARSED, _RECORDED, _IN_THE_CALL = range(3)
# A loop that leaves no time between its chunks waits for a share of each, once so many of one kind have had no program.
_LENT_SHARE, _PATIENT_CALLS = 0.15, 16
# Once this many programs in a row have served no call, another is made only now and then.
_MAX_UNUSED = 24


class WaitingRouter(LoopRouter):
    """Only the caller's thread files an answer, since only between its calls are the guards worth testing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._understudy: Understudy | None = None
        self._ways, self._waits = LRU[Hashable, int](256), LRU[Hashable, int](256)
        self._learnt = deque[tuple[Script, Guards, Answer]]()
        self._unused = 0

    def route(self, call: Call, instead: Instead) -> tuple[Run, Answer] | Attempt | Refusal:
        while self._learnt:
            try:
                script, guards, answer = self._learnt.popleft()
            except IndexError:  # Another caller has taken it.
                break
            if script.guards.hold() and guards.hold():  # So they stand for one and the same state.
                self._answers.file(guards, script.key, answer)
        verdict = super().route(call, instead)
        if isinstance(verdict, tuple):
            self._unused = 0
        elif isinstance(verdict, Attempt) and self.is_warm and self.reason_when_warm:
            return Refusal(self.reason_when_warm)  # The warm-up has left the work to the submodules.
        return verdict

    def stand_by(self, stage: Any, attempt: Attempt) -> Callable[[Any], None] | None:
        """If the original is to answer, unrecorded, return what to call with its value."""
        if not self.is_warm:
            background.lend(None)
            return None
        start, guards = now(), next((item.guards for item in attempt.before if not item.guards.opaque), None)
        if background.is_waiting((id(self), attempt.key)):
            return partial(self._lend, attempt.key, start)
        if not guards or self._tally.dry_reason or self._ways.get(attempt.key):
            # To conclude a recorded call takes a lock that the worker may hold.
            return partial(self._lend, attempt.key, start) if background.has_work() else None
        self._unused += 1
        if self._unused > _MAX_UNUSED and self._unused % PAUSE:
            return partial(self._lend, attempt.key, start)
        call = attempt.call
        devices = _devices([*call.tensors, *guards.tensors])
        streams = Streams(devices, [*call.generators, *guards.generators])
        script = Script(attempt.key, _copy(call), guards, list(map(exact_copy, guards.state.read().tensors)), streams)
        return partial(self._cast, stage, script, call, devices)

    def prepare(self, key: Hashable, tensors: Sequence[Tensor], work: Callable[[], None], start: float) -> None:
        if not self.is_warm:
            work()
        elif background.is_waiting((id(self), key)):
            self._lend(key, start, None)
        else:
            self._submit(key, _IN_THE_CALL, _devices(tensors), work)

    def _lend(self, key: Hashable, start: float, _: Any) -> None:
        owed = _LENT_SHARE * (now() - start) - (start - background.idle_since())
        if self._waits.put(key, (self._waits.get(key) or 0) + 1) >= _PATIENT_CALLS and owed > 0:
            background.lend(owed)

    def _cast(self, stage: Any, script: Script, call: Call, devices: set[torch.device], value: Any) -> None:
        with self._or_else(script.key, _RECORDED):
            if not script.guards.hold():
                raise StageError("it changes its state")
            script.expected = [tensor.detach().clone() for tensor in Result(value, call).tensors]
            self._submit(script.key, _RECORDED, devices, partial(self._rehearse, stage, script))

    def _rehearse(self, stage: Any, script: Script) -> None:
        if stage.router is self:
            understudy, self._understudy = self._understudy, None  # One that fails may be left in any state.
            understudy = understudy if understudy and understudy.guards is script.guards else Understudy(stage, script)
            self._learnt.append((script, *understudy.learn(script)))
            self._understudy = understudy

    def _check(self, attempt: Attempt, recorder: Recorder, recording: Recording) -> Run | Refusal:
        if not self.is_warm or self._ways.get(attempt.key) == _IN_THE_CALL:
            self._ways.discard(attempt.key)
            return super()._check(attempt, recorder, recording)
        recorder.catch_up()
        later, weights = copy.copy(recorder), self.routes.watch(recorder.values.held)
        later.call, later.outputs = _copy(attempt.call), [tensor.detach().clone() for tensor in recorder.outputs]
        later.values = recorder.values._replace(input=later.call.tensors)
        check = partial(super()._check, replace(attempt, call=later.call), later, recording)

        def check_later() -> None:
            with self.lock:
                verdict = check() if weights.unchanged() else Refusal("its weights have changed meanwhile")
            if isinstance(verdict, Refusal) and verdict.reason:
                raise StageError(verdict.reason)

        self._submit(attempt.key, _IN_THE_CALL, _devices([*later.call.tensors, *weights.tensors]), check_later)
        self._tally.backend, self._tally.reason = "eager", PREPARING
        return Refusal()

    def _submit(self, key: Hashable, otherwise: int, devices: set[torch.device], work: Callable[[], None]) -> None:
        settings = _settings(devices)

        def job() -> None:
            with self._or_else(key, otherwise), settings:
                work()

        background.submit((id(self), key), partial(contextvars.copy_context().run, job))

    @contextlib.contextmanager
    def _or_else(self, key: Hashable, way: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The model's code, and the runtimes, raise what they like.
            cost = "is recorded" if way == _RECORDED else "waits for its program"
            logger.info("%s: the next such call %s, since %s", self._tally.name, cost, summarise(error))
            self._ways.put(key, way)


def _copy(call: Call) -> Call:
    return Call(*rebuild_arguments(call, list(map(exact_copy, call.tensors)), call.numbers))


def _devices(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {torch.device("cpu"), *map(attrgetter("device"), tensors)} - {torch.device("meta")}


def _settings(devices: set[torch.device]) -> contextlib.AbstractContextManager[None]:
    """Return a block that gives another thread this one's switches."""
    gradients, inference, casts = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts()
    defaults, threads = torch_private.default_devices() or [], torch.get_num_threads()
    streams = [torch.cuda.current_stream(device) for device in devices if device.type == "cuda"]
    current = [torch.cuda.current_device()] if streams else []

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients), contextlib.ExitStack() as stack:
            for item in (*map(torch.cuda.stream, streams), *map(torch.cuda.device, current), *defaults):
                stack.enter_context(item)  # type: ignore[arg-type]
            for kind, dtype in casts:
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return block()
