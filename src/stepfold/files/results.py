"""Put a file's outputs into the kind of result that the original gives."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepfold.base.calls import CONSTANTS, Call, Result, rebuild_result
from stepfold.capture.draws import Draw
from stepfold.errors import UsageError
from stepfold.files.module import FileModule

# A log variance that leaves no spread, and that half precision can hold.
_NO_SPREAD = -1e4


@dataclass(frozen=True)
class Form:
    """What the original returns for calls of one kind and shape."""

    skeleton: Any
    edits: Any
    sources: list["tuple[int, torch.dtype, torch.device | None] | Absent"]  # each tensor's output, type and device
    # Objects that compute some of their tensors from others, as a distribution does: their arguments, by class.
    derived: dict[type, list[str]]
    is_sample: bool  # The file gives one sample in place of a distribution.
    draws: Sequence[Draw] = ()  # that give the file its noise

    def fill(self, outputs: Sequence[Tensor], call: Call) -> Any:
        tensors: list[Any] = [outputs[x[0]].to(x[2], x[1]) if type(x) is tuple else x for x in self.sources]
        value = rebuild_result(self.skeleton, self.edits, tensors, call)
        for item in _objects(value) if self.derived else ():
            state, names = vars(item), self.derived.get(type(item))
            if names and self.is_sample:
                state["parameters"] = torch.cat([state["mean"], torch.full_like(state["mean"], _NO_SPREAD)], 1)
            if names and not any(isinstance(state[name], Absent) for name in names):
                item.__init__(**{name: state[name] for name in names})
        return value


def learn_form(file: FileModule, outputs: Sequence[Tensor], result: Result, paths: Sequence[str]) -> Form:
    """`paths` name the result's tensors."""
    places = _by_name(file, result, paths) or _by_order(file, outputs, result)
    derived, is_sample = {}, False
    for container in result.containers:
        tensors = {name: x for name, x in getattr(container, "__dict__", {}).items() if isinstance(x, Tensor)}
        given = {name for name, tensor in tensors.items() if id(tensor) in places}
        if isinstance(container, dict) or not given or len(given) == len(tensors):
            continue
        names = list(inspect.signature(type(container).__init__).parameters)[1:]
        if vars(container).keys() >= set(names) and tensors.keys() - names:
            derived[type(container)], lacking = names, (tensors.keys() & names) - given
            is_sample = (given, lacking) == ({"mean"}, {"parameters"})
            if lacking and not is_sample:
                title = type(container).__name__
                raise UsageError(f"{file.title} gives no `{min(lacking)}` to make a {title} of; export it with that")
    sources = [
        (places[id(x)], x.dtype, None if x.is_meta else x.device) if id(x) in places else Absent(file.title, path)
        for x, path in zip(result.tensors, paths, strict=True)
    ]
    return Form(result.skeleton, result.edits, sources, derived, is_sample)


def _objects(value: Any) -> Iterator[Any]:
    """Yield all within a rebuilt result that has attributes of its own, the innermost first."""
    if not isinstance(value, (Tensor, *CONSTANTS)) and not callable(value):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
        for item in (*items, *getattr(value, "__dict__", {}).values()):
            yield from _objects(item)
        yield from [value] * hasattr(value, "__dict__")


def _by_name(file: FileModule, result: Result, paths: Sequence[str]) -> dict[int, int]:
    """Return the output for each tensor, by its id. A tensor may have several names."""
    ports = {port.name.replace(".", "_"): i for i, port in enumerate(file.outputs)} if not file.entry else {}
    ports |= {port.name: i for i, port in enumerate(file.outputs)}
    places: dict[int, int] = {}
    for tensor, path in zip(result.tensors, paths, strict=True):
        for name in filter(ports.__contains__, (f"out_{path}", path, path.replace(".", "_"))):
            places.setdefault(id(tensor), ports[name])
    return {} if file.entry and len(places) < len({*map(id, result.tensors)}) else places


def _by_order(file: FileModule, outputs: Sequence[Tensor], result: Result) -> dict[int, int]:
    pending, ports = {id(tensor): tensor for tensor in result.tensors}, [port.name for port in file.outputs]
    if file.entry:
        if len(pending) != len(ports) or sorted(ports) != sorted(file.entry.outputs):
            raise UsageError(
                f"{file.title} gives {len(ports)} tensors, and the module {len(pending)}; "
                "export it again after a call like this one"
            )
        return dict(zip(pending, map(ports.index, file.entry.outputs), strict=True))
    if len(pending) == 1:
        return dict.fromkeys(pending, 0)
    places: dict[int, int] = {}
    for i, output in enumerate(outputs):
        if key := next((key for key, tensor in pending.items() if tensor.shape == output.shape), None):
            places[id(pending.pop(key))] = i
    if pending and not places:
        raise UsageError(
            f"none of the outputs of {file.title} ({', '.join(ports)}) has the name or the shape of one of the "
            "module's; give the module that it replaces as like=, and its method as method="
        )
    return places


class AbsentError(UsageError, AttributeError):
    """`hasattr` can look at an `Absent` without harm."""


class Absent:
    """Stands in a result for a tensor that the file does not give. Any use of it is an error."""

    __slots__ = ("_file", "_name")

    def __init__(self, file: str, name: str) -> None:
        self._file, self._name = file, name

    def __repr__(self) -> str:
        return f"<{self._name}, which {self._file} does not give>"

    def __reduce__(self) -> Any:
        return Absent, (self._file, self._name)

    def __getattr__(self, *_: Any) -> NoReturn:
        raise AbsentError(f"{self._file} gives no `{self._name}`; export it again with that output")

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(item for item in tree_leaves((args, kwargs)) if isinstance(item, Absent)).__getattr__()


for _name in "bool len iter getitem neg float add radd sub rsub mul rmul truediv rtruediv matmul rmatmul".split():
    setattr(Absent, f"__{_name}__", Absent.__getattr__)
