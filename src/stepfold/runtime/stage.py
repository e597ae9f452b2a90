"""The drop-in call on the user's own module: answer from an engine where one has been checked, and count what ran."""

import contextlib
import copy
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stepfold.base.accuracy import all_finite
from stepfold.base.calls import Call
from stepfold.base.lane import is_capturing
from stepfold.base.options import Options
from stepfold.errors import FallbackWarning, StageError, summarise
from stepfold.reports import StageReport
from stepfold.runtime.checking import Pending
from stepfold.runtime.route import Run
from stepfold.runtime.tune import Decline, Tuner
from stepfold.watch.walk import Transparent

# Inside a stage that fell back, a submodule smaller than this is not worth an engine of its own.
_MIN_DELEGATE_PARAMETERS = 250_000
_LOOP_CALLS, _LOOP_SHARE = 3, 0.05


class _Context(threading.local):
    # Set while a stage's original code runs whole. It counts the calls of the stages inside, which stand aside.
    inner: "Counter[Stage] | None" = None
    # Set while a stage that has reported its fallback lets the stages inside try for themselves.
    after_fault = False


_context = _Context()


@contextlib.contextmanager
def standing_aside() -> Iterator["Counter[Stage]"]:
    """Have every stage that this thread calls run its original code, and count those calls."""
    previous = _context.inner
    inner = _context.inner = Counter()
    try:
        yield inner
    finally:
        _context.inner = previous


class Shortcut(Protocol):
    """Stands between a stage and its checked engines. See `lossy`."""

    def outputs(self, run: Run) -> Sequence[Tensor]:
        """Answer a call that the engines could."""

    def bypassed(self) -> None:
        """Take note of a call that the original code answers."""


