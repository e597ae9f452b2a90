"""Copy a model's Python objects round the same tensors, so that its code can run without touching the model.

Unlike `deepcopy`, this runs none of the model's code, and shares whatever it cannot see into.
"""

import contextlib
import enum
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from stepfold.capture.profile import native
from stepfold.capture.walk import Wrapper

_CONTAINERS = (object, types.SimpleNamespace, dict, OrderedDict, defaultdict, list, set, deque)


class Replicator:
    """It copies only the objects whose ids are `wanted`."""

    def __init__(self, wanted: Collection[int]) -> None:
        self._wanted = wanted
        self.twins: dict[int, Any] = {}  # by the original's id

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self.twins:
            return self.twins[id(value)]
        if issubclass(kind, Wrapper):
            return self.copy(value.wrapped())
        if id(value) not in self._wanted or issubclass(kind, (Tensor, type, enum.Enum)) or hasattr(kind, "__del__"):
            return value
        if (base := native(kind)) in _CONTAINERS and kind is not object:
            return self._container(value, base)
        twin = self._other(value, base)
        return value if twin is value else self.twins.setdefault(id(value), twin)

    def _container(self, value: Any, base: Any) -> Any:
        kind = type(value)
        twin = self.twins[id(value)] = base.__new__(kind)
        if base in (deque, defaultdict):
            base.__init__(twin, *(((), value.maxlen) if base is deque else (value.default_factory,)))
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(twin, self.copy(key), self.copy(item))
        elif base in (list, deque, set):
            (set.update if base is set else base.extend)(twin, [self.copy(item) for item in list(base.__iter__(value))])
        if isinstance(twin, nn.Module):  # Otherwise Python keeps the attributes in the object itself.
            object.__setattr__(twin, "__dict__", {})
        if kind.__dictoffset__:
            state, table = (object.__getattribute__(item, "__dict__") for item in (value, twin))
            self.twins[id(state)] = table
            for name, item in list(dict.items(state)):
                if not (isinstance(item, Wrapper) and item.wrapped() is None):
                    table[name] = self.copy(item)
        members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values())
        for slot in [item for item in members if isinstance(item, types.MemberDescriptorType)]:
            with contextlib.suppress(AttributeError):  # It is empty.
                slot.__set__(twin, self.copy(slot.__get__(value)))
        return twin

    def _other(self, value: Any, base: type) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return value.copy()
        if kind is types.MethodType:
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if kind is partial:
            keywords = {name: self.copy(item) for name, item in value.keywords.items()}
            return partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if kind is types.FunctionType and value.__closure__:
            return self._function(value)
        if base is tuple and not kind.__dictoffset__:
            items = [self.copy(item) for item in value]
            return value if list(map(id, items)) == list(map(id, value)) else tuple.__new__(kind, items)
        return value

    def _function(self, value: Any) -> Any:
        new = [cell for cell in value.__closure__ if id(cell) in self._wanted and id(cell) not in self.twins]
        self.twins |= {id(cell): types.CellType() for cell in new}
        cells = tuple(self.twins.get(id(cell), cell) for cell in value.__closure__)
        twin = self.twins[id(value)] = types.FunctionType(
            value.__code__, value.__globals__, value.__name__, None, cells
        )
        twin.__defaults__, twin.__kwdefaults__ = self.copy(value.__defaults__), self.copy(value.__kwdefaults__)
        vars(twin).update(vars(value))
        for cell in new:
            self.twins[id(cell)].cell_contents = self.copy(cell.cell_contents)
        return twin
