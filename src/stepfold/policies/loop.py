"""A stage that is a whole sampling loop, so that a request is one program.

The program is the model's own method, traced. Its noise is drawn beforehand and passed in, and an adapter replaces
whatever makes the host wait. Where that fails, the method runs as written and its submodules are the stages.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepfold.base.calls import Call, copy_call
from stepfold.base.options import Options
from stepfold.base.timing import RandomState
from stepfold.capture.repeats import Repeats
from stepfold.errors import StageError, summarise
from stepfold.graph import Spec
from stepfold.passes.dependence import Role
from stepfold.runtime import readback
from stepfold.runtime.checking import Pending
from stepfold.runtime.family import Family
from stepfold.runtime.roles import History
from stepfold.runtime.route import Run
from stepfold.runtime.stage import Stage, _context, standing_aside
from stepfold.runtime.tune import Decline, Tuner

_NOISE = "stepfold_noise"


class Adapter(Protocol):
    """What must be known about a model to trace its loop. Each is a module in `adapters`."""

    def methods(self, module: nn.Module) -> tuple[str, ...]:
        """Name the module's loops, if it is this adapter's model."""

    def request(self, module: nn.Module, arguments: list[Any]) -> tuple[list[Any], Spec] | None:
        """Return the arguments cut down to what the loop reads, and the noise that it draws; None if they are odd."""

    def substitutes(self, module: nn.Module) -> Mapping[str, Callable[..., Any]]:
        """Return, by name, what to trace in place of the methods that a graph cannot hold."""

    def verify(self, module: nn.Module) -> None:
        """Raise a StageError unless the substitutes give what this module's methods give."""


@dataclass
class Excerpt:
    """Some entries of a dict. Code that asks for another, or edits or lists them, fails rather than being misled."""

    entries: dict[str, Tensor]

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.entries:
            raise StageError(f"it reads the entry {key!r} of its input")
        return self.entries[key]

    def get(self, key: str, default: Any = None) -> Tensor:
        return self[key]


class _Declined(Exception):
    """The method has to run as written. It carries the cause if the method failed when it was given its noise."""

    def __init__(self, delegate: bool) -> None:
        self.delegate = delegate  # Bad input is no reason to build an engine for each submodule.


class _GivenNoise(TorchFunctionMode):
    """Answers the first `torch.randn`."""

    def __init__(self, noise: Tensor, is_first_draw: Callable[[], bool]) -> None:
        super().__init__()
        self._noise, self._is_first_draw = noise, is_first_draw
        self.taken = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn and not self.taken and kwargs.keys() <= {"size", "dtype", "device"}:
            asked, noise = torch.empty(*args, **kwargs), self._noise
            self.taken = (asked.shape, asked.dtype, asked.device) == (noise.shape, noise.dtype, noise.device)
            if self.taken and self._is_first_draw():
                return noise.clone()
            raise StageError("it draws other random numbers before its noise")
        return func(*args, **kwargs)


def _with_noise(method: Callable[..., Any], given: _GivenNoise, args: Any, kwargs: Mapping[str, Any]) -> Any:
    with given:
        value = method(*args, **kwargs)
    if not given.taken:
        raise StageError("it does not draw its noise with torch.randn")
    return value


