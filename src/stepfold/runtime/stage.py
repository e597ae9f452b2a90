"""The drop-in call on the user's own module: answer from a route where there is one, and count what ran."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stepfold.base import torch_private
from stepfold.base.accuracy import all_finite
from stepfold.base.calls import Call
from stepfold.base.lane import is_capturing
from stepfold.base.libraries import fetch_weights, shards_arguments, weight_hooks, without_fetching
from stepfold.base.options import Options
from stepfold.base.timing import now
from stepfold.capture.offloading import through_the_tape
from stepfold.capture.profile import COMPILED
from stepfold.capture.recorder import Recorder
from stepfold.capture.walk import Wrapper
from stepfold.engines.ranks import Salvaged, Unfinished
from stepfold.errors import NOT_FINITE, FallbackWarning, StageError, summarise
from stepfold.reports import StageReport
from stepfold.runtime.answers import Answer
from stepfold.runtime.context import context, standing_aside
from stepfold.runtime.refusals import Refusal
from stepfold.runtime.router import Attempt, Router
from stepfold.runtime.run import Run
from stepfold.runtime.sealing import Sealer

logger = logging.getLogger("stepfold")

# Inside a stage that fell back, a submodule smaller than this is not worth an engine of its own.
_MIN_DELEGATE_PARAMETERS = 250_000
LOOP_CALLS, _LOOP_SHARE = 3, 0.05
ENTRANCE = "_call_impl"


class Shortcut(Protocol):
    """Stands between a stage and its routes. See `lossy`."""

    is_whole: bool = False  # It is a whole loop's, and acts on the steps inside that.

    def may_skip(self) -> bool:
        """Tell whether this thread's next call is likely to need no engine."""
        return False

    def skips(self, run: Run) -> bool:
        """Tell whether this call needs none."""
        return False

    def outputs(self, run: Run) -> Sequence[Tensor]:
        """Answer a call that the engines could."""

    def bypassed(self) -> None:
        """Take note of a call that the original code answers."""


