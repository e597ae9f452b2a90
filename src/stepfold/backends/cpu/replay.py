"""What a CUDA graph does, on the CPU: record a small engine's launches once, and then repeat them without its Python.

One run is made on memory that the engine keeps. Views then cost nothing, and kernels that follow one another are
launched from native code. Torch's own operators between them run as before, and copy their results into place.
"""

import ctypes
import logging
import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from stepfold.backends.base import Engine, Job, bind_constants
from stepfold.backends.cpu import spots
from stepfold.backends.cpu.kernels import launch
from stepfold.backends.cpu.kernels.launch import Launch, Routine, invoke
from stepfold.backends.cpu.kernels.simd import read_integer
from stepfold.base.tensors import aliases, digest
from stepfold.base.torch_private import inference_mode, is_alias, schema, storage_address, storage_id, storage_users
from stepfold.graph import has_effect, is_foreign, is_tensor, is_view, source, spec
from stepfold.graph.function import Function, with_callees
from stepfold.graph.guards import guard
from stepfold.passes.dependence import is_computed, weights_only

# An engine that has answered this often will probably go on, and pay back the slower run that records it.
PLAIN_CALLS = 4
# With larger values the kernels' own time hides the Python, and the memory that is kept would matter.
LARGEST_BYTES = 2**20
# Copying this much of the inputs takes about as long as one node's Python.
_INPUT_BYTES_A_NODE = 2**14
_KERNELS = "stepfold.backends.cpu.kernels."
_ALLOWED = "replayed"
_LINE = 64


def is_brief(graph: Graph) -> bool:
    """Tell whether a graph can be replayed, and is small enough to gain by that."""
    fixed = weights_only(graph)
    nodes = [node for node in graph.nodes if node not in fixed and node.op != "output"]
    tensors = list(filter(is_tensor, nodes))
    if not all(spec(node).static and spec(node).device.type == "cpu" for node in tensors):
        return False
    copied = sum(spec(node).nbytes for node in tensors if node.op == "placeholder")
    return (
        all(map(_is_repeatable, nodes))
        and all(spec(node).nbytes <= LARGEST_BYTES for node in tensors if not is_view(node))
        and copied <= _INPUT_BYTES_A_NODE * len(nodes)
    )


def allow_replay(graph: Graph) -> int:
    """Mark a lowered graph if it would gain. Kernels and views do, and torch's other operators lose a little."""
    fixed = weights_only(graph)
    nodes = [node for node in graph.nodes if node.op == "call_function" and node not in fixed]
    kernels = list(filter(_is_kernel, nodes))
    free = sum(is_view(node) or node.target is operator.getitem for node in nodes)
    if not kernels or 4 * len(kernels) + 2 * free < len(nodes):
        return 0
    kernels[0].meta[_ALLOWED] = True
    return 1


def suits_replay(graph: Graph) -> bool:
    """Tell whether a marked graph, now folded, is still brief and remakes no weights."""
    if not any(_ALLOWED in node.meta for node in graph.nodes):
        return False
    return not any(is_computed(node) for node in weights_only(graph) if is_tensor(node)) and is_brief(graph)


def calls_engines(graph: Graph) -> bool:
    return any(hasattr(node.target, "engine") for node in graph.nodes)


def _is_kernel(node: Node) -> bool:
    return getattr(node.target, "__module__", "").startswith(_KERNELS)


def _is_called_whole(target: Any) -> bool:
    """Tell a guard, or the engine of a loop's step. A replay calls them as they are."""
    return target is guard or hasattr(target, "engine")


def _is_repeatable(node: Node) -> bool:
    if node.op == "placeholder":
        return source(node) != "size"
    is_aten = hasattr(node.target, "overloadpacket") and not is_foreign(node) and not has_effect(node)
    return is_aten or node.target is operator.getitem or _is_kernel(node) or _is_called_whole(node.target)


class Replayed:
    """An engine. While one thread replays it, others run the plain one."""

    def __init__(self, plain: Engine, function: Function, job: Job) -> None:
        """`plain` runs `function` on the job's constants."""
        self._plain, self._constants = plain, list(job.constants.values())
        self._function, self._bind = function, partial(bind_constants, graph=job.graph, constants=job.constants)
        self._lock, self._calls = threading.Lock(), 0
        self._tape: _Tape | None = None
        self._conditions: Any = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if spots.are_wanted() or not self._lock.acquire(blocking=False):
            return self._plain(*inputs)
        try:
            # A weight can move and keep its values, as in `share_memory_`.
            conditions = torch.get_num_threads(), *map(storage_address, self._constants)
            if conditions != self._conditions:
                self._conditions, self._tape, self._calls = conditions, None, 0
            if self._tape and self._tape.is_checked:
                return self._tape.replay(inputs)
            results = self._prepare(inputs)
            self._calls += 1
            return results
        finally:
            self._lock.release()

    def _prepare(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """One call records, and the next compares the replay with the plain engine, bit for bit."""
        if self._calls == PLAIN_CALLS:
            tape = _Tape()
            results = tape.record(self._bind(with_callees(self._function, tape.callee)), inputs)
            self._tape = tape if tape.is_whole else None
            return results
        results = self._plain(*inputs)
        if self._tape and not self._tape.check(inputs, results):
            logging.getLogger("stepfold").warning("A replay differs from its engine, which goes on without it.")
            self._tape = None
        return results


class _Tape(TorchDispatchMode):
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

    def record(self, engine: Engine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        placed = [self._place(item).copy_(item) for item in inputs]
        with launch.recorded(self._events), self:
            outputs = engine(*placed)
        self._inputs, self._outputs = self._twinned(placed), self._twinned(list(outputs))
        for are_launches, events in groupby(self._events, lambda event: type(event) is Launch):
            run = list(events)
            self._steps += [_Launches(run)] if are_launches else run
        return [item.clone() for item in outputs]

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for place, item in zip(self._inputs, inputs, strict=True):
            place.copy_(item)
        for step in self._steps:
            step()
        return [item.clone() for item in self._outputs]

    def check(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        """Replay on spoilt memory, where anything that the tape has missed would show."""
        for block, _ in self._blocks:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(block).fill_(0xFF)
        self.is_checked = list(map(digest, self.replay(inputs))) == list(map(digest, expected))
        return self.is_checked

    def callee(self, target: Any) -> Any:
        def whole(*args: Any) -> Any:
            with _disable_current_modes(), launch.recorded(None):
                return self._keep(partial(target, *self._twinned(args)), target(*args))

        return whole if _is_called_whole(target) else target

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
        call = partial(op, *self._twinned(args), **self._twinned(kwargs or {}))
        if not schema(op).is_mutable:
            return self._keep(call, result)
        self._events.append(call)
        return result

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