@dataclass
class _Traceable:
    """The loop as a function of its noise. It edits the module, so only a deep copy of it may be called."""

    module: nn.Module
    method: Callable[..., Any]
    substitutes: Callable[[nn.Module], Mapping[str, Callable[..., Any]]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        repeats = Repeats(self.module)
        for child in self.module.children():
            repeats.follow(child, "forward", child.forward)
        for name, function in self.substitutes(self.module).items():
            repeats.follow(self.module, name, function)
        return _with_noise(self.method, _GivenNoise(kwargs.pop(_NOISE), lambda: True), args, kwargs)


@dataclass
class _Reference:
    """The model's own method, untouched but for taking its noise as an argument. Engines are compared with this."""

    traceable: _Traceable

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.traceable.method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _NOISE not in kwargs:
            return self.__wrapped__(*args, **kwargs)
        noise = kwargs.pop(_NOISE)
        try:
            return _with_noise(self.traceable.method, _GivenNoise(noise, RandomState([noise]).is_current), args, kwargs)
        except Exception as error:  # The method will run again as written, and raise for itself if it still must.
            raise _Declined(delegate=False) from error


class _SteadyTuner(Tuner):
    """To plan so long a program again, or to try another backend on it, would stall a game for many seconds."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.checker.foresight = 0.0  # `warmup` raises it for a while.

    def _new_family(self, identity: tuple[Any, ...], call: Call) -> Family:
        """Ids and masks are the conditioning, whatever later calls show."""
        family, ids = super()._new_family(identity, call), [not tensor.is_floating_point() for tensor in call.tensors]
        family.roles = {f"input_{i}": Role.CONDITIONING for i, is_id in enumerate(ids) if is_id}
        family.history = History(call, wanted=False)
        return family


class Loop(Stage):
    __slots__ = ("_adapter", "_on_host", "_refusal")

    def __init__(
        self, adapter: Adapter, module: nn.Module, method: str, name: str, options: Options, replaced: Any = None
    ) -> None:
        super().__init__(module, method, name, options, replaced)
        self._adapter, self._on_host = adapter, True
        self._refusal: tuple[str | None, str | None] | None = None  # the model's structure, and why it has no program

    @property
    def written(self) -> Callable[..., Any]:
        """The method that this stands in for."""
        return super().original

    @property
    def original(self) -> Callable[..., Any]:
        return _Reference(_Traceable(self.module, self.written, self._adapter.substitutes))

    def __getattr__(self, name: str) -> Any:
        return self.written if name == "__wrapped__" else getattr(self._plain(), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loop":
        twin = memo[id(self)] = Loop(self._adapter, self.module, self.method, self.tally.name, self.options)
        twin.module, twin.replaced = copy.deepcopy((self.module, self.replaced), memo)
        return twin

    def __reduce__(self) -> Any:
        return self._plain().__reduce__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self.enabled or _context.inner is not None:
            return self.written(*args, **kwargs)
        request = self._adapter.request(self.module, [*args, *kwargs.values()])
        if request is None or self._is_refused():
            self._count_decline(Decline(self._refusal[1] if self._refusal else "its arguments are not the usual ones"))
            return self.written(*args, **kwargs)
        arguments, like = request
        stream = RandomState([torch.empty(0, device=like.device)])
        with _grad_mode(self.written)():
            noise = torch.randn(like.shape, dtype=like.dtype, device=like.device)
            named = dict(zip(kwargs, arguments[len(args) :], strict=True))
            try:
                return super().__call__(*arguments[: len(args)], **named, **{_NOISE: noise})
            except _Declined as declined:
                delegate, failure = declined.delegate, declined.__cause__ and summarise(declined.__cause__)
        stream.restore()
        with contextlib.nullcontext() if delegate else standing_aside():
            value = self.written(*args, **kwargs)
        if failure:  # The arguments were not to blame.
            self._count_decline(Decline(failure, fault=True))
        return value

    def repeat_as_written(self) -> None:
        """Give the submodules the calls that they would have had, without moving the random stream."""
        if self.tuner and self.tuner.example:
            call = copy_call(self.tuner.example[0])
            with RandomState([call.kwargs.pop(_NOISE)]).replayed(), torch.no_grad():
                self.written(*call.args, **call.kwargs)

    def _plain(self) -> Stage:
        return Stage(self.module, self.method, self.tally.name, self.options, self.replaced)

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run | Pending | Decline:
        on_host = not readback.is_remote(kwargs[_NOISE])
        if self.tuner is None or on_host != self._on_host:
            # To look for repeated inputs on a GPU is to wait for them, and to cut the program is a second launch.
            options = self.options if on_host else replace(self.options, skip=self.options.skip | {"reuse"})
            self.tuner, self._on_host = _SteadyTuner(self.module, self.method, options, self.tally), on_host
        verdict = super()._route(args, kwargs)
        return replace(verdict, delegate=True) if isinstance(verdict, Decline) and verdict.reason else verdict

    def _settle(self, pending: Pending) -> Any:
        try:
            self._adapter.verify(self.module)
        except StageError as error:
            self._count_decline(Decline(str(error), fault=True))
            raise _Declined(delegate=True) from None
        return super()._settle(pending)

    def _run_original(self, decline: Decline, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise _Declined(decline.delegate) from None

    def _count_decline(self, decline: Decline) -> None:
        """The submodules take over, and each warns for itself if it cannot have an engine either."""
        if decline.fault:
            self._refusal = self._structure(), decline.reason
        super()._count_decline(replace(decline, fault=False))

    def _is_refused(self) -> bool:
        if self._refusal and self._refusal[0] != self._structure():
            self._refusal = None
        return self._refusal is not None

    def _structure(self) -> str | None:
        assert self.tuner
        with self.lock, contextlib.suppress(StageError, RecursionError):
            return self.tuner.tracker.current().structure
        return None

    def _repeats_submodule(self, inner: Any) -> bool:
        return False


@contextlib.contextmanager
def by_submodule(stages: list[Stage]) -> Iterator[None]:
    """Have the stages look, for a while, as if no loop had ever been one program."""
    before = [(stage, stage.tuner, stage.tally) for stage in stages if isinstance(stage, Loop) or not stage.tuner]
    try:
        for stage, _, tally in before:
            stage.tally = copy.deepcopy(tally)
        for loop in (stage for stage in stages if isinstance(stage, Loop)):
            loop.repeat_as_written()
            loop.tuner = None
        yield
    finally:
        for stage, tuner, tally in before:
            stage.tuner, stage.tally = tuner, tally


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
