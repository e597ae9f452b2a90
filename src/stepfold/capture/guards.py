"""A test, quick enough for every call, that nothing which a call's code could read has changed."""

import gc
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from operator import attrgetter, call, is_
from typing import Any

from stepfold.capture.profile import Profile
from stepfold.capture.walk import ABSENT, Walk, is_same

_describe = attrgetter("shape", "dtype", "device", "requires_grad")


class Guards(Walk):
    def __init__(self, roots: Iterable[Any], profile: Profile) -> None:
        super().__init__(roots, profile)
        self._scopes, self._keys = list(self._lookups.values()), [name for _, name in self._lookups]
        self._lengths, self._members = list(map(len, self._sized)), list(self._current())
        self._answers = list(map(call, self._probes))
        self._kinds = list(map(_describe, self.tensors))

    def hold(self) -> bool:
        """Tell whether all is as it was. The loops run in C, since a step has just emptied the processor's caches."""
        try:
            return (
                list(map(len, self._sized)) == self._lengths
                and (all(map(is_, self._current(), self._members)) or self._has_equal_members())
                and list(map(_describe, self.tensors)) == self._kinds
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

    def _current(self) -> Iterator[Any]:
        found = map(dict.get, self._scopes, self._keys, repeat(ABSENT))
        return chain(chain.from_iterable(self._views), found, gc.get_referents(*self._objects), [ABSENT])

    def _has_equal_members(self) -> bool:
        """A number that has been written again is another object, which no code can tell from the first."""
        members = list(self._current())
        if len(members) == len(self._members) and all(map(is_same, members, self._members)):
            self._members = members
        return self._members is members
