"""Compiling kernels and handing out their memory, beside other threads, forks and Ctrl-C."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from numba.core.compiler_lock import global_compiler_lock

from stepfold.backends.cpu.kernels import buffers, launch

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def new_kernel():
    def idle(begin, end, context):
        pass

    return launch.Kernel(idle)


def compile_with(monkeypatch, before):
    def cfunc(*_, cache=False, **__):
        with global_compiler_lock:
            before(cache)
        return lambda function: SimpleNamespace(address=1)

    monkeypatch.setattr(launch.numba, "cfunc", cfunc)


def finishes_in_a_child(function):
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def finishes_in_a_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


def interrupt(function, moment):
    """Press Ctrl-C at the `moment`th call or return in a function. Tell whether it got that far."""
    events = itertools.count()

    def count(frame, *_):
        if frame.f_code.co_filename in (buffers.__file__, launch.__file__) and next(events) == moment:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(count)
            function()
        finally:
            sys.setprofile(None)
        return False
    return True


def test_compiling_without_the_cache_is_logged(monkeypatch, caplog):
    def refuse(cache):
        if cache:
            raise OSError("read-only folder")

    compile_with(monkeypatch, refuse)
    assert new_kernel().compile() == 1
    (record,) = caplog.records
    assert record.name == "stepfold"
    assert "read-only folder" in record.getMessage()


@needs_fork
def test_a_fork_while_another_thread_compiles(monkeypatch):
    inside = threading.Event()
    compile_with(monkeypatch, lambda _: inside.set() or time.sleep(0.1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(new_kernel().compile)
        inside.wait()
        assert finishes_in_a_child(new_kernel().compile)
    assert finishes_in_a_thread(new_kernel().compile)


@needs_fork
def test_a_fork_while_another_thread_takes_a_buffer(monkeypatch):
    inside, forked, permanent = threading.Event(), threading.Event(), buffers.permanent

    def slow(count):
        if not inside.is_set():
            inside.set()
            forked.wait(20)
        return permanent(count)

    monkeypatch.setattr(buffers, "_blocks", [])
    monkeypatch.setattr(buffers, "permanent", slow)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(buffers.empty, (2**15,))
        inside.wait()
        finished = finishes_in_a_child(lambda: buffers.empty((2**15,)))
        forked.set()
    assert finished


def test_ctrl_c_at_any_moment(monkeypatch):
    def work():
        new_kernel().compile()
        first, second = buffers.empty((2**15,)), buffers.empty((2**15,))
        assert first.data_ptr() != second.data_ptr()
        buffers.trim(generous=False)

    compile_with(monkeypatch, lambda _: None)
    for moment in itertools.count():
        monkeypatch.setattr(buffers, "_blocks", [])
        buffers.empty((2**15,))
        if not interrupt(work, moment):
            break
        work()
        assert finishes_in_a_thread(work), moment
    assert moment > 20


def test_two_threads_that_see_the_same_idle_block_do_not_share_it(monkeypatch):
    users, taken = buffers.storage_users, []

    def overtaken(handle):
        count = users(handle)
        monkeypatch.setattr(buffers, "storage_users", users)
        taken.append(buffers.empty((2**15,)))
        return count

    monkeypatch.setattr(buffers, "_blocks", [])
    buffers.empty((2**15,))
    monkeypatch.setattr(buffers, "storage_users", overtaken)
    assert buffers.empty((2**15,)).data_ptr() != taken[0].data_ptr()
