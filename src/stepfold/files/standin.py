"""A file in the place of a module's method: with its signature, its kind of result, and a check against it."""

import copy
import inspect
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.base.accuracy import check, limit_for
from stepfold.base.calls import Call, Result, copy_call, is_plain, rebuild_result
from stepfold.base.libraries import WRAPPED_FORWARD
from stepfold.base.lru import LRU
from stepfold.base.machine import fork_safe_lock
from stepfold.base.options import Options
from stepfold.capture.profile import Profile
from stepfold.capture.recorder import Recorder
from stepfold.capture.walk import Wrapper
from stepfold.errors import StageError, UsageError
from stepfold.files.module import FileModule
from stepfold.files.naming import argument_leaves, result_names
from stepfold.files.state import State
from stepfold.runtime import install
from stepfold.runtime.stage import Stage, context, standing_aside
from stepfold.weights.dense import Weights

# It chooses the wrapping of the result, which is learnt from the original.
_WRAPPING = "return_dict"
_MAX_FORMS = 256
# What offloading and `Module.compile` put round a module's call.
_OUTSIDE = ("_hf_hook", WRAPPED_FORWARD, "_compiled_call_impl")


@dataclass(frozen=True)
class Source:
    """A file, and the module that it stands for."""

    file: FileModule
    like: nn.Module
    compare: bool
    attributes: dict[str, Any]  # of `like`, when the file was loaded


def stand_in(like: nn.Module, method: str, file: FileModule, compare: bool, options: Options) -> nn.Module:
    """Return a module of the same class, attributes and weights, whose `method` runs the file."""
    twin = copy.copy(like)
    sources = {name: item.source for name, item in vars(like).items() if isinstance(item, StandIn)}
    sources[method] = replace(
        sources.get(method) or Source(file, like, compare, dict(vars(twin))), file=file, compare=compare
    )
    if "forward" in sources:  # An offloading hook's wrapper calls `like`, not its copy.
        vars(twin).pop(WRAPPED_FORWARD, None)
    for name, source in sources.items():
        vars(twin).pop(name, None)
        install.mount(twin, partial(StandIn, source), name, install.title("", twin, name), options)
    return twin


@dataclass(frozen=True)
class _Form:
    """What the original returns for calls of one kind and shape."""

    skeleton: Any
    edits: Any
    sources: list[tuple[int, torch.dtype, torch.device | None] | None]  # each tensor's output, type and device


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
        self.source, self.tally.backend, self.tally.provider = source, "file", source.file.provider
        self._signature = inspect.signature(self.original)
        self._empty = any(parameter.is_meta for parameter in source.like.parameters())
        self._forms, self._lock = LRU[Hashable, _Form](_MAX_FORMS), fork_safe_lock()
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
        raise UsageError(f"a module that runs {self.source.file.path.name} cannot be pickled; load the file again")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._answer)(args, kwargs)
        return self._answer(args, kwargs)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.source.file.stop_recording()
        if context.inner is not None:
            context.inner[self] = context.inner.get(self, 0) + 1
        call, compares = Call(args, kwargs), self.source.compare and not self._empty
        given, others = self._name(call)
        outputs = self.source.file.run(given)
        kinds = tuple([(t.shape if compares else t.ndim, t.dtype) for t in call.tensors])
        key = call.skeleton, kinds, compares and others
        with self._lock:
            if compares:
                self._notice_changes()
            form = self._forms.get(key) or self._forms.put(key, self._learn(call, outputs, compares))
            self.tally.engine_calls += 1
        tensors: list[Any] = [item and outputs[item[0]].to(item[2], item[1]) for item in form.sources]
        return rebuild_result(form.skeleton, form.edits, tensors, call)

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

    def _name(self, call: Call) -> tuple[dict[str, Any], tuple[float, ...]]:
        """Return the file's inputs, and the numbers that it does not take."""
        file, others = self.source.file, []
        given: dict[str, Any] = {}
        ports, fixed = {port.name for port in file.inputs}, file.entry.fixed if file.entry else {}
        for path, (kind, value, *_) in argument_leaves(call, self._signature):
            # Other exporters flatten `added_cond_kwargs["text_embeds"]` to `text_embeds`.
            last = path.rpartition(".")[2]
            name = file.renamed.get(path) or (last if path not in ports and last in ports else path)
            if path == _WRAPPING or kind == "generator" or not file.ignored.isdisjoint((path, path.partition(".")[0])):
                continue
            if kind == "tensor":
                given[name] = call.tensors[value]
            elif kind == "number":
                number, parameter = call.numbers[value], self._signature.parameters.get(path)
                others += [number] * (name not in ports)
                if name in ports or file.entry or not parameter or number != parameter.default:
                    given[name] = number
            elif name in ports:
                given[name] = call.objects[value] if kind == "object" else value
            elif kind == "object":
                title = type(call.objects[value]).__name__
                raise file.refusal(f"it cannot take `{path}`, a {title}; list it in ignore= if that changes nothing")
            elif fixed.get(path) != repr(value):
                raise file.refusal(f"it cannot take `{path}`={value!r}; list it in ignore= if that changes nothing")
        for name in ports - given.keys():  # A number that the caller left at its default.
            if (parameter := self._signature.parameters.get(name)) and isinstance(parameter.default, (int, float)):
                given[name] = parameter.default
        return given, tuple(others)

    def _learn(self, call: Call, outputs: list[Tensor], compares: bool) -> _Form:
        """Run the original once, to see how it wraps its result and whether the file agrees with it."""
        trial = copy_call(call, [tensor.to("meta") for tensor in call.tensors] if self._empty else None)
        file, recorder, reference = self.source.file, Recorder(trial), self._reference()
        with standing_aside(), torch.no_grad():
            value = recorder.run(reference) if compares else reference(*trial.args, **trial.kwargs)
        result = Result(value, trial)
        names, ports = result_names(result), [port.name for port in file.outputs]
        distinct = list(dict.fromkeys(names))
        by_name = {name: ports.index(port) for name in distinct for port in (f"out_{name}", name) if port in ports}
        places = by_name or dict(zip(distinct, range(len(ports)), strict=False))
        sources = [
            (places[name], tensor.dtype, None if self._empty else tensor.device) if name in places else None
            for name, tensor in zip(names, result.tensors, strict=True)
        ]
        if compares:
            pairs = [(outputs[item[0]], tensor) for item, tensor in zip(sources, result.tensors, strict=True) if item]
            dtypes = {item.dtype for item in (*file.inputs, *file.outputs)} | {t.dtype for t in result.tensors}
            try:
                error = check([a.to(b) for a, b in pairs], [b for _, b in pairs], limit_for(dtypes))
            except StageError as failure:
                remedy = "export it again from these weights, or pass check=False if they are meant to differ"
                raise StageError(
                    f"{file.path.name} does not match the module given as `like`: {failure}; {remedy}"
                ) from None
            self.tally.checks, self.tally.error = self.tally.checks + 1, max(error, self.tally.error or 0)
            self._widen_watch(recorder)
        return _Form(result.skeleton, result.edits, sources)

    def _widen_watch(self, recorder: Recorder) -> None:
        """Watch what this call ran and read, with what the earlier ones did. Another shape may take another path."""
        profile, held = recorder.profile, list(recorder.values.held)
        if self._watch:
            profile.code |= self._watch.profile.code
            profile.getters |= self._watch.profile.getters
            held += self._watch.weights.tensors
        self._watch = _Watch([self.source.like, self.original, self._settings], profile, held)