class Stage(Transparent):
    """Stands in for one method of one module."""

    # With no __dict__, there is nothing for `functools.wraps` to copy onto a wrapper that someone adds.
    __slots__ = (
        *("module", "method", "options", "enabled", "is_loop", "on_call", "tally", "tuner", "shortcut"),
        *("lock", "_warned", "_parameters", "_work", "_skipped_work", "__weakref__"),
    )

    def __init__(self, module: nn.Module, method: str, name: str, options: Options, replaced: Any = None) -> None:
        self.module, self.method, self.options, self.replaced = module, method, options, replaced
        self.enabled = True
        self.is_loop = False
        self.on_call: Callable[[], None] | None = None
        self.tally = StageReport(name)
        self.tuner: Tuner | None = None  # Most modules are only ever called from inside another stage.
        self.shortcut: Shortcut | None = None
        self.lock = threading.RLock()
        self._warned = False
        self._parameters: int | None = None
        self._work = self._skipped_work = 0

    @property
    def original(self) -> Callable[..., Any]:
        return self.replaced or getattr(type(self.module), self.method).__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        """Look like the method to code that inspects it."""
        if name == "__wrapped__":
            return self.original
        if name in ("__name__", "__qualname__", "__self__", "__func__", "__code__", "__globals__", "__annotations__"):
            return getattr(self.original, name)
        raise AttributeError(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stage":
        twin = memo[id(self)] = Stage(self.module, self.method, self.tally.name, self.options)
        twin.module, twin.replaced = copy.deepcopy((self.module, self.replaced), memo)
        return twin

    def __reduce__(self) -> Any:
        """Pickle as the original method, so that a saved module loads without stepfold."""
        return (self.replaced or self.original).__reduce__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self.enabled:
            return self.original(*args, **kwargs)
        if _context.inner is not None:
            _context.inner[self] += 1
            return self.original(*args, **kwargs)
        if _context.after_fault and self._parameter_count() < _MIN_DELEGATE_PARAMETERS:
            return self.original(*args, **kwargs)
        if self.on_call:
            self.on_call()
        with self.lock:
            verdict = self._route(args, kwargs)
            if isinstance(verdict, Pending):
                return self._settle(verdict)
        if isinstance(verdict, Run):
            return self._run_engine(verdict)
        self._count_decline(verdict)
        return self._run_original(verdict, args, kwargs)

    def report(self) -> StageReport:
        route = self.tuner.latest if self.tuner else None
        if self.tuner is None or route is None:
            return copy.deepcopy(self.tally)
        choices = route.plan.choices
        return replace(
            copy.deepcopy(self.tally),
            work_saved=self._skipped_work / max(1, self._work),
            extra_bytes=self.tuner.checker.engines.nbytes,
            parts={part.name: choice.backend for part, choice in choices.items()},
            trials={
                f"{p.name}: {name}": result for p, choice in choices.items() for name, result in choice.trials.items()
            },
        )

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run | Pending | Decline:
        self.tuner = self.tuner or Tuner(self.module, self.method, self.options, self.tally)
        try:
            call = Call(args, kwargs)
            if (
                torch.jit.is_tracing()
                or torch._C._are_functorch_transforms_active()
                or is_capturing()
                or not all(map(_is_plain, call.tensors))
            ):
                return Decline("it is being traced, or was given a tensor that is not an ordinary dense one")
            if torch.is_grad_enabled() and any(
                tensor.requires_grad for tensor in (*call.tensors, *self.tuner.tracker.current().walk.tensors)
            ):
                return Decline("gradients are on; call it under torch.no_grad() to use an engine")
            if self.shortcut:  # It may not want the exact step to run.
                return self.tuner.route(call)
            return self.tuner.head_start.route(call, self.tuner.route, self.tuner.tracker.tensors)
        except (StageError, RecursionError) as error:
            return Decline(summarise(error), fault=True, delegate=True)

    def _settle(self, pending: Pending) -> Any:
        assert self.tuner
        with standing_aside() as inner:
            value, outcome = self.tuner.settle(pending, self.original, lambda: self._repeats_submodule(inner))
        if isinstance(outcome, Run) and self.shortcut and not outcome.route.plan.step.random:
            return self._run_engine(outcome)  # A request must come out the same whether or not it held a check.
        if isinstance(outcome, Run):
            self._count_run(outcome)
        else:
            self._count_decline(outcome)
        return value

    def _run_engine(self, run: Run) -> Any:
        assert self.tuner
        start = time.perf_counter()
        try:
            outputs = shortcut.outputs(run) if (shortcut := self.shortcut) else run.outputs()
            if run.route.finite and not run.reused and not all_finite(outputs):
                raise StageError("the engine gave infinities or NaNs")
        except Exception as error:  # If the input is to blame, the original raises its own, clearer error below.
            with self.lock:
                self.tuner.recover(run, error)
            decline = Decline(summarise(error))
        else:
            value = run.route.result(outputs, run.call, edit_arguments=True)
            if not run.reused:
                elapsed = (time.perf_counter() - start) * 1e3
                self.tally.engine_ms = 0.75 * (self.tally.engine_ms or elapsed) + 0.25 * elapsed
            self._count_run(run)
            return value
        self._count_decline(decline)
        return self._run_original(decline, run.call.args, run.call.kwargs)

    def _run_original(self, decline: Decline, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        after_fault = _context.after_fault
        _context.inner = None if decline.delegate else Counter()
        _context.after_fault = after_fault or decline.fault
        try:
            return self.original(*args, **kwargs)
        finally:
            _context.inner, _context.after_fault = None, after_fault

    def _count_run(self, run: Run) -> None:
        tally, plan = self.tally, run.route.plan
        tally.backend, tally.reason, self.is_loop = plan.choices[plan.step].backend, None, False
        tally.provider = getattr(run.engines[-1], "provider", None)
        tally.engine_calls += 1
        tally.reused_calls += run.reused
        self._work += sum(run.route.work)
        self._skipped_work += run.skipped_work

    def _count_decline(self, decline: Decline) -> None:
        self.is_loop = decline.is_loop
        if decline.is_loop:
            return
        if self.shortcut:
            self.shortcut.bypassed()
        if decline.reason:
            self.tally.backend, self.tally.reason = "eager", decline.reason
        if decline.fault and self.options.strict:
            raise StageError(
                f"{self.tally.name} cannot run on an engine: {decline.reason}. Without strict=True it falls back"
            )
        self.tally.eager_calls += 1
        if decline.fault and not _context.after_fault and not self._warned:
            self._warned = True
            warnings.warn(f"{self.tally.name} runs the original code: {decline.reason}", FallbackWarning, stacklevel=2)

    def _parameter_count(self) -> int:
        if self._parameters is None:
            self._parameters = sum(parameter.numel() for parameter in self.module.parameters())
        return self._parameters

    def _repeats_submodule(self, inner: "Counter[Stage]") -> bool:
        least = _LOOP_SHARE * self._parameter_count()
        return any(count >= _LOOP_CALLS and stage._parameter_count() >= least for stage, count in inner.items())


def _is_plain(tensor: Tensor) -> bool:
    exotic = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not exotic
