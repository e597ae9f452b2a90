"""A stage that is a whole sampling loop, so that a chunk of actions is one program.

Every method of the user's own classes is watched. One that turns out to repeat a layer, and is the innermost to hold
all the layers' calls, becomes a stage. Where that fails, the method runs as written and what it calls are the stages.
"""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from stepfold.base import background, torch_private
from stepfold.base.accuracy import all_finite
from stepfold.base.calls import Call, Result
from stepfold.base.options import Options
from stepfold.capture import draws
from stepfold.capture.recorder import Recorder
from stepfold.errors import StageError
from stepfold.policies import nitrogen
from stepfold.policies.beside import PREPARING, WaitingRouter
from stepfold.policies.excerpt import Unlisted
from stepfold.policies.survey import Survey, Visit
from stepfold.reports import StageReport
from stepfold.runtime import readback
from stepfold.runtime.context import context, standing_aside
from stepfold.runtime.install import title
from stepfold.runtime.refusals import Refusal
from stepfold.runtime.roles import LONG
from stepfold.runtime.router import Attempt, Router
from stepfold.runtime.stage import LOOP_CALLS, Stage
from stepfold.runtime.ways import Ways

# Other backends have streams of their own, and keep a copy of the weights for each engine.
_BACKENDS = ("auto", "torch", "inductor")
_EARLY_CALLS = 4
# Their methods run no policy's loop.
_LIBRARIES = "builtins abc typing torch diffusers transformers huggingface_hub peft accelerate stepfold".split()


@cache
def _methods(kind: type) -> tuple[str, ...]:
    own = list(filter(_is_own, kind.__mro__))
    names = {name for base in own for name in vars(base) if not name.startswith("__") and not hasattr(nn.Module, name)}
    functions = {name: inspect.getattr_static(kind, name) for name in sorted(names)}
    return tuple(name for name, item in functions.items() if inspect.isfunction(item) and _returns_at_once(item))


def _is_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _LIBRARIES


def _returns_at_once(function: Any) -> bool:
    return not (inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function))


def _has_layers(module: nn.Module) -> bool:
    return any(item.ndim > 1 for child in module.children() for item in child.parameters())


def loop_methods(module: nn.Module) -> tuple[str, ...]:
    """Name the methods, other than `forward`, that might run a sampling loop."""
    return _methods(type(module)) if _has_layers(module) else ()  # type: ignore[arg-type]


def loops(name: str, module: nn.Module, options: Options) -> dict[str, type[Stage]]:
    """Return the loops that may be one program. A backend that is named for a submodule needs that to be a stage."""
    kinds: dict[str, type[Stage]] = dict.fromkeys(loop_methods(module), Loop)
    kinds |= {method: _Adapted for method in nitrogen.methods(module) if method in kinds}
    if _is_own(next(base for base in type(module).__mro__ if "forward" in vars(base))) and _has_layers(module):
        kinds["forward"] = Forward

    def is_allowed(loop: str) -> bool:
        chosen = {kind for stage, kind in options.by_stage.items() if not f"{loop}.".startswith(f"{stage}.")}
        return (
            "whole_loop" not in options.skip
            and (backend := options.backend_for(loop)) in _BACKENDS
            and chosen <= {backend}
        )

    return {method: kind for method, kind in kinds.items() if is_allowed(title(name, module, method))}


class _Candidate(Stage):
    __slots__ = ("_core", "_surveyed", "_visits", "callers", "found", "ways")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.found = self._surveyed = False
        self._visits = 0
        self._core: Visit | None = None  # the call inside it that takes over if it proves unfit
        # For `export`: the methods that last led to this loop, the innermost first, and each one's own such calls.
        self.callers: list[Loop] = []
        self.ways: Ways | None = None

    def promote(self) -> "Loop":
        stage: Any = self
        if not isinstance(self, Loop):  # Wrappers may hold it, so it must stay the same object.
            stage.__class__, stage.router, stage.is_loop = Loop, None, False
        stage.found = True
        return stage  # type: ignore[no-any-return]


