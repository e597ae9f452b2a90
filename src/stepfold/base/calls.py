"""Take a call's arguments and results apart into tensors and a skeleton, and put them together again."""

import enum
import numbers
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from stepfold.base.tensors import digest
from stepfold.errors import StageError

Skeleton = tuple[Any, ...]

CONSTANTS = (type(None), str, bytes, numbers.Number, enum.Enum, type, range, torch.dtype, torch.device, torch.Size)
_MAX_DEPTH, _MAX_RECORD_DEPTH = 32, 6


class Call:
    """The arguments of one call, taken apart before the stage can edit them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.generators: list[torch.Generator] = []
        self.containers: list[Any] = []
        self.objects: list[Any] = []  # known only by their identity: callbacks, modules, arrays, and classes
        self._contents: list[list[Any]] = []
        self._digests: dict[int, Hashable] = {}
        self._slots: dict[int, int] = {}
        # The same as flattening `(args, dict(kwargs))`, without the cost of finding out what those two are.
        given = tuple([self._flatten(item, 2) for item in args])
        named = tuple([self._flatten(item, 2) for item in kwargs.values()]) if kwargs else ()
        self.containers.append(own := dict(kwargs))
        self._contents.append([*own, *own.values()])
        self.skeleton: Skeleton = tuple, (), ((tuple, (), given, (), ()), (dict, tuple(own), named, (), ())), (), ()

    @property
    def digests(self) -> list[Hashable]:
        return [self.digest(i) for i in range(len(self.tensors))]

    def digest(self, index: int) -> Hashable:
        """Return the value that a tensor had when this was first asked."""
        if index not in self._digests:
            self._digests[index] = digest(self.tensors[index])
        return self._digests[index]

    def edited(self) -> list[int]:
        """Return the positions of the containers whose contents have changed."""
        return [
            i
            for i, (container, before) in enumerate(zip(self.containers, self._contents, strict=True))
            if list(map(id, _contents(container))) != list(map(id, before))
        ]

    def _flatten(self, value: Any, depth: int) -> Skeleton:
        if isinstance(value, Tensor):
            # One tensor given twice stays one input, so the skeleton tells that call from one with two.
            slot = self._slots.setdefault(id(value), len(self.tensors))
            if slot == len(self.tensors):
                self.tensors.append(value)
            return "tensor", slot
        if type(value) is int or isinstance(value, float):
            self.numbers.append(value)
            return "number", len(self.numbers) - 1, type(value)
        if value is None or isinstance(value, CONSTANTS):
            self.objects += [value] if isinstance(value, (type, enum.Enum)) else []
            return "constant", value, type(value)
        if isinstance(value, torch.Generator):
            self.generators.append(value)
            return "generator", len(self.generators) - 1
        if type(value) not in (tuple, list, dict):
            whole = not (isinstance(value, (tuple, list, dict)) or (_is_record(value) and _is_data(value)))
            self.objects.append(value if whole else type(value))
            if whole:
                return "object", len(self.objects) - 1
        skeleton = _take_apart(value, lambda child: self._flatten(child, depth + 1), depth)
        if not isinstance(value, tuple):
            self.containers.append(value)
            self._contents.append(_contents(value))
        return skeleton


def rebuild_arguments(call: Call, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
    """Return a copy of the call's `(args, kwargs)` around other tensors and numbers."""
    leaves = {"tensor": tensors, "number": numbers, "generator": call.generators, "object": call.objects}
    return _assemble(call.skeleton, leaves)


def copy_call(call: Call, tensors: Sequence[Tensor] | None = None) -> Call:
    """Return the call as it was first given, sharing nothing with it. A tensor given twice becomes two."""

    class Copies(list[Tensor]):
        def __getitem__(self, index: Any) -> Any:
            return super().__getitem__(index).detach().clone()

    return Call(*rebuild_arguments(call, Copies(call.tensors if tensors is None else tensors), call.numbers))


def clone_call(call: Call, tensors: Sequence[Tensor] | None = None) -> Call:
    """Return a copy in which a tensor given twice is still one."""
    clones = [tensor.detach().clone() for tensor in (call.tensors if tensors is None else tensors)]
    return Call(*rebuild_arguments(call, clones, call.numbers))


