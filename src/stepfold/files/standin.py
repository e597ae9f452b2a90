"""A file in the place of a module's method: with its signature, its kind of result, and a check against it."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.base.accuracy import check, limit_for
from stepfold.base.calls import Call, Result, copy_call, rebuild_result
from stepfold.errors import StageError
from stepfold.files.module import FileModule
from stepfold.files.naming import argument_leaves, result_names
from stepfold.reports import StageReport
from stepfold.runtime.stage import Stage, standing_aside
from stepfold.runtime.tracker import Tracker
from stepfold.watch.walk import STAGES_ATTRIBUTE

# It chooses the wrapping of the result, which is learnt from the original.
_WRAPPING = "return_dict"
_MAX_FORMS = 256


def stand_in(like: nn.Module, method: str, file: FileModule, compare: bool) -> nn.Module:
    """Return a module of the same class, attributes and weights, whose `method` runs the file."""
    twin = copy.copy(like)
    state = vars(twin)
    for name in state.pop(STAGES_ATTRIBUTE, {}):
        if isinstance(state.get(name), Stage):
            del state[name]
    state[method] = Served(like, method, file, compare)
    return twin


@dataclass
class _Form:
    """What the original returns for calls of one kind and shape."""

    skeleton: Any
    edits: Any
    sources: list[tuple[int, torch.dtype, torch.device | None] | None]  # each tensor's output, type and device


class Served:
    def __init__(self, like: nn.Module, method: str, file: FileModule, compare: bool) -> None:
        original = getattr(like, method)
        self._original: Callable[..., Any] = original.original if isinstance(original, (Stage, Served)) else original
        functools.update_wrapper(self, self._original, updated=())
        self.file, self.method, self._signature = file, method, inspect.signature(self._original)
        self.tally = StageReport(method, "file", file.provider)
        self._empty = any(parameter.is_meta for parameter in like.parameters())
        self._tracker = Tracker(like, method) if compare and not self._empty else None
        self._forms: dict[Hashable, _Form] = {}
        self._lock = threading.Lock()

    @property
    def original(self) -> Callable[..., Any]:
        return self._original

    def __deepcopy__(self, memo: dict[int, Any]) -> "Served":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        given, others = self._name(call)
        outputs = self.file.run(given)
        with self._lock:
            state = self._tracker.current() if self._tracker else None
            kinds = tuple((t.shape if state else t.ndim, t.dtype) for t in call.tensors)
            key = (call.skeleton, kinds, state and (state.values, state.dials, others))
            if key not in self._forms:
                if len(self._forms) >= _MAX_FORMS:
                    self._forms.clear()
                self._forms[key] = self._learn(call, outputs)
            form = self._forms[key]
            self.tally.engine_calls += 1
        tensors: list[Any] = [item and outputs[item[0]].to(item[2], item[1]) for item in form.sources]
        return rebuild_result(form.skeleton, form.edits, tensors, call)

    def _name(self, call: Call) -> tuple[dict[str, Any], tuple[float, ...]]:
        """Return the file's inputs, and the numbers that it does not take."""
        file, others = self.file, []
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
                given[name] = value
            elif fixed.get(path) != repr(value):
                raise file.refusal(f"it cannot take `{path}`={value!r}; list it in ignore= if that changes nothing")
        for name in ports - given.keys():  # A number that the caller left at its default.
            if (parameter := self._signature.parameters.get(name)) and isinstance(parameter.default, (int, float)):
                given[name] = parameter.default
        return given, tuple(others)

    def _learn(self, call: Call, outputs: list[Tensor]) -> _Form:
        """Run the original once, to see how it wraps its result and whether the file agrees with it."""
        trial = copy_call(call, [tensor.to("meta") for tensor in call.tensors] if self._empty else None)
        with standing_aside(), torch.no_grad():
            result = Result(self._original(*trial.args, **trial.kwargs), trial)
        names, ports = result_names(result), [port.name for port in self.file.outputs]
        distinct = list(dict.fromkeys(names))
        by_name = {name: ports.index(port) for name in distinct for port in (f"out_{name}", name) if port in ports}
        places = by_name or dict(zip(distinct, range(len(ports)), strict=False))
        sources = [
            (places[name], tensor.dtype, None if self._empty else tensor.device) if name in places else None
            for name, tensor in zip(names, result.tensors, strict=True)
        ]
        if self._tracker:
            pairs = [(outputs[item[0]], tensor) for item, tensor in zip(sources, result.tensors, strict=True) if item]
            dtypes = {port.dtype for port in (*self.file.inputs, *self.file.outputs)} | {
                t.dtype for t in result.tensors
            }
            try:
                error = check([a.to(b) for a, b in pairs], [b for _, b in pairs], limit_for(dtypes))
            except StageError as failure:
                remedy = "export it again from these weights, or pass check=False if they are meant to differ"
                raise StageError(
                    f"{self.file.path.name} does not match the module given as `like`: {failure}; {remedy}"
                ) from None
            self.tally = replace(self.tally, checks=self.tally.checks + 1, error=max(error, self.tally.error or 0))
        return _Form(result.skeleton, result.edits, sources)