class Forward(_Candidate):
    """An ordinary stage, unless it turns out to feed a layer's results back to it, and to be long or to draw noise."""

    __slots__ = ()
    may_loop = True

    def _run_recorded(self, recorder: Recorder) -> Any:
        value = super()._run_recorded(recorder)
        is_fit = not (recorder.measures or recorder.inventory.cached or recorder.following or context.entered is self)
        if is_fit and (recorder.draws or recorder.branches or recorder.length >= LONG):
            was_cut_short = recorder.length > self.routing().max_unrolled
            self.found = recorder.cycles() >= (1 if was_cut_short else LOOP_CALLS)
        return value

    def record(self, router: Router, attempt: Attempt) -> Any:
        value = super().record(router, attempt)
        if self.found and not self.shortcut:
            self.promote().routing().ways.add(attempt.call)
        return value


class Loop(_Candidate):
    """It passes its calls on until a survey has `found` that it runs the loop."""

    __slots__ = ()
    exports_whole = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch_private.frame_compiler() is not None:
            return super().__call__(*args, **kwargs)
        if context.inner is not None or self.is_open or not self.enabled:
            return self.original(*args, **kwargs)
        with background.Foreground():
            return self._pass(args, kwargs)

    def _pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        survey = context.survey
        if survey and survey.visits[-1].inner and not self.found:
            self._notice_repeat(survey, args, kwargs)
        try:
            if self.found:  # Whatever is outside it is no loop, and has layers of its own only by the way.
                context.survey = None
                if survey:
                    survey.meet_loop(self)
                    self.callers = []
                return self._answer(args, kwargs)
            context.survey = survey or Survey(not self._surveyed)
            return self._visit(context.survey, args, kwargs)
        finally:
            context.survey = survey

    def routing(self) -> Router:
        self.router = self.router or WaitingRouter(self.module, self.options, self.tally)
        return self.router

    def repeat_as_written(self) -> None:
        """Give the submodules the calls that they would have had, without moving the random stream."""
        for way in self.router.ways if self.router else ():
            for call in map(way.call, list(way.numbers.values())):
                rewind = draws.bookmark({torch.device("cpu"), *(t.device for t in call.tensors)}, call.generators)
                try:
                    with torch.no_grad(), way.casting():
                        self.original(*call.args, **call.kwargs)
                finally:
                    rewind()

    def _attempt(self, router: Any, attempt: Attempt) -> Any:
        if (afterwards := router.stand_by(self, attempt)) is None:
            value = self.record(router, attempt)
            if self._core and not (router.is_warm or self.shortcut) and router.is_unfit:
                core, self._core = self._core, None
                self.found, self.router, self.tally = False, None, StageReport(self.tally.name)
                _promote(core)
            return value
        with standing_aside():
            value = self.original(*attempt.call.args, **attempt.call.kwargs)
        self._count_refusal(Refusal(PREPARING))
        router.ways.add(attempt.call)
        afterwards(value)
        return value

    def _visit(self, survey: Survey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        visit = Visit(self, survey.describe(args, kwargs, bool(self.ways)))
        self._visits += 1
        value = survey.run(visit, args, kwargs, self._visits <= _EARLY_CALLS)
        self._surveyed |= survey.has_found and not survey.visits
        if len(visit.loops) == 1:  # With more, it is an episode.
            _note_caller(visit, visit.loops[0])
        if not survey.visits and visit.layers:
            self._surveyed = True
            if visit.repeats and not survey.has_found:
                _promote(visit)
            else:
                survey.note_withheld()
        return value

    def _notice_repeat(self, survey: Survey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A loop that its caller runs again is a whole chunk, and the caller an episode."""
        earlier = [visit for visit in survey.visits[-1].inner if visit.stage is self]
        if len(earlier) == 1 and earlier[0].is_long and not earlier[0].leads_to(survey.describe(args, kwargs)):
            survey.meet_loop(_promote(earlier[0]))

    def _count_refusal(self, refusal: Refusal) -> None:
        """The submodules take over, and each warns for itself if it cannot have an engine either."""
        super()._count_refusal(replace(refusal, fault=False))

    def _run_original(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # To make their engines would stall a loop that has been warmed up as one program.
        delegate = not (self.router and self.router.is_warm) or bool(self.router.reason_when_warm)
        return super()._run_original(replace(refusal, fault=False, delegate=delegate), args, kwargs)

    def _repeats(self, inner: Any) -> bool:
        return False


def _promote(visit: Visit) -> Loop:
    """Make a stage of the innermost method that holds all the layers, or the loop without the queues round it."""
    if inner := visit.hands_down():
        _note_caller(visit, loop := _promote(inner))
        return loop
    stage: Any = visit.stage
    loop = stage.promote()
    if visit.call:  # `export` needs an example.
        loop.routing().ways.add(visit.call)
    loop._core = (core := visit.core()) and core.without_tensors()
    return loop


def _note_caller(visit: Visit, loop: Any) -> None:
    stage: Any = visit.stage
    stage.ways = stage.ways or Ways()
    if visit.call:
        stage.ways.add(visit.call)
        loop.callers.append(stage)


class _AsWritten(Exception):
    """The method has to run on its caller's own arguments. Nothing has been computed."""


class _Adapted(Loop):
    """NitroGen's loops, which are recorded with a stand-in for one method. See `nitrogen`."""

    __slots__ = ("_reads_more",)
    exports_whole = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.found, self._reads_more = True, False

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        if (request := nitrogen.request(given)) is None:
            self._count_refusal(Refusal("its arguments are not the usual ones"))
            return self.original(*args, **kwargs)
        arguments, images = given if self._reads_more else request[0], request[1]
        rewind, named = draws.bookmark([images.device]), dict(zip(kwargs, arguments[len(args) :], strict=True))
        try:
            value = super()._answer(tuple(arguments[: len(args)]), named)
            # The stand-in cannot raise, so it gives NaNs for input that the model would refuse.
            if readback.is_remote(images) or all_finite(Result(value, Call((), {})).tensors):
                return value
        except _AsWritten:
            return self.original(*args, **kwargs)
        except Unlisted as error:
            self._reads_more = not error.missing
        rewind()
        with standing_aside():
            return self.original(*args, **kwargs)

    def record(self, router: Router, attempt: Attempt) -> Any:
        try:
            if not attempt.before:
                nitrogen.verify(self.module)
        except StageError as error:
            self._run_original(Refusal(str(error)), (), {})
        return super().record(router, attempt)

    def _run_recorded(self, recorder: Recorder) -> Any:
        with nitrogen.substituted(self.module) as written:
            # It does not run, but an edit to it must bring the verification round again.
            recorder.profile.code[id(written)] = written
            return recorder.run(self.original)

    def _run_original(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._count_refusal(refusal)
        raise _AsWritten


@contextlib.contextmanager
def by_submodule(stages: list[Stage]) -> Iterator[None]:
    """Have the stages look, for a while, as if no loop had ever been one program."""
    found = [stage for stage in stages if isinstance(stage, Loop) and stage.enabled]
    before = [(stage, stage.router, stage.tally) for stage in stages if isinstance(stage, Loop) or not stage.router]
    try:
        for stage, _, tally in before:
            stage.tally = copy.deepcopy(tally)
        for loop in found:
            loop.enabled = False
        for loop in found:
            loop.repeat_as_written()
            loop.router = None
        yield
    finally:
        for loop in found:
            loop.enabled = True
        for stage, router, tally in before:
            stage.router, stage.tally = router, tally


torch_private.skip_frame(Loop.__call__, callees=False)