class Result:
    """What a call gave back, and how it edited the containers among its arguments."""

    def __init__(self, value: Any, call: Call) -> None:
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []  # other than the call's, and tuples
        self._known = {id(container): ("container", i) for i, container in enumerate(call.containers)}
        self._known |= {id(generator): ("generator", i) for i, generator in enumerate(call.generators)}
        self._known |= {
            id(item): ("object", i) for i, item in enumerate(call.objects) if not isinstance(item, CONSTANTS)
        }
        self.skeleton = self._flatten(value, 0)
        self.edits = tuple((i, self._take_apart(call.containers[i], 0)) for i in call.edited())

    def _flatten(self, value: Any, depth: int) -> Skeleton:
        if id(value) in self._known:
            return self._known[id(value)]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return "tensor", len(self.tensors) - 1
        if isinstance(value, (*CONSTANTS, torch.SymInt, torch.SymFloat, torch.SymBool)):
            return "constant", value
        self.containers += [] if isinstance(value, tuple) else [value]
        return self._take_apart(value, depth)

    def _take_apart(self, value: Any, depth: int) -> Skeleton:
        return _take_apart(value, lambda child: self._flatten(child, depth + 1), depth)


def rebuild_result(skeleton: Skeleton, edits: Skeleton, tensors: Sequence[Tensor], call: Call) -> Any:
    """Return a result around other tensors, and repeat the edits on this call's containers."""
    leaves = {"tensor": tensors, "container": call.containers, "generator": call.generators, "object": call.objects}
    for index, edit in edits:
        _fill(call.containers[index], edit, leaves)
    return _assemble(skeleton, leaves)


def constants(skeleton: Skeleton) -> Iterator[Any]:
    """Yield the constants in a skeleton."""
    if skeleton[0] == "constant":
        yield skeleton[1]
    elif isinstance(skeleton[0], type):
        for child in (*skeleton[2], *skeleton[4]):
            yield from constants(child)


def _contents(container: Any) -> list[Any]:
    items = [*container, *container.values()] if isinstance(container, dict) else []
    return [*items, *(container if isinstance(container, list) else ()), *getattr(container, "__dict__", {}).values()]


def _take_apart(value: Any, flatten: Any, depth: int) -> Skeleton:
    """Return (class, keys, items, attribute names, attributes)."""
    kind = type(value)
    if depth > _MAX_DEPTH:
        raise StageError(f"its arguments or results nest more than {_MAX_DEPTH} deep; pass tensors in plain containers")
    keys: tuple[Any, ...] = ()
    if isinstance(value, dict):
        keys, items = tuple(value), tuple(map(flatten, value.values()))
    elif isinstance(value, (tuple, list)):
        items = tuple(map(flatten, value))
    elif _is_record(value):
        items = ()
    else:
        raise StageError(f"it takes or returns a {kind.__name__}, which a graph cannot hold; use tensors instead")
    attributes = getattr(value, "__dict__", None)
    if not attributes:
        return kind, keys, items, (), ()
    return kind, keys, items, tuple(attributes), tuple(map(flatten, attributes.values()))


def _is_record(value: Any) -> bool:
    """Tell whether an object is wholly described by its `__dict__`."""
    kind = type(value)
    plain = kind is SimpleNamespace or kind.__new__ is object.__new__
    return plain and hasattr(value, "__dict__") and not callable(value) and not getattr(kind, "__slots__", ())


def _is_data(record: Any, depth: int = 0) -> bool:
    """Tell a record of values from an object that leads to the rest of the program, perhaps in a circle."""
    if isinstance(record, (Tensor, *CONSTANTS)):
        return True
    plain = isinstance(record, (tuple, list, dict)) or _is_record(record)
    items = record if isinstance(record, tuple) else _contents(record) if plain else ()
    return plain and depth < _MAX_RECORD_DEPTH and all(_is_data(item, depth + 1) for item in items)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense(tensor)


def is_dense(tensor: Tensor) -> bool:
    """Tell whether operations work on a tensor's own memory in the ordinary way, whatever its class."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _assemble(skeleton: Skeleton, leaves: dict[str, Any]) -> Any:
    kind = skeleton[0]
    if isinstance(kind, str):
        return skeleton[1] if kind == "constant" else leaves[kind][skeleton[1]]
    if issubclass(kind, tuple):
        items = [_assemble(item, leaves) for item in skeleton[2]]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    return _fill(kind.__new__(kind), skeleton, leaves)


def _fill(container: Any, skeleton: Skeleton, leaves: dict[str, Any]) -> Any:
    _, keys, items, names, attributes = skeleton
    values = [_assemble(item, leaves) for item in items]
    if isinstance(container, dict):
        # The outputs of diffusers and transformers override these methods.
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(container, key, value)
    elif isinstance(container, list):
        container[:] = values
    if hasattr(container, "__dict__"):
        vars(container).clear()
        vars(container).update(zip(names, [_assemble(item, leaves) for item in attributes], strict=True))
    return container
