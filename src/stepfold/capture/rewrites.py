"""Tell whether guards held both before and after a call, but for attributes that it writes anew. See `state`."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from stepfold.capture.guards import Guards
from stepfold.capture.profile import Profile
from stepfold.capture.state import Place, Snapshot
from stepfold.capture.walk import ABSENT, is_same

_Queue = tuple[Any, list[Any]]  # a list or a deque, and its items at some moment


class Before:
    """Guards that hold as a call starts. If it is `lenient`, they may be replaced by ones with more places."""

    def __init__(self, guards: Guards, lenient: bool) -> None:
        self.guards, self._state = guards, guards.state.read()
        self._lenient, self._copies = lenient, list[tuple[dict[Any, Any], dict[Any, Any]]]()
        self._queues: list[_Queue] = []

    def remember(self) -> None:
        """Call it before the Python runs."""
        self._copies = self.guards.copy_tables() if self._lenient else []
        values = (item for _, copy in self._copies for item in copy.values())
        self._queues = [(item, list(item)) for item in values if type(item) in (list, deque)]

    def kept(self, roots: Iterable[Any], profile: Profile) -> tuple[Guards, Snapshot] | None:
        """After the call: return guards that held at both ends of it, and what it found at their places."""
        if self.guards.hold():
            return self.guards, self._state
        edited = {id(queue): (queue, old) for queue, old in self._queues if not is_same(tuple(queue), tuple(old))}
        changed = [
            (Place(table, key), old)
            for table, copy in self._copies
            for key, old in copy.items()
            if not is_same(dict.get(table, key, ABSENT), old) or id(old) in edited or self._is_place(table, key)
        ]
        if not changed or any(type(key) is not str for (table, _), _ in changed for key in dict.keys(table)):
            return None
        places, refilled = [place for place, _ in changed], [(queue, list(queue)) for queue, _ in edited.values()]
        left = Snapshot([dict.get(table, key, ABSENT) for table, key in places])
        try:  # With the old values back, the guards show whether anything else has changed.
            _fill(edited.values())
            found = Snapshot([old for _, old in changed])
            if not (found.is_plain and left.is_plain and found.form == left.form):
                return None
            try:
                _put(places, found)
                alone = self.guards.hold()
            finally:
                _put(places, left)
        finally:
            _fill(refilled)
        guards = Guards(roots, profile, places) if alone else None
        return (guards, found) if guards and not any(guards.reach(found.objects)) else None

    def _is_place(self, table: dict[Any, Any], key: Any) -> bool:
        return any(table is other and key == name for other, name in self.guards.state.places)


def _fill(queues: Iterable[_Queue]) -> None:
    for queue, items in queues:
        queue.clear()
        queue.extend(items)


def _put(places: list[Place], snapshot: Snapshot) -> None:
    for (table, key), value in zip(places, snapshot.values, strict=True):
        dict.__setitem__(table, key, value)
