"""What this machine is, how much memory engines may take on top of the model's own, and what a fork needs."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil
import torch

# Rearranged weights, as a share of the weights that a part reads.
SHARES = {"default": 0.33, "low": 0.04, "high": 0.9}
# On a GPU, memory is scarce, and torch's kernels gain little from rearranged weights.
GPU_SHARE = 0.1
# A stage in a loop may take twice that share, up to this much.
GPU_LOOP_BYTES = 2**30
# A small model's step may take this much all the same: fast convolution kernels are several times the original's size.
FLOORS = {"default": 512 * 2**20, "low": 2**20, "high": 512 * 2**20}
# By default, a stage that is not in a loop gets this share of that.
FLOOR_SHARE_OUT_OF_LOOPS = 0.4
# Values kept between calls, for each part.
KEPT_BYTES = {"default": 256 * 2**20, "low": 48 * 2**20, "high": 256 * 2**20}

_CGROUPS = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))


def describe(device: torch.device) -> str:
    """Name what compiled code and measured choices depend on."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} {torch.cuda.get_device_capability(device)} {platform.system()}"
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{device.type} {platform.system()} {platform.machine()} {vectors}, {torch.get_num_threads()} threads"


def available(device: torch.device) -> int:
    """Return the bytes that this process can still take, under the limits of its container and its address space."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    room = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        for kind, field in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - getattr(process.memory_info(), field))
        root = Path("/sys/fs/cgroup")
        for limit_file, usage_file, field in _CGROUPS:
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such controller, or no limit
                usage = dict(line.split() for line in (root / usage_file).read_text().splitlines())
                room.append(int((root / limit_file).read_text()) - int(usage[field]))
    return max(0, int(min(room)))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many short-lived objects, such as a graph's nodes, would set off searches of the whole process."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


def tf32() -> tuple[bool, bool]:
    """Tell whether a GPU may round the fp32 operands of convolutions, and of products, to TF32."""
    if torch.version.cuda is None:
        return False, False
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32", tf32_products()


def tf32_products() -> bool:
    """Tell whether products may use TF32. The older `allow_tf32` raises once a program has set `fp32_precision`."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_exhausted(error: BaseException) -> bool:
    """Tell whether an exception is a failed allocation, in Python, torch or a runtime."""
    signs = ("allocate memory", "bad_alloc", "Failed to allocate")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(sign in str(error) for sign in signs)


# A fork waits this long for the runs that other threads have under way.
_FORK_SECONDS = 30
_locks: WeakSet[Any] = WeakSet()
_awaited: WeakSet[Any] = WeakSet()
_threaded: WeakSet[Any] = WeakSet()
_forking = threading.local()


def fork_safe_lock(*, awaited: bool = False) -> "threading.RLock":
    """Return a lock that no other thread holds in a forked child.

    A fork first waits for an `awaited` one. That is for a short run in a library with locks of its own.
    """
    lock = threading.RLock()
    _locks.add(lock)
    if awaited:
        _awaited.add(lock)
    return lock


def keep_in_forks(owner: object) -> None:
    """Never free, in a forked child, an object whose destructor would wait for threads that only the parent has."""
    _threaded.add(owner)


def _members(group: WeakSet[Any]) -> list[Any]:
    """Iterating over the set itself fails if another thread adds to it."""
    references = group.data.copy()  # type: ignore[attr-defined]
    return sorted((member for reference in references if (member := reference()) is not None), key=id)


def _before_fork() -> None:
    deadline, _forking.held = time.monotonic() + _FORK_SECONDS, []
    for lock in _members(_awaited):
        if lock.acquire(timeout=max(0, deadline - time.monotonic())):
            _forking.held.append(lock)


def _after_fork() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


def _in_child() -> None:
    _after_fork()
    for lock in _members(_locks):
        if lock.acquire(blocking=False):  # If the forking thread holds it, that thread goes on to release it.
            lock.release()
        else:
            lock._at_fork_reinit()
    for owner in _members(_threaded):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
