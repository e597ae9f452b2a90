"""What the stages that a thread is inside tell the stages that it calls."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Context(threading.local):
    # Set while a stage's original code runs whole. It counts the calls of the stages inside, which stand aside.
    inner: dict[Any, int] | None = None
    # Set while that code is being recorded. It makes their calls.
    sealer: Any = None
    # Set meanwhile too. Given a stage inside, it ends the recording if that has proved to be of a long loop.
    hand_over: Any = None
    # Set while a stage that has reported its fallback lets the stages inside try for themselves.
    after_fault = False
    # The stage that is answering from outside its module's hooks. When they call it, it passes the call on.
    entered: object = None
    # Set inside a method that may turn out to run a sampling loop. It counts the calls of the stages inside.
    survey: Any = None


context = _Context()


@contextlib.contextmanager
def standing_aside() -> Iterator[None]:
    """Have every stage that this thread calls run its original code."""
    previous = context.inner
    try:
        context.inner = {}
        yield
    finally:
        context.inner = previous
