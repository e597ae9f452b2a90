"""Attributes that a call writes anew each time, as a scheduler's `set_timesteps` does.

Guards compare objects by identity, so they would never hold. If the new value differs from the old only in its tensors'
values, the guards can compare its *form* instead. The old tensors are then the call's inputs, and the new its results.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stepfold.base.calls import CONSTANTS
from stepfold.capture.recording import Layout

_MAX_DEPTH, _MAX_ARRAY_BYTES = 4, 2**16
_OTHER = "other"


class Place(NamedTuple):
    table: dict[Any, Any]
    key: Hashable


class Snapshot:
    """The values at some places, at one moment."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # the tensors, and everything else that can be edited
        self.is_plain = True
        self._numbers: dict[int, int] = {}
        self.contents: list[list[Tensor]] = []  # each value's tensors
        self.form = []
        for value in values:
            self.contents.append([])
            self.form.append(self._describe(value, 0))

    def number(self, tensor: Tensor) -> int | None:
        return self._numbers.get(id(tensor))

    def _describe(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, (*CONSTANTS, np.generic)):
            return "constant", value, repr(value)  # 1 is not 1.0, nor 0.0 the same as -0.0.
        if kind is Tensor and not (vars(value) or value.requires_grad):
            if self._numbers.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
                self.objects.append(value)
            self.contents[-1].append(value)
            return "tensor", self._numbers[id(value)], Layout.of(value)
        if kind is not tuple:
            self.is_plain &= id(value) not in self._numbers
            self._numbers[id(value)] = -1
            self.objects.append(value)
        if kind is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject:
            return "array", value.dtype, value.shape, value.tobytes()
        if kind in (tuple, list, deque, dict) and depth < _MAX_DEPTH:
            items = value.values() if kind is dict else value
            more = list(value) if kind is dict else getattr(value, "maxlen", None)
            return kind, [self._describe(item, depth + 1) for item in items], more
        self.is_plain = False
        return _OTHER


class State:
    def __init__(self, places: Sequence[Place] = ()) -> None:
        self.places = places
        self._form = self.read().form

    def read(self) -> Snapshot:
        return Snapshot([table.get(key, self) for table, key in self.places])

    def has_its_form(self) -> bool:
        return (now := self.read()).is_plain and now.form == self._form

    def write(self, which: Sequence[int], tensors: Sequence[Tensor], queues: Sequence[int] = ()) -> None:
        """Put new values, made round these tensors, at some of the places, and new items in the `queues` at others."""
        for i in queues:
            queue = self.places[i].table[self.places[i].key]
            queue.clear()
            queue.extend(_build(self._form[i], tensors))
        for i in which:
            table, key = self.places[i]
            table[key] = _build(self._form[i], tensors)


def _build(form: Any, tensors: Sequence[Tensor]) -> Any:
    kind = form[0]
    if kind == "constant":
        return form[1]
    if kind == "tensor":
        return tensors[form[1]]
    if kind == "array":
        return np.frombuffer(form[3], form[1]).reshape(form[2]).copy()
    items = [_build(item, tensors) for item in form[1]]
    if kind is deque:
        return deque(items, form[2])
    return dict(zip(form[2], items, strict=True)) if kind is dict else kind(items)
