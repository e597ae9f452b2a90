"""A stage that is a whole sampling loop, so that a request is one program.

The program is a recording of the model's own method, in which an adapter replaces whatever makes the host wait. Where
that fails, the method runs as written and its submodules are the stages.
"""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import nn

from stepfold.base.accuracy import all_finite
from stepfold.base.calls import Call, Result
from stepfold.base.options import Options
from stepfold.capture.recorder import Recorder
from stepfold.errors import StageError
from stepfold.passes.dependence import Role
from stepfold.policies import nitrogen
from stepfold.policies.excerpt import Unlisted
from stepfold.runtime import readback
from stepfold.runtime.context import standing_aside
from stepfold.runtime.install import title
from stepfold.runtime.refusals import Refusal
from stepfold.runtime.roles import Roles
from stepfold.runtime.router import Attempt, Router
from stepfold.runtime.stage import Stage

# Other backends would keep a copy of a layer's weights for each step of a loop.
_BACKENDS = ("auto", "torch", "inductor")


class Adapter(Protocol):
    """What must be known about a model to record its loop. Each is a module beside this one."""

    def methods(self, module: nn.Module) -> tuple[str, ...]:
        """Name the module's loops, if it is this adapter's model."""

    def request(self, arguments: list[Any]) -> tuple[list[Any], torch.device] | None:
        """Return the arguments cut down to what the loop reads, and where it runs; None if they are odd."""

    def substitutes(self, module: nn.Module) -> Mapping[str, Callable[..., Any]]:
        """Return, by name, what to record in place of the methods that make the host wait."""

    def verify(self, module: nn.Module) -> None:
        """Raise a StageError unless the substitutes give what this module's methods give."""


ADAPTERS: tuple[Adapter, ...] = (nitrogen,)


def loop_methods(module: nn.Module) -> dict[str, Adapter]:
    return {method: adapter for adapter in ADAPTERS for method in adapter.methods(module)}


def loops(name: str, module: nn.Module, options: Options) -> dict[str, type[Stage]]:
    """Return the loops that may be one program. A backend that is named for a submodule needs that to be a stage."""
    found: dict[str, type[Stage]] = {}
    for method in () if "whole_loop" in options.skip else loop_methods(module):
        backend = options.backend_for(loop := title(name, module, method))
        chosen = {kind for stage, kind in options.by_stage.items() if not f"{loop}.".startswith(f"{stage}.")}
        found |= {method: Loop} if backend in _BACKENDS and chosen <= {backend} else {}
    return found


class _AsWritten(Exception):
    """The method has to run on its caller's own arguments. Nothing has been computed."""


class _SteadyRouter(Router):
    """To plan so long a program again, or to try another backend on it, would stall a game for many seconds."""

    max_unrolled = math.inf

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.checker.horizon = 0.0  # `warmup` raises it for a while.

    def _new_roles(self, call: Call) -> Roles:
        """Ids and masks are the conditioning, whatever later calls show."""
        ids = [i for i, tensor in enumerate(call.tensors) if not tensor.is_floating_point()]
        return Roles(call, self.checker.options, {f"input_{i}": Role.CONDITIONING for i in ids})


class Loop(Stage):
    __slots__ = ("_on_host", "_reads_more")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._on_host, self._reads_more = True, False

    @property
    def _adapter(self) -> Adapter:
        return loop_methods(self.module)[self.method]

    def repeat_as_written(self) -> None:
        """Give the submodules the calls that they would have had, without moving the random stream."""
        for way in self.router.ways if self.router else ():
            for call in map(way.call, list(way.numbers.values())):
                gpus = [t.device for t in call.tensors[:1] if not t.is_cpu]
                with torch.random.fork_rng(gpus), torch.no_grad(), way.casting():
                    self.original(*call.args, **call.kwargs)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        if (request := self._adapter.request(given)) is None:
            self._count_refusal(Refusal("its arguments are not the usual ones"))
            return self.original(*args, **kwargs)
        arguments, device = given if self._reads_more else request[0], request[1]
        on_host = not readback.is_remote(torch.empty(0, device=device))
        if self.router is None or on_host != self._on_host:
            # To look for repeated inputs on a GPU is to wait for them, and to cut the program is a second launch.
            options = self.options if on_host else replace(self.options, skip=self.options.skip | {"reuse"})
            self.router, self._on_host = _SteadyRouter(self.module, options, self.tally), on_host
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        stream, named = generator.get_state(), dict(zip(kwargs, arguments[len(args) :], strict=True))
        try:
            with _grad_mode(self.original)():
                value = super()._answer(tuple(arguments[: len(args)]), named)
            # A substitute cannot raise, so it gives NaNs for input that the model would refuse.
            if not on_host or all_finite(Result(value, Call((), {})).tensors):
                return value
        except _AsWritten:
            return self.original(*args, **kwargs)
        except Unlisted as error:
            self._reads_more = not error.missing
        generator.set_state(stream)
        with standing_aside():
            return self.original(*args, **kwargs)

    def _record(self, router: Router, attempt: Attempt) -> Any:
        try:
            if not attempt.holding:
                self._adapter.verify(self.module)
        except StageError as error:
            self._run_original(Refusal(str(error)), (), {})
        return super()._record(router, attempt)

    def _run_recorded(self, recorder: Recorder) -> Any:
        state, substitutes = self.module.__dict__, self._adapter.substitutes(self.module)
        # They do not run, but an edit to one must bring the verification round again.
        written = [getattr(type(self.module), name).__code__ for name in substitutes]
        recorder.profile.code |= {id(code): code for code in written}
        try:
            state.update(substitutes)
            return recorder.run(self.original)
        finally:
            for name in substitutes:
                state.pop(name, None)

    def _run_original(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._count_refusal(refusal)
        raise _AsWritten

    def _count_refusal(self, refusal: Refusal) -> None:
        """The submodules take over, and each warns for itself if it cannot have an engine either."""
        super()._count_refusal(replace(refusal, fault=False))

    def _repeats(self, inner: Any) -> bool:
        return False


@contextlib.contextmanager
def by_submodule(stages: list[Stage]) -> Iterator[None]:
    """Have the stages look, for a while, as if no loop had ever been one program."""
    before = [(stage, stage.router, stage.tally) for stage in stages if isinstance(stage, Loop) or not stage.router]
    try:
        for stage, _, tally in before:
            stage.tally = copy.deepcopy(tally)
        for loop in (stage for stage in stages if isinstance(stage, Loop)):
            loop.repeat_as_written()
            loop.router = None
        yield
    finally:
        for stage, router, tally in before:
            stage.router, stage.tally = router, tally


def _grad_mode(method: Callable[..., Any]) -> Callable[[], Any]:
    """Return the `torch.inference_mode()` or `torch.no_grad()` that a method is decorated with, if it is."""
    function = getattr(method, "__func__", None)
    cells = (
        zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if inspect.isfunction(function)
        else ()
    )
    factory: Any = next((cell.cell_contents for name, cell in cells if name == "ctx_factory"), None)
    decorated = isinstance(getattr(factory, "__self__", None), (torch.inference_mode, torch.no_grad))
    return factory if decorated else contextlib.nullcontext
