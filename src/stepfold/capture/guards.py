"""A test, quick enough for every call, that nothing which a call's code could read has changed.

A step empties the processor's caches, so the test touches as few objects as it can, and its loops run in C.
"""

import ctypes
import gc
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import chain, repeat
from operator import attrgetter, call
from typing import Any

from torch import Tensor

from stepfold.base.tensors import lender_of
from stepfold.base.torch_private import without_subclasses
from stepfold.capture.edits import Edits
from stepfold.capture.profile import Profile
from stepfold.capture.state import Place
from stepfold.capture.walk import ABSENT, Walk, is_same
from stepfold.weights.packed import is_subclass

_describe = attrgetter("shape", "dtype", "device", "requires_grad")
_bases = attrgetter("__mro__")


class Guards(Walk):
    def __init__(self, roots: Iterable[Any], profile: Profile | Walk, places: Sequence[Place] = ()) -> None:
        super().__init__(roots, profile, places)
        # For each dict, the names that are looked up in it, or None if all its entries count.
        self._dicts: dict[int, tuple[dict[Any, Any], list[str] | None]] = {}
        for (key, name), scope in self._lookups.items():
            self._dicts.setdefault(key, (scope, []))[1].append(name)  # type: ignore[union-attr]
        self._dicts |= {id(table): (table, None) for table in self._tables}
        self._edits = Edits([table for table, _ in self._dicts.values()])
        self._entries = {key: _entries(*item) for key, item in self._dicts.items()}
        self._lengths, self._members = self._measure(), [self._read_contents(), self._read_others()]
        self._package_sizes = list(map(len, self._packages))
        # `swap_tensors` gives a tensor another's attributes.
        self._subclassed = list(filter(is_subclass, self.tensors))
        self._answers, self._kinds = list(map(call, self._probes)), self._describe_tensors()

    def hold(self) -> bool:
        try:
            return (
                self.hold_at_a_glance()
                and self._has_its_members(1, self._read_others())
                and self._gained_no_name()
                and self._describe_tensors() == self._kinds
            )
        except RuntimeError:  # Another thread is importing something.
            return False

    def hold_at_a_glance(self) -> bool:
        """Test the attributes, globals and containers, but not slots, closures, classes or the kinds of tensors."""
        try:
            return (
                self._edits.are_undone(self._has_its_entries)
                and self._measure() == self._lengths
                and self._has_its_members(0, self._read_contents())
                and list(map(call, self._probes)) == self._answers
            )
        except RuntimeError:  # Another thread is changing a container.
            return False

    def cover(self, profile: Profile) -> bool:
        """Tell whether these guards were taken from all the code that another call ran."""
        ran, known = profile.code.keys(), self.code.keys()
        return (ran == known if self.opaque else ran <= known) and profile.getters <= self.getters

    def reach(self, objects: Iterable[Any]) -> Iterator[bool]:
        return map(self.seen.__contains__, map(id, objects))

    def reach_all(self, tensors: Iterable[Tensor]) -> bool:
        """A ticket is stepfold's own, and its lender watches for changes."""
        return all(id(tensor) in self.seen or lender_of(tensor) for tensor in tensors)

    def _has_its_entries(self, key: int) -> bool:
        if same := _are_same(entries := _entries(*self._dicts[key]), self._entries[key]):
            self._entries[key] = entries
        return same

    def _has_its_members(self, place: int, members: tuple[Any, ...]) -> bool:
        if same := _are_same(members, self._members[place]):
            self._members[place] = members
        return same

    def _measure(self) -> list[int]:
        return [*map(len, self._containers), *map(len, self._sized)]

    def _read_contents(self) -> tuple[Any, ...]:
        return *chain.from_iterable(self._containers), *map(ContextVar.get, self._variables, repeat(ABSENT))

    def _read_others(self) -> tuple[Any, ...]:
        return *gc.get_referents(*self._objects), *map(_bases, self._classes)

    def _gained_no_name(self) -> bool:
        """Tell whether the libraries' modules still lack all that the code might look for in vain."""
        if (sizes := list(map(len, self._packages))) == self._package_sizes:
            return True
        names = self._names | {"__getattr__"}
        found = ((id(scope), name) for scope in self._packages for name in names.intersection(scope))
        if same := all(key in self._lookups or (key[1][:2] == "__" and key[1] != "__getattr__") for key in found):
            self._package_sizes = sizes
        return same

    def _describe_tensors(self) -> list[Any]:
        with without_subclasses():
            return [*map(_describe, self.tensors), *map(id, map(vars, self._subclassed))]


def _entries(table: dict[Any, Any], names: list[str] | None) -> tuple[Any, ...]:
    if names is None:
        return *dict.keys(table), *dict.values(table)
    return tuple(map(dict.get, repeat(table), names, repeat(ABSENT)))


def _are_same(new: tuple[Any, ...], old: tuple[Any, ...]) -> bool:
    """A number that has been written again is another object, which no code can tell from the first."""
    return _pointers(new) == _pointers(old) or is_same(new, old)


def _pointers(objects: tuple[Any, ...]) -> bytes:
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)