class Stage(Wrapper):
    """Stands in for one method of one module. `replaced` is the instance's own attribute of that name, if any."""

    # With no __dict__, there is nothing for `functools.wraps` to copy onto a wrapper that someone adds.
    __slots__ = (
        *("module", "method", "options", "replaced", "enabled", "is_loop", "on_call", "schedule", "tally", "router"),
        *("shortcut", "is_open", "_warned", "_parameters", "_work", "_skipped_work", "_class", "_scopes", "_hidden"),
        "__weakref__",
    )
    # A loaded file is part of the model: copies keep it, and `restore` leaves it. It needs a `__deepcopy__`.
    permanent = False
    may_loop = False  # It can become the stage of a whole sampling loop.

    def __init__(self, module: nn.Module, method: str, name: str, options: Options, replaced: Any = None) -> None:
        self.module, self.method, self.options, self.replaced = module, method, options, replaced
        self.enabled, self.is_loop, self._warned = True, False, False
        self.on_call: Callable[[], None] | None = None
        self.schedule: Callable[[], object] | None = None  # gives the request's timesteps, as a hint
        self.tally = StageReport(name)
        self.router: Router | None = None  # Most modules are only ever called from inside another stage.
        self.shortcut: Shortcut | None = None
        self.is_open = False  # If it is a whole loop's, it leaves its calls to the stages inside, which have shortcuts.
        self._parameters: int | None = None
        self._work = self._skipped_work = 0
        self._class, self._scopes = type(module), tuple(map(vars, type(module).__mro__))
        self._hidden: list[Stage] | None = None

    @property
    def original(self) -> Callable[..., Any]:
        return self.replaced or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def _whole(self) -> Callable[..., Any]:
        """What the call that is being answered would have run."""
        return getattr(type(self.module), ENTRANCE).__get__(self.module) if context.entered is self else self.original

    @property
    def roots(self) -> list[Any]:
        """What its guards start from."""
        return [self.module, without_fetching(self._whole)]

    def wrapped(self) -> object:
        return self.replaced

    def __getattr__(self, name: str) -> Any:
        """Look like the method to code that inspects it."""
        if name == "__wrapped__":
            return self.original
        if name in ("__name__", "__qualname__", "__self__", "__func__", "__code__", "__globals__", "__annotations__"):
            return getattr(self.original, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        """A wrapper may hold the stage. Its copy or its pickle holds the original method."""
        return self.original.__reduce__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.replaced is not None:
                return self.replaced(*args, **kwargs)
            return self._class_function()(self.module, *args, **kwargs)
        if not self.enabled:
            return self.original(*args, **kwargs)
        if torch_private.frame_compiler() is not None:
            return self._for_dynamo()(*args, **kwargs)
        if (inner := context.inner) is not None:
            inner[self] = inner.get(self, 0) + 1
            if not context.sealer:
                return self.original(*args, **kwargs)
            if context.hand_over and not context.sealer.depth:
                context.hand_over(self)
        if context.inner is not None:
            if context.sealer and self.method == "forward":
                return context.sealer.call(self.tally.name, self.module, self.original, args, kwargs)
            return self.original(*args, **kwargs)
        if context.survey and context.survey.stands_aside(self):
            return context.survey.watch(self, args, kwargs)
        if context.entered is self or self._is_too_small():
            return self.original(*args, **kwargs)
        if self.method == "forward" and self.module.__dict__.get("forward") is not self and self.step_outside():
            return self._run_original(Refusal(), args, kwargs)  # The weights have been fetched.
        return self._answer(args, kwargs)

    def step_outside(self) -> bool:
        """If hooks on the module itself fetch weights or shard arguments, answer the next calls from outside them."""
        if hooked := bool(weight_hooks(self.module)) or shards_arguments(self.module):
            vars(self.module).setdefault(ENTRANCE, Entrance(self))
        return hooked

    def _is_too_small(self) -> bool:
        return context.after_fault and self._parameter_count() < _MIN_DELEGATE_PARAMETERS

    def _for_dynamo(self) -> Callable[..., Any]:
        """Return what to call under `torch.compile`, and take the stages inside out of its sight.

        Dynamo guards on the identity of a patched `forward`, so it would compile each of a model's equal blocks anew.
        """
        if self._hidden is None:
            found = [vars(module).get("forward") for module in self.module.modules() if module is not self.module]
            plain = [item for item in found if isinstance(item, Stage) and item.replaced is None and not item.permanent]
            self._hidden = [item for item in plain if vars(item.module).get("forward") is item]
            for stage in self._hidden:
                vars(stage.module).pop("forward", None)
        original = self.original
        # Dynamo starts no graph in torch's own code.
        return partial(_enter, original) if str(getattr(original, "__module__", "")).startswith("torch.") else original

    def _unhide(self) -> None:
        hidden, self._hidden = self._hidden, None
        for stage in hidden or ():
            if stage.enabled:
                vars(stage.module).setdefault("forward", stage)

    def _class_function(self) -> Any:
        """Dynamo cannot take an attribute of a class that is allowed in its graphs, as diffusers' blocks are."""
        if type(self.module) is self._class:
            return next(scope[self.method] for scope in self._scopes if self.method in scope)
        return getattr(type(self.module), self.method)

    def report(self) -> StageReport:
        tally, route = copy.deepcopy(self.tally), self.router and self.router.latest
        if not (self.router and route):
            return tally
        parts = list(zip(route.plan.parts, route.engines, route.choices, strict=True))
        return replace(
            tally,
            work_saved=self._skipped_work / max(1, self._work),
            extra_bytes=self.router.routes.nbytes,
            parts={part.name: loaded.backend for part, loaded, _ in parts},
            trials={f"{part.name}: {name}": text for part, _, choice in parts for name, text in choice.trials.items()},
        )

    def routing(self) -> Router:
        self.router = self.router or Router(self.module, self.options, self.tally)
        return self.router

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._hidden is not None:
            self._unhide()
        if self.on_call:
            self.on_call()
        router = self.routing()
        router.routes.kept.schedule.hint = self.schedule
        try:
            call = Call(args, kwargs)
        except StageError as error:
            return self._run_original(Refusal(str(error), fault=True, delegate=True), args, kwargs)
        if self.method != "forward":
            fetch_weights(self.module, self.original)
        verdict = Refusal("a CUDA graph is being captured") if is_capturing() else self._route(router, call)
        if isinstance(verdict, Refusal):
            value = self._run_original(verdict, args, kwargs)
            router.note_refused(call, verdict)
            return value
        if isinstance(verdict, Attempt):
            return self._attempt(router, verdict)
        run, answer = verdict
        if (outputs := self._run_engines(router, run)) is None:
            if not answer.draws:
                with standing_aside():
                    return self._whole(*args, **kwargs)
            recording = run.route.recording  # The noise has been drawn, so only the arithmetic is done again.
            tensors = recording.replay(run.values, recording.outputs)
            outputs = [tensors[slot] for slot in recording.outputs]
        return answer.result(outputs, call)

    def _route(self, router: Router, call: Call) -> tuple[Run, Answer] | Attempt | Refusal:
        shortcut = self.shortcut
        if shortcut and shortcut.may_skip() and (found := router.glance(call)) and shortcut.skips(found[0]):
            return found
        return router.route(call, shortcut.outputs if shortcut else None)

    def _attempt(self, router: Router, attempt: Attempt) -> Any:
        return self.record(router, attempt)

    def record(self, router: Router, attempt: Attempt) -> Any:
        """Run the Python. Its value is the call's, with an engine's numbers in it if there is one."""
        recorder = router.recorder_for(attempt)
        for before in attempt.before:
            before.remember()
        sealer, inner = Sealer(recorder, router.tickets, *attempt.seal), dict[Stage, int]()
        try:
            try:
                context.inner, context.sealer = inner, sealer
                context.hand_over = partial(self._hand_over, router, recorder, inner)
                router.tickets.begin()
                with through_the_tape(self.module, recorder, router.tickets):
                    value = self._run_recorded(recorder)
            finally:
                context.inner = context.sealer = context.hand_over = None
            verdict = router.conclude(attempt, recorder, value, self.roots, self._repeats(inner), sealer)
            if isinstance(verdict, Refusal):
                self._count_refusal(verdict)
                return value
            following = recorder.following
            if verdict.route.recording.exchanges:  # Whatever stops the engines, no exchange may be made twice.
                recorder.following = []
            if (outputs := self._run_engines(router, verdict)) is None:
                recorder.following = following
            else:
                recorder.fill(outputs)
            return value
        finally:
            recorder.catch_up()

    def _hand_over(self, router: Router, recorder: Recorder, inner: "dict[Stage, int]", stage: "Stage") -> None:
        """Let the stages inside answer for the rest of a long loop, such as a video's chunks or a picture's tiles."""
        if recorder.length <= router.max_unrolled or context.inner is not inner or recorder.busy:
            return
        with recorder.aside():
            # Offloaders' hooks go through the recorder until the call ends.
            ends = self._repeats({stage: inner[stage]}) and not any(map(weight_hooks, self.module.modules()))
        if ends:
            recorder.leave("it is a loop")
            context.inner = context.sealer = context.hand_over = None

    def _run_recorded(self, recorder: Recorder) -> Any:
        return recorder.run(without_fetching(self._whole))

    def _run_engines(self, router: Router, run: Run) -> Sequence[Tensor] | None:
        """Return None if the original's arithmetic has to answer after all."""
        start, route, tally = now(), run.route, self.tally
        try:
            shortcut = self.shortcut
            outputs = shortcut.outputs(run) if shortcut and (shortcut.is_whole or not run.extras) else run.confirmed()
            if route.finite and not all_finite(outputs):
                raise StageError(NOT_FINITE)
        except Unfinished as error:
            raise error.__cause__ or error from None
        except Exception as error:  # Runtimes raise what they like. The next call gets a new check.
            router.checker.doubt(route, error)
            self._count_refusal(Refusal(summarise(error)))
            return error.outputs if isinstance(error, Salvaged) else None
        if not (run.reused or run.checked):
            elapsed = (now() - start) * 1e3
            tally.engine_ms = 0.75 * (tally.engine_ms or elapsed) + 0.25 * elapsed
        self._count_run(run)
        return outputs

    def _run_original(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._count_refusal(refusal)
        after_fault = context.after_fault
        try:
            context.inner, context.after_fault = None if refusal.delegate else {}, after_fault or refusal.fault
            return self._whole(*args, **kwargs)
        finally:
            context.inner, context.after_fault = None, after_fault

    def _count_run(self, run: Run) -> None:
        tally = self.tally
        tally.backend, tally.reason, self.is_loop = run.route.engines[-1].backend, None, False
        tally.provider = getattr(run.engines[-1], "provider", None)
        tally.engine_calls += 1
        tally.reused_calls += run.reused
        self._work += sum(run.route.work)
        self._skipped_work += run.skipped_work

    def _count_refusal(self, refusal: Refusal) -> None:
        if refusal.reason == COMPILED:  # The user has asked for that.
            refusal = replace(refusal, fault=False)
        self.is_loop, tally = refusal.is_loop, self.tally
        if refusal.is_loop:
            return
        if self.shortcut:
            self.shortcut.bypassed()
        if refusal.reason and refusal.reason != tally.reason:
            tally.backend, tally.reason = "eager", refusal.reason
            logger.info("%s runs the original code: %s", tally.name, refusal.reason)
        if refusal.fault and self.options.strict:
            raise StageError(f"{tally.name} cannot run on an engine: {tally.reason}. Without strict=True it falls back")
        tally.eager_calls += 1
        if refusal.fault and not context.after_fault and not self._warned:
            self._warned = True
            warnings.warn(f"{tally.name} runs the original code: {tally.reason}", FallbackWarning, stacklevel=2)

    def _parameter_count(self) -> int:
        if self._parameters is None:
            self._parameters = sum(parameter.numel() for parameter in self.module.parameters())
        return self._parameters

    def _repeats(self, inner: "dict[Stage, int]") -> bool:
        least = _LOOP_SHARE * self._parameter_count()
        return any(count >= LOOP_CALLS and stage._parameter_count() >= least for stage, count in inner.items())


class Entrance(Wrapper):
    """Has a stage answer from outside the hooks that fetch its module's weights.

    Libraries wrap and unwrap `forward` as they please, so it stands in for what `nn.Module.__call__` calls first.
    """

    __slots__ = ("_stage",)

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def wrapped(self) -> None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stage, entered = self._stage, context.entered
        compiling = torch.compiler.is_dynamo_compiling() or torch_private.frame_compiler() is not None
        if compiling or not stage.enabled or context.inner is not None or stage._is_too_small():
            return getattr(type(stage.module), ENTRANCE)(stage.module, *args, **kwargs)
        try:
            context.entered = stage
            return stage._answer(args, kwargs)
        finally:
            context.entered = entered


def _enter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# Dynamo keeps eight graphs for a code object, which every module would share. It starts from the original instead.
torch_private.skip_frame(Stage.__call__, callees=False)
torch_private.skip_frame(Stage._for_dynamo, callees=True)
