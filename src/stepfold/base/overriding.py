"""Change an attribute for the length of a call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

ABSENT = object()


@contextlib.contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[Any]:
    """Set one of the owner's own attributes, or remove it if `value` is ABSENT. Yields what was there."""
    state = vars(owner)
    previous = state.get(name, ABSENT)
    _put(state, name, value)
    try:
        yield previous
    finally:
        _put(state, name, previous)


def entry_swap(table: dict[str, Any], name: str, value: Any) -> Callable[[], None]:
    """Return a call that puts a value in a table, and that puts back what was there when it is called again."""

    def swap() -> None:
        nonlocal value
        previous = table.get(name, ABSENT)
        _put(table, name, value)
        value = previous

    return swap


def _put(state: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        state.pop(name, None)
    else:
        state[name] = value
