"""A test, quick enough for every call, that nothing which a call's code could read has changed.

A step empties the processor's caches, so the test touches as few objects as it can, and its loops run in C.
"""

import ctypes
import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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


class Guards(Walk):
    def __init__(self, roots: Iterable[Any], profile: Profile | Walk, places: Sequence[Place] = ()) -> None:
        super().__init__(roots, profile, places)
        scopes, names, objects = list(self._lookups.values()), [name for _, name in self._lookups], self._objects
        self._edits = Edits(self._tables)
        keys, values = list(map(dict.keys, self._tables)), map(dict.values, filter(dict.__len__, self._tables))
        self._groups = (
            _Members(keys, [*filter(None, keys), *values], tuple),
            _Members(
                [*self._containers, *self._sized],
                self._containers,
                lambda: chain(map(dict.get, scopes, names, repeat(ABSENT)), gc.get_referents(*objects)),
            ),
        )
        # `swap_tensors` gives a tensor another's attributes.
        self._subclassed = list(filter(is_subclass, self.tensors))
        self._answers, self._kinds = list(map(call, self._probes)), self._describe_tensors()

    def hold(self) -> bool:
        try:
            return (
                self._edits.are_undone(self._groups[0].unchanged)
                and self._groups[1].unchanged()
                and self._describe_tensors() == self._kinds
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

    def _describe_tensors(self) -> list[Any]:
        with without_subclasses():
            return [*map(_describe, self.tensors), *map(id, map(vars, self._subclassed))]


class _Members:
    """The lengths of some containers, the members of some, and whatever `more` gives."""

    def __init__(self, sized: Sequence[Collection[Any]], views: Sequence[Iterable[Any]], more: Callable[[], Any]):
        self._sized, self._views, self._more = sized, views, more
        self.lengths, self.members = list(map(len, sized)), self._read()

    def unchanged(self) -> bool:
        if list(map(len, self._sized)) != self.lengths:
            return False
        members = self._read()
        # A number that has been written again is another object, which no code can tell from the first.
        if same := _pointers(members) == _pointers(self.members) or is_same(members, self.members):
            self.members = members
        return same

    def _read(self) -> tuple[Any, ...]:
        return *chain.from_iterable(self._views), *self._more()


def _pointers(objects: tuple[Any, ...]) -> bytes:
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)
