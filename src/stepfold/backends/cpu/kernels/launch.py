"""Compile a kernel, and run it on torch's threads, so that there is one pool and `torch.set_num_threads` rules it."""

import contextlib
import ctypes
import logging
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from stepfold.backends.cpu.kernels.simd import INT
from stepfold.base import torch_private
from stepfold.base.tensors import address, text_digest
from stepfold.errors import summarise

_SOURCES = text_digest([path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))])[:12]
_FORK_WAIT_SECONDS = 60

_lock = threading.RLock()


def _before_fork() -> None:
    """Let a compilation in another thread finish. A child would find Numba's and LLVM's own locks held for ever."""
    _lock.acquire(timeout=_FORK_WAIT_SECONDS)


def _release_if_held() -> None:
    with contextlib.suppress(RuntimeError):
        _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_release_if_held, after_in_child=_after_fork_in_child)


@cache
def _parallel_for() -> Any:
    """Return `torch_parallel_for`, which is part of torch's stable C interface."""
    function = torch_private.library().torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
    return function


def parallel_for_address() -> int:
    return ctypes.cast(_parallel_for(), ctypes.c_void_p).value or 0


class Launch(NamedTuple):
    threads: int
    code: int  # its address
    context: bytes


_recording: ContextVar[list[Any] | None] = ContextVar("stepfold_launches", default=None)


@contextlib.contextmanager
def recorded(launches: list[Any] | None) -> Iterator[None]:
    """Append each `Launch` of this block to a list, or to none."""
    token = _recording.set(launches)
    try:
        yield
    finally:
        _recording.reset(token)


def is_recorded() -> bool:
    return _recording.get() is not None


class Routine:
    """Decorates a function of integers, which is compiled when first wanted. Kernels `invoke` it by its address."""

    def __init__(self, function: Callable[..., None]) -> None:
        # Numba names its cache after the function, and watches only that function's file.
        function.__qualname__ += f"_{_SOURCES}"
        self._function = function
        self._compiled: Any = None

    @property
    def _signature(self) -> Any:
        return types.void(*[types.int64] * self._function.__code__.co_argcount)

    def compile(self) -> int:
        """Return the code's address."""
        if self._compiled is None:
            try:
                with _lock:
                    # Another thread may have got here first, and be running the code that it compiled.
                    self._compiled = self._compiled or self._build()
            except KeyboardInterrupt:
                _release_if_held()  # It can arrive between the end of the block and the release.
                raise
        return int(self._compiled.address)

    def _build(self) -> Any:
        try:
            return numba.cfunc(self._signature, error_model="numpy", cache=True)(self._function)
        except Exception as error:  # Numba's cache is damaged, or there is nowhere to write it.
            logging.getLogger("stepfold").warning(
                "Compiling the kernel %s without Numba's cache (%s). Set NUMBA_CACHE_DIR to an empty, writable folder.",
                self._function.__name__,
                summarise(error),
            )
            return numba.cfunc(self._signature, error_model="numpy")(self._function)


class Kernel(Routine):
    """Decorates `function(begin, end, context)`, which does the work of threads `begin` to `end`.

    `context` holds the number of threads, then the launch's arguments: `unpack` reads them. After those come zeros, a
    cache line for each thread and one more, which a kernel may count in if it clears them again.
    """

    _signature = types.void(types.int64, types.int64, types.voidptr)

    def __call__(self, threads: int, *arguments: int) -> None:
        context = _context(threads, arguments)
        if _parallel_for()(0, threads, 1, self.compile(), context):
            raise RuntimeError("torch could not start its threads")
        if (launches := _recording.get()) is not None:
            launches.append(Launch(threads, self.compile(), context))

    def prepare(self, threads: int, *arguments: int) -> Launch:
        return Launch(threads, self.compile(), _context(threads, arguments))


def _context(threads: int, arguments: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(arguments) + 1}q{64 * (threads + 2)}x", threads, *arguments)


def threads_for(tensor: Tensor) -> int:
    """Return the threads for one pass over a tensor. On a small one, a second thread costs more than it saves."""
    return torch.get_num_threads() if tensor.numel() >= 2**15 else 1


def threads_for_products(count: int) -> int:
    """Return the threads for this many multiply-adds."""
    return torch.get_num_threads() if count >= 2**19 else 1


def at(tensor: Tensor | None) -> int:
    """Return a tensor's address in floats, or 0 for none."""
    return 0 if tensor is None else address(tensor) >> 2


def bits(value: float) -> int:
    """Pass a float as an argument; `unbits` reads it."""
    return struct.unpack("q", struct.pack("d", value))[0]  # type: ignore[no-any-return]


@intrinsic
def unbits(_: Any, value: Any) -> Any:
    return types.float64(value), lambda _, builder, __, values: builder.bitcast(values[0], ir.DoubleType())


@intrinsic(prefer_literal=True)
def unpack(_: Any, context: Any, start: Any, count: Any) -> Any:
    """Read `count` integers of a kernel's context as a tuple."""
    kind = types.UniTuple(types.int64, count.literal_value)

    def generate(target: Any, builder: Any, __: Any, values: Any) -> Any:
        first = builder.gep(builder.bitcast(values[0], INT.as_pointer()), [values[1]])
        return target.make_tuple(builder, kind, [builder.load(builder.gep(first, [INT(i)])) for i in range(len(kind))])

    return kind(context, types.int64, count), generate


@intrinsic
def counters(_: Any, context: Any, count: Any) -> Any:
    """Return the address of the zeros in a context of `count` integers."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        end = builder.add(builder.ptrtoint(values[0], INT), builder.shl(values[1], INT(3)))
        return builder.lshr(builder.and_(builder.add(end, INT(63)), INT(-64)), INT(2))

    return types.int64(context, types.int64), generate


@intrinsic
def invoke(_: Any, *given: Any) -> Any:
    """Call the routine whose address is the first argument."""

    def generate(target: Any, builder: Any, _: Any, values: Any) -> None:
        items = zip(cgutils.unpack_tuple(builder, values[0]), given, strict=True)
        routine, *arguments = (target.cast(builder, *item, types.int64) for item in items)
        signature = ir.FunctionType(ir.VoidType(), [INT] * len(arguments))
        builder.call(builder.inttoptr(routine, signature.as_pointer()), arguments)

    return types.void(types.StarArgTuple.from_types(given)), generate
