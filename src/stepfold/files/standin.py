"""A file in the place of a module's method: with its signature, its kind of result, and a check against it."""

import copy
import inspect
import math
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.base.accuracy import check, limit_for
from stepfold.base.calls import Call, Result, clone_call, is_plain
from stepfold.base.libraries import WRAPPED_FORWARD
from stepfold.base.lru import LRU
from stepfold.base.machine import fork_safe_lock
from stepfold.base.options import Options
from stepfold.capture.operations import autocasts
from stepfold.capture.profile import Profile
from stepfold.capture.recorder import Recorder
from stepfold.capture.walk import Wrapper
from stepfold.errors import StageError, UsageError
from stepfold.files.binding import bind
from stepfold.files.methods import Sentry, watched_methods
from stepfold.files.module import FileModule
from stepfold.files.naming import WRAPPING, Arguments, result_names, result_paths
from stepfold.files.noise import noise_inputs
from stepfold.files.results import Form, learn_form
from stepfold.files.state import State
from stepfold.runtime import install
from stepfold.runtime.context import context, standing_aside
from stepfold.runtime.stage import Stage
from stepfold.weights.dense import Weights

_MAX_FORMS = 256
# What offloading and `Module.compile` put round a module's call.
_OUTSIDE = ("_hf_hook", WRAPPED_FORWARD, "_compiled_call_impl")


@dataclass(frozen=True)
class Source:
    """The files for one method, and the module that they stand for."""

    files: Sequence[FileModule]  # one for each way of calling it
    like: nn.Module
    compare: bool
    guessed: bool  # Nobody has said that they are for this method.
    attributes: dict[str, Any]  # of `like`, when they were loaded


def stand_in(
    like: nn.Module, method: str, files: Sequence[FileModule], compare: bool, guessed: bool, options: Options
) -> nn.Module:
    """Return a module of the same class, attributes and weights, whose `method` runs the files."""
    twin = copy.copy(like)
    for name in [name for name, item in vars(like).items() if isinstance(item, Sentry)]:
        del vars(twin)[name]
    sources = {name: item.source for name, item in vars(like).items() if isinstance(item, StandIn)}
    new = Source(files, like, compare, guessed, dict(vars(twin)))
    sources[method] = replace(new, like=old.like, attributes=old.attributes) if (old := sources.get(method)) else new
    if "forward" in sources:  # An offloading hook's wrapper calls `like`, not its copy.
        vars(twin).pop(WRAPPED_FORWARD, None)
    for name, source in sources.items():
        vars(twin).pop(name, None)
        install.mount(twin, partial(StandIn, source), name, install.title("", twin, name), options)
    for name in watched_methods(twin) if "forward" in sources and sources["forward"].guessed else ():
        if name not in sources:
            install.mount(twin, Sentry, name, install.title("", twin, name), options)
    return twin


class _Watch:
    """All that the original could read in the calls that the file has matched."""

    def __init__(self, roots: list[Any], profile: Profile, held: list[Tensor]) -> None:
        self.roots, self.profile, self._state = roots, profile, State(roots, profile)
        self._contents = self._state.contents()
        tensors = {id(tensor): tensor for tensor in (*self._state.tensors, *held) if is_plain(tensor)}
        self.weights = Weights(list(tensors.values()))

    def holds(self) -> bool:
        if not self._state.hold():
            state = State(self.roots, self.profile)
            if state.contents() != self._contents:
                return False
            self._state = state
        return self.weights.unchanged()


