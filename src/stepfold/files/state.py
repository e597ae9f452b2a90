"""A module's state: copy it without its weights, and tell whether it is still equal after the code has rebuilt it."""

import copy
import gc
import logging
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stepfold.base.calls import CONSTANTS, is_plain
from stepfold.capture.guards import Guards
from stepfold.capture.walk import Wrapper

_NEVER_COPIED = (Tensor, type, types.FunctionType, types.ModuleType, logging.Logger)


class Copier:
    """Makes deep copies of a method and its module. They share its tensors, and whatever cannot be copied."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method, self._shared = method, dict[int, Any]()
        pending: list[Any] = [method]
        seen: dict[int, Any] = {}
        while pending:
            value = pending.pop()
            if id(value) in seen or isinstance(value, CONSTANTS):
                continue
            seen[id(value)] = value
            if isinstance(value, Wrapper):
                pending.append(value.wrapped())
            elif _can_copy(value):
                pending += gc.get_referents(value)
            else:
                self._shared[id(value)] = value
        self.tensors = [item for item in self._shared.values() if isinstance(item, Tensor) and is_plain(item)]

    def copy(self, replacements: Mapping[int, Tensor] | None = None) -> Callable[..., Any]:
        """`replacements` take the places of tensors, by their ids."""
        return copy.deepcopy(self._method, {**self._shared, **(replacements or {})})


def _can_copy(value: Any) -> bool:
    if isinstance(value, _NEVER_COPIED):
        return False
    if hasattr(type(value), "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:  # Locks, files and handles refuse, each with an exception of its own.
        return False
    return True


class State(Guards):
    """Guards that can also be compared by value. Video autoencoders, for one, make new empty lists at every call."""

    def contents(self, identities: bool = True) -> list[Any]:
        """Describe what the guards watch. It is valid only while they hold. Tensors may go without `identities`."""
        places: dict[int, int] = {}

        def describe(value: Any) -> Any:
            if type(value) is float:  # diffusers scales a LoRA before a call and divides after it, which can round.
                return f"{value:.12g}", float
            if type(value) is tuple:
                return tuple(map(describe, value))
            if isinstance(value, CONSTANTS):
                return value, type(value)
            if isinstance(value, Tensor) and not identities:
                return value.shape, value.dtype
            if id(value) in self.seen and not isinstance(value, _NEVER_COPIED):
                return places.setdefault(id(value), len(places)), type(value)
            return id(value)

        groups = *self._entries.values(), *self._members
        return [self._lengths, self._answers, self._kinds, *map(describe, groups)]
