"""The one caller of torch.export."""

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from stepfold.base import torch_private
from stepfold.base.machine import fork_safe_lock

# Export and the compilers built on it change global state.
LOCK = fork_safe_lock()
# For the thread that is tracing, the calls that put the process back as it was. Each can safely be made twice.
_resets: dict[int, list[Callable[[], None]]] = {}
_translations: dict[str, Any] = {}


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


class _Stream:
    """Stands in for a stream, and drops what the tracing thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if _is_tracing() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Hold the lock, leave inference mode, and keep this thread quiet. The tracers' failures reach the report."""
    with LOCK, torch_private.inference_mode(False):
        torch_private.set_grad_enabled(False)
        if _is_tracing():
            yield
            return
        thread, leave_modes = threading.get_ident(), torch_private.mode_reset()
        try:
            _resets[thread] = [
                *torch_private.export_switch_resets(),
                partial(sys.setrecursionlimit, sys.getrecursionlimit()),  # Inductor raises it.
                # Ctrl-C in a tracer's own cleanup would leave the thread making fake tensors.
                lambda: leave_modes() if threading.get_ident() == thread else None,
            ]
            _replace(logging.getLogRecordFactory, logging.setLogRecordFactory, _quiet_records)
            for library, switch in torch_private.LIBRARY_SWITCHES.items():
                _replace_attribute(library, "set_flags", partial(_set_only_enabled, *switch))
            with hiding_warnings(lambda _: _is_tracing()):
                yield
        finally:
            try:
                _reset(thread)
            finally:  # Ctrl-C may have cut that short.
                _reset(thread)


@contextlib.contextmanager
def hiding_warnings(hides: Callable[[str], bool]) -> Iterator[None]:
    """Hide the warnings that `hides` picks, by their text. `catch_warnings` would take every thread's."""
    pattern = SimpleNamespace(match=hides, pattern="$^")
    entry, filters = ("ignore", pattern, Warning, None, 0), cast(list[object], warnings.filters)
    try:
        filters.insert(0, entry)
        yield
    finally:
        pattern.match = ().__contains__  # Another thread may have copied the filters.
        if entry in filters:
            filters.remove(entry)


def export_function(
    function: Callable[..., Any], examples: Sequence[Tensor], dynamic: Sequence[Sequence[int]]
) -> torch.export.ExportedProgram:
    """Export a function of tensors. `dynamic` lists, for each, the dimensions to leave free where possible."""
    shapes = tuple(dict.fromkeys(dimensions, torch.export.Dim.AUTO) or None for dimensions in dynamic)
    with tracing():
        if sys.stderr is not None:  # Export prints the graph so far when it meets data-dependent control flow.
            _replace_attribute(sys, "stderr", _Stream)
        return torch.export.export(
            _Function(function), tuple(examples), dynamic_shapes=(shapes,) if any(shapes) else None, strict=False
        )


def export_onnx(program: torch.export.ExportedProgram, **settings: Any) -> torch.onnx.ONNXProgram:
    """Call torch's exporter, which left alone spends a second on the same chores for every graph."""
    with tracing():
        # The table lasts as long as the process. Other libraries can add operations between two exports.
        for (owner, name), results in zip(torch_private.onnx_exporter_chores(), (_translations, {}), strict=True):
            if name in vars(owner):
                _replace(partial(vars(owner).get, name), partial(setattr, owner, name), partial(_once, results))
        exported = torch.onnx.export(program, verbose=False, **settings)
    assert exported is not None
    return exported


def _once(results: dict[str, Any], original: Any) -> Any:
    """Wrap a function or a class method so that the tracing thread gets its earlier result."""
    function = getattr(original, "__func__", original)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_tracing():
            return function(*args, **kwargs)
        if (key := repr((args, kwargs))) not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return call if function is original else classmethod(call)


def _is_tracing() -> bool:
    return threading.get_ident() in _resets


def _replace(read: Callable[[], Any], write: Callable[[Any], None], wrap: Callable[[Any], Any]) -> None:
    """Wrap a global until the trace ends. If someone replaces it meanwhile, theirs stays."""
    original = read()
    wrapped = wrap(original)
    _resets[threading.get_ident()].append(lambda: write(original) if read() is wrapped else None)
    write(wrapped)


def _replace_attribute(owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
    _replace(partial(getattr, owner, name), partial(setattr, owner, name), wrap)


def _quiet_records(factory: Callable[..., logging.LogRecord]) -> Callable[..., logging.LogRecord]:
    def make(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = factory(*args, **kwargs)
        if _is_tracing() and record.name != "stepfold":
            record.levelno = logging.NOTSET - 1  # below every handler's level
        return record

    return make


def _set_only_enabled(read: Callable[[], bool], write: Callable[[bool], None], original: Any) -> Callable[..., Any]:
    """Export turns a library off with `set_flags`. That also overwrites its `fp32_precision`, or raises over it."""

    def set_flags(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not _is_tracing():
            return original(*args, **kwargs)
        before = read()
        write(args[0])
        return (before,)

    return set_flags


def _reset(thread: int) -> None:
    for reset in reversed(_resets.get(thread, [])):
        reset()
    _resets.pop(thread, None)


def _reset_other_threads() -> None:
    for thread in _resets.keys() - {threading.get_ident()}:
        _reset(thread)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_other_threads)