class StandIn(Stage):
    """A stage whose engine is a file. It never falls back: the user has asked for the file."""

    __slots__ = ("_empty", "_forms", "_lock", "_settings", "_signature", "_watch", "source")
    permanent = True

    def __init__(self, source: Source, module: nn.Module, method: str, name: str, options: Options, *_: Any) -> None:
        super().__init__(module, method, name, options)
        self.source, self.tally.backend, self.tally.provider = source, "file", source.files[0].provider
        self._signature = inspect.signature(self.original)
        self._empty = any(parameter.is_meta for parameter in source.like.parameters())
        self._forms, self._lock = LRU[Hashable, Form](_MAX_FORMS), fork_safe_lock()
        self._watch: _Watch | None = None
        self._settings: dict[str, Any] = {}  # attributes that have been set on the stand-in's module

    @property
    def original(self) -> Callable[..., Any]:
        method = getattr(self.source.like, self.method)
        return method.original if isinstance(method, Stage) else method

    def wrapped(self) -> object:
        return self.source.like

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        """The copy shares the file, and compares it with its own weights."""
        module, source = copy.deepcopy((self.module, self.source), memo)
        return memo.get(id(self)) or StandIn(source, module, self.method, self.tally.name, self.options)

    def __reduce__(self) -> Any:
        raise UsageError(f"a module that runs {self.source.files[0].title} cannot be pickled; load the file again")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._answer)(args, kwargs)
        return self._answer(args, kwargs)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.source.files[0].stop_recording()
        if context.inner is not None:
            context.inner[self] = context.inner.get(self, 0) + 1
        call, compares, casts = Call(args, kwargs), self.source.compare and not self._empty, autocasts()
        file, given, others = bind(self.source.files, Arguments(call, self._signature, casts), compares)
        plan = file.entry.noise if file.entry else {}
        outputs = [] if plan else file.run(given)
        kinds = tuple([(t.shape if compares else t.ndim, t.dtype) for t in call.tensors])
        key = file, call.skeleton, kinds, casts, compares and others
        with self._lock:
            if compares:
                self._notice_changes()
            if not (form := self._forms.get(key)):
                form, outputs = self._learn(call, file, given, outputs, compares)
                self._forms.put(key, form)
            self.tally.engine_calls += 1
        outputs = outputs or file.run(given | noise_inputs(plan, [draw(call.generators) for draw in form.draws]))
        return form.fill(outputs, call)

    def _notice_changes(self) -> None:
        """Forget what has matched, if the original might now answer otherwise."""
        loaded, known = self.source.attributes, self._settings
        settings = {
            name: value
            for name, value in vars(self.module).items()
            if loaded.get(name, self) is not value
            and not (isinstance(value, Wrapper) or name in _OUTSIDE or name in install.stages_of(self.module))
        }
        same = settings.keys() == known.keys() and all(value is known[name] for name, value in settings.items())
        if not (same and self._watch and self._watch.holds()):
            self._forms.clear()
            self._watch, self._settings = None, settings

    def _reference(self) -> Callable[..., Any]:
        """Return the original, with any attribute that was set on the stand-in's module, as `enable_tiling` does."""
        original = self.original
        if not (self._settings and isinstance(original, types.MethodType) and original.__self__ is self.source.like):
            return original
        like = copy.copy(self.source.like)
        vars(like).update(self._settings)
        return types.MethodType(original.__func__, like)

    def _learn(
        self, call: Call, file: FileModule, given: dict[str, Any], outputs: list[Tensor], compares: bool
    ) -> tuple[Form, list[Tensor]]:
        """Run the original once, to see how it wraps its result, what it draws, and whether the file agrees with it."""
        plan, assumes = (file.entry.noise, file.entry.assumes) if file.entry else ({}, False)
        if plan and self._empty:
            raise UsageError(f"{file.title} takes noise, which a module on `meta` cannot draw; load it without like=")
        tensors = [tensor.to("meta") for tensor in call.tensors] if self._empty else None
        trial, reference = clone_call(call, tensors), self._reference()
        with standing_aside(), torch.no_grad():
            recorder = Recorder(trial, speculates=bool(plan or assumes))
            value = recorder.run(reference) if compares or plan else reference(*trial.args, **trial.kwargs)
            result = Result(value, trial)
            paths = result_paths(result)
            if call.kwargs.get(WRAPPING) is False and len(paths) > 1 and not file.entry:  # A tuple has no names.
                again = clone_call(call, tensors)
                named = Result(reference(*again.args, **again.kwargs | {WRAPPING: True}), again)
                own, theirs = result_names(result), list(dict.fromkeys(result_names(named)))
                if len(set(own)) == len(theirs):
                    paths = list(map(dict(zip(dict.fromkeys(own), theirs, strict=True)).__getitem__, own))
        if plan:
            if len(recorder.draws) != sum(len(group["draws"]) for group in plan.values()):
                raise UsageError(f"this call does not draw the noise that {file.title} takes; export one like it")
            outputs = file.run(given | noise_inputs(plan, recorder.values.noise))
        form = replace(learn_form(file, outputs, result, paths), draws=recorder.draws)
        if compares:
            error = _compare(file, outputs, form, result, recorder.values.held)
            self.tally.checks, self.tally.error = self.tally.checks + 1, max(error, self.tally.error or 0)
            self._widen_watch(recorder)
        return form, outputs

    def _widen_watch(self, recorder: Recorder) -> None:
        """Watch what this call ran and read, with what the earlier ones did. Another shape may take another path."""
        profile, held = recorder.profile, list(recorder.values.held)
        if self._watch:
            profile.code |= self._watch.profile.code
            profile.getters |= self._watch.profile.getters
            held += self._watch.weights.tensors
        self._watch = _Watch([self.source.like, self.original, self._settings], profile, held)


def _compare(file: FileModule, outputs: list[Tensor], form: Form, result: Result, weights: Sequence[Tensor]) -> float:
    """Return the error, or raise if it is too large for the types that either side computes in."""
    if form.is_sample:
        raise StageError(
            f"{file.title} gives one sample where the module gives a distribution, so seeds would not repeat; "
            "export the distribution's parameters, or pass check=False to use its sample"
        )
    pairs = [(outputs[x[0]], b) for x, b in zip(form.sources, result.tensors, strict=True) if isinstance(x, tuple)]
    actual, expected = [a.to(b) for a, b in pairs], [b for _, b in pairs]
    dtypes = {item.dtype for group in (file.inputs, file.outputs, expected, weights) for item in group}
    dtypes |= {dtype for _, dtype in autocasts()}
    try:
        if (error := check(actual, expected, math.inf)) <= limit_for(dtypes):
            return error
        return check(actual, expected, limit_for(dtypes | file.inner_types))
    except StageError as failure:
        remedy = "export it again from these weights, or pass check=False if they are meant to differ"
        raise StageError(f"{file.title} does not match the module given as `like`: {failure}; {remedy}") from None
