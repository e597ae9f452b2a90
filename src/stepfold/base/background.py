"""A thread for slow work that must not disturb a control loop.

Both need the interpreter's lock, which torch gives up at every operation, so a worker that merely ran alongside would
make the loop many times slower. It *rests* instead while any thread is in the `Foreground`. To stop it wherever it is,
and at no cost meanwhile, a thread that enters asks `sys.monitoring` to watch the function that the worker is in.
"""

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from itertools import islice
from types import CodeType

from stepfold.base.timing import now
from stepfold.base.torch_private import release_threads

_MAX_WAITING = 16
# Outside the foreground, other threads wait this long for the interpreter's lock. Python's default is 5 ms.
_SWITCH_SECONDS = 1e-4
# A shorter gap between two calls is not worth waking for.
_GRACE_SECONDS = 1e-3
# A foreground that stays at one instruction may be waiting for a lock that the worker holds. If the process is idle,
# one poll shows that.
_POLL_SECONDS, _STUCK_POLLS = 0.02, 50
_FREE_TOOLS = (4, 3)  # of `sys.monitoring`'s, those that have no conventional use
_WATCHED_FRAMES = 3  # An exception may leave the innermost with no further instruction.
# The worker's garbage is collected after this many jobs. A program that has frozen this many objects manages its own.
_JOBS_A_COLLECTION, _FROZEN = 64, 10_000


class _Worker:
    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.jobs: dict[Hashable, Callable[[], None]] = {}  # The one that is under way is still here.
        self.lock, self.wake = threading.Lock(), threading.Event()
        self.busy: set[int] = set()  # the threads that are in the foreground
        self.freed = 0.0  # when the last one left it
        self._resting, self._needed = True, False
        self._watched: list[CodeType] = []
        self.awake = contextlib.ExitStack()
        self._done, self._promotes = 0, False

    def work(self) -> None:
        self._promotes = gc.get_freeze_count() < _FROZEN
        while True:
            self.rest()
            with self.lock:
                if not self.jobs:
                    self._resting, self.thread = True, None
                    self.awake.close()
                    return
                key, job = next(reversed(self.jobs.items()))
            try:
                job()
            finally:
                self.jobs.pop(key, None)
            del job
            self._done += 1
            if self._promotes and self._done % _JOBS_A_COLLECTION == 0:
                gc.collect()

    def interrupt(self) -> None:
        """Have the worker rest at its next instruction."""
        self._needed = False
        if self._resting or not (thread := self.thread) or (tool := _tool()) is None:
            return
        frame = sys._current_frames().get(thread.ident or 0)
        codes = (item.f_code for item, _ in traceback.walk_stack(frame)) if frame else ()
        for code in islice((code for code in codes if code.co_filename != __file__), _WATCHED_FRAMES):
            sys.monitoring.set_local_events(tool, code, sys.monitoring.events.INSTRUCTION)
            self._watched.append(code)

    @property
    def is_wanted_at_rest(self) -> bool:
        return not self._resting and bool(self._watched or (self.busy and not self._needed))

    def rest(self) -> None:
        """Return once the foreground is empty, or seems to need the worker to go on."""
        while True:
            self._resting = True
            while self._watched:
                sys.monitoring.set_local_events(_tool(), self._watched.pop(), 0)  # type: ignore[arg-type]
            self.awake.close()
            release_threads()
            self._wait()
            self.awake.enter_context(_considerate(self._promotes))
            self._resting = False
            if self._needed or not self.busy:  # Whoever enters from now on interrupts.
                return

    def _wait(self) -> None:
        polls, place = 0, None
        while not self._needed:
            if not self.busy:
                if (early := self.freed + _GRACE_SECONDS - now()) <= 0:
                    return
                time.sleep(early)
                continue
            self.wake.clear()
            used = time.process_time()
            if self.busy and not self.wake.wait(_POLL_SECONDS):
                frames = filter(None, map(sys._current_frames().get, self.busy.copy()))
                place, last = [(id(frame), frame.f_lasti) for frame in frames], place
                polls = polls + 1 if place == last else 0
                is_idle = time.process_time() - used < _POLL_SECONDS / 10
                self._needed = polls >= (1 if is_idle else _STUCK_POLLS)


@contextlib.contextmanager
def _considerate(promotes: bool) -> Iterator[None]:
    """The worker runs in such a block. It puts back all that it sets.

    A plan makes enough objects to set off a collection of the whole process, which stops every thread for a good part
    of a second. So they go to the oldest generation uncounted, once the program's own young garbage has been taken.
    """
    interval, collects = sys.getswitchinterval(), promotes and gc.isenabled()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    ours = sys.getswitchinterval()
    if collects:
        gc.collect(1)
        gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.freeze()
            gc.unfreeze()
            gc.enable()
        if sys.getswitchinterval() == ours:
            sys.setswitchinterval(interval + 1e-9)  # It is rounded down to microseconds.


@cache
def _tool() -> int | None:
    tool = next((tool for tool in _FREE_TOOLS if sys.monitoring.get_tool(tool) is None), None)
    if tool is not None:
        sys.monitoring.use_tool_id(tool, "stepfold")
        sys.monitoring.register_callback(tool, sys.monitoring.events.INSTRUCTION, lambda *_: give_way())
    return tool


_worker = _Worker()


def submit(key: Hashable, job: Callable[[], None]) -> None:
    """Have a job done, before those that are older. It must not raise."""
    worker = _worker
    with worker.lock:
        if len(worker.jobs) >= _MAX_WAITING:
            worker.jobs.pop(next(iter(worker.jobs)), None)
        worker.jobs.setdefault(key, job)
        if worker.thread is None:
            worker.thread = threading.Thread(target=worker.work, name="stepfold", daemon=True)
            worker.thread.start()


def is_waiting(key: Hashable) -> bool:
    return key in _worker.jobs


def has_work() -> bool:
    return _worker.thread is not None


def is_worker() -> bool:
    return (thread := _worker.thread) is not None and thread.ident == threading.get_ident()


def give_way() -> None:
    """Let the worker rest here if it should. Code that runs with Python's hooks suspended must call this often."""
    if is_worker() and _worker.is_wanted_at_rest:
        _worker.rest()


class Foreground:
    """A block during which the worker rests."""

    def __enter__(self) -> None:
        self._worker, self._ident = worker, ident = _worker, threading.get_ident()
        self._outermost = ident not in worker.busy
        worker.busy.add(ident)
        if worker.thread:
            worker.interrupt()

    def __exit__(self, *_: object) -> None:
        if self._outermost:
            self._worker.busy.discard(self._ident)
            self._worker.freed = now()
            if self._worker.thread:
                self._worker.wake.set()


def idle_since() -> float:
    """Return when the worker was last let go on."""
    return _worker.freed


def lend(seconds: float | None) -> None:
    """Wait, so that the worker can go on, for this long or until it has done all its jobs."""
    worker, ident = _worker, threading.get_ident()
    if (thread := worker.thread) and thread.ident != ident:
        was_busy = {ident} & worker.busy
        try:
            worker.busy.discard(ident)
            worker.wake.set()
            thread.join(seconds)
        finally:
            worker.busy |= was_busy
            if was_busy:
                worker.interrupt()


def _finish() -> None:
    """A thread that is stopped inside torch takes the process down with it."""
    _worker.jobs.clear()
    lend(None)


def _start_afresh() -> None:
    global _worker
    _worker.awake.close()
    _worker = _Worker()


atexit.register(_finish)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
