"""Record one run of a graph on memory that is kept, and repeat it."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from stepfold.backends.base import Engine
from stepfold.backends.cpu.kernels import copying, launch
from stepfold.backends.cpu.kernels.launch import Launch, Routine, invoke
from stepfold.backends.cpu.kernels.simd import read_integer
from stepfold.backends.cpu.replay.choice import is_called_whole
from stepfold.base.tensors import aliases, digest
from stepfold.base.torch_private import inference_mode, is_alias, schema, storage_address, storage_id, storage_users
from stepfold.graph import aten

_LINE = 64


# The tape that is recording a call of another engine.
_caller: "ContextVar[Tape | None]" = ContextVar("stepfold_tape", default=None)


class Tape(TorchDispatchMode):
    """Every tensor that a recorded run makes lies in one of the tape's blocks, which is used again once it is free.

    What the tape keeps are twins of those tensors, on storages of their own, so that they do not count as users.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_whole = True  # No value was read on the host.
        self.is_checked = False
        self._blocks: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []  # as handed out, and its twin
        self._twins: dict[int, torch.UntypedStorage] = {}
        self._events: list[Any] = []
        self._steps: list[Callable[[], Any]] = []
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._constants: list[Tensor] = []  # that its copies read
        self._lock = threading.Lock()
        self._spliced: dict[Tape, None] = {}  # whose events are among its own

    def record(self, engine: Engine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        placed = [self._place(item).copy_(item) for item in inputs]
        with launch.recorded(self._events), self:
            outputs = engine(*placed)
        self._inputs, self._outputs = self._twinned(placed), self._twinned(list(outputs))
        for are_launches, events in groupby(self._events, lambda event: type(event) is Launch):
            run = list(events)
            self._steps += [_Launches(run)] if are_launches else run
        return [item.clone() for item in outputs]

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return None if another thread is using some of its memory."""
        with contextlib.ExitStack() as held:
            for tape in (self, *self._spliced):
                if not tape._lock.acquire(blocking=False):
                    return None
                held.callback(tape._lock.release)
            for place, item in zip(self._inputs, inputs, strict=True):
                place.copy_(item)
            for step in self._steps:
                step()
            if caller := _caller.get():
                return caller._splice(self, inputs)
            return [item.clone() for item in self._outputs]

    def check(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        """Replay on spoilt memory, where anything that the tape has missed would show. Return False if it does."""
        for block, _ in self._blocks:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(block).fill_(0xFF)
        token = _caller.set(None)
        try:
            results = self.replay(inputs)
        finally:
            _caller.reset(token)
        self.is_checked = results is not None and list(map(digest, results)) == list(map(digest, expected))
        return self.is_checked or results is None

    def callee(self, target: Any) -> Any:
        def whole(*args: Any) -> Any:
            with _disable_current_modes(), launch.recorded(None):
                count, token = len(self._events), _caller.set(self)
                try:
                    result = target(*args)
                finally:
                    _caller.reset(token)
                return (
                    result if len(self._events) > count else self._keep(partial(target, *self._twinned(args)), result)
                )

        return whole if is_called_whole(target) else target

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view and isinstance(result, Tensor) and is_alias(result, args[0]):
            return result
        made = result if isinstance(result, list | tuple) else [result]
        if not all(isinstance(item, Tensor) for item in made) or torch.Tag.inplace_view in op.tags:
            self.is_whole = False
            return result
        if "empty" in op.overloadpacket.__name__:
            return self._place(result)
        given = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
        if not schema(op).is_mutable and any(views := [aliases(item, given) for item in made]):
            self.is_whole &= all(views)
            return result
        if isinstance(result, Tensor) and (op in _MOVES or not given):
            place = self._place(result).copy_(result)
            for target, source in _MOVES[op](place, *args, **kwargs or {}) if given else [(place, result)]:
                self._copy(target, source)
            return place
        call = partial(op, *self._twinned(args), **self._twinned(kwargs or {}))
        if not schema(op).is_mutable:
            return self._keep(call, result)
        self._events.append(call)
        return result

    def _splice(self, inner: "Tape", inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Take on a replay that has just run, so that a loop of them needs no Python."""
        self._spliced |= dict.fromkeys([inner, *inner._spliced])
        for place, item in zip(inner._inputs, inputs, strict=True):
            self._copy(place, item)
        self._events += inner._events
        places = [self._place(item).copy_(item) for item in inner._outputs]
        for place, item in zip(places, inner._outputs, strict=True):
            self._copy(place, item)
        return places

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """Put a copy on the tape, without making it."""
        target, source = self._twinned((target, source))
        self._constants += [] if storage_address(source) in self._twins else [source]
        self._events.append(copying.prepare(target, source) or partial(target.copy_, source))

    def _keep(self, call: Callable[[], Any], result: Any) -> Any:
        """Put a call on the tape, and move what it has given into the tape's memory."""
        if result is None:
            self._events.append(call)
            return None
        many = isinstance(result, list | tuple)
        places = [self._place(item).copy_(item) for item in (result if many else [result])]
        self._events.append(partial(_copy_many if many else _copy_one, call, *self._twinned(places)))
        return type(result)(places) if many else places[0]

    def _place(self, like: Tensor) -> Tensor:
        """Return an uninitialised tensor with the same order in memory, in the smallest free block that fits."""
        fitting = [block for block, _ in self._blocks if block.nbytes() >= like.nbytes]
        free = [block for block in fitting if storage_users(storage_id(block)) == 1]
        if not free:
            array = np.empty(like.nbytes + 2 * _LINE, np.uint8)
            array = array[-array.ctypes.data % _LINE :][: like.nbytes + _LINE]
            block, twin = (torch.from_numpy(array).untyped_storage() for _ in range(2))
            self._blocks.append((block, twin))
            self._twins[block.data_ptr()], free = twin, [block]
        return _on(min(free, key=torch.UntypedStorage.nbytes), torch.empty_like(like))

    def _twinned(self, values: Any) -> Any:
        def twin(tensor: Tensor) -> Tensor:
            storage = self._twins.get(storage_address(tensor))
            return tensor if storage is None else _on(storage, tensor)

        return tree_map_only(Tensor, twin, values)


Moves = list[tuple[Tensor, Tensor]]  # each part of a result, and its source


def _joined(result: Tensor, pieces: Sequence[Tensor], dim: int = 0) -> Moves:
    pieces = [piece for piece in pieces if piece.numel()]
    return list(zip(result.split([x.shape[dim] for x in pieces], dim), pieces, strict=True)) if pieces else []


def _padded(result: Tensor, x: Tensor, amounts: Sequence[int], value: float = 0) -> Moves:
    moves, inside = Moves(), result
    for axis, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
        x = x.narrow(axis, max(0, -before), x.shape[axis] + min(0, before) + min(0, after))
        first, inside, last = inside.split([max(0, before), x.shape[axis], max(0, after)], axis)
        moves += [(edge, edge.clone()) for edge in (first, last) if edge.numel()]
    return [*moves, (inside, x)]


# Operators that only move values, by what they put where.
_MOVES: dict[Any, Callable[..., Moves]] = {
    aten.clone.default: lambda result, x, **_: [(result, x)],
    aten.cat.default: _joined,
    aten.stack.default: lambda result, pieces, dim=0: list(zip(result.unbind(dim), pieces, strict=True)),
    aten.constant_pad_nd.default: _padded,
}


def _on(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    with inference_mode(False):  # A later call may be outside that mode.
        tensor = torch.empty(0, dtype=like.dtype, device="cpu")
        return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def _copy_one(call: Callable[[], Tensor], place: Tensor) -> None:
    place.copy_(call())


def _copy_many(call: Callable[[], Sequence[Tensor]], *places: Tensor) -> None:
    for place, item in zip(places, call(), strict=True):
        place.copy_(item)


class _Launches:
    """Kernels that follow one another."""

    def __init__(self, launches: list[Launch]) -> None:
        self._contexts = [np.frombuffer(item.context, np.int64) for item in launches]
        rows = [(item.threads, item.code, own.ctypes.data) for item, own in zip(launches, self._contexts, strict=True)]
        self._table = np.array(rows, np.int64)
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(_launch_all.compile())
        self._run = partial(run, launch.parallel_for_address(), self._table.ctypes.data >> 2, len(launches))

    def __call__(self) -> None:
        self._run()


@Routine
def _launch_all(parallel_for: int, table: int, count: int) -> None:
    for row in range(table, table + 6 * count, 6):
        invoke(parallel_for, 0, read_integer(row), 1, read_integer(row + 2), read_integer(row + 4))
