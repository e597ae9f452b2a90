"""Run an engine of torch operations as a CUDA graph: one for each set of shapes, all in their lane's pool."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.base import Engine, Job
from stepfold.backends.cuda.choice import remembering
from stepfold.backends.tracing import hiding_warnings
from stepfold.base import background, torch_private
from stepfold.base.lane import Lane
from stepfold.base.lru import LRU
from stepfold.base.machine import collector_paused, fork_safe_lock
from stepfold.errors import summarise
from stepfold.graph import aten, has_effect, is_sealed, is_tensor, placeholders, results, source, spec
from stepfold.graph.loans import Loan, borrowed
from stepfold.graph.lockstep import Each

MAX_GRAPHS = 8
# A graph keeps a copy of its inputs and results, which under a step cache can be every layer's.
_MAX_PASSED_BYTES = 2**29
_ON_HOST = (aten.item.default, aten._local_scalar_dense.default, Loan, borrowed)
# A capture starts by waiting for the whole device, which would break another that is under way.
_capturing = fork_safe_lock()
# The allocator goes on referring to a graph whose capture failed.
_abandoned: list[object] = []


def on_device(engine: Engine, job: Job) -> Engine:
    """Wrap an engine on the job's constants, whose graph has been through `move_to_device`."""
    devices = [spec(node).device for node in placeholders(job.graph) if source(node) != "constant"]
    device, store = job.device, job.runtime.store

    def direct(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.cuda.device(device), remembering(store):
            return engine(*map(_moved, inputs, devices))

    return direct


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) is Each:
        return Each([_moved(item, device) for item in value.values])
    return value.to(device, non_blocking=_is_staged(value))


def on_gpu(engine: Engine, job: Job) -> Engine:
    """Do the same, and replay the engine as a CUDA graph where that can be done."""
    direct = on_device(engine, job)
    passed = [node for node in placeholders(job.graph) if source(node) == "input"] + results(job.graph)
    is_light = sum(spec(node).nbytes for node in passed) <= _MAX_PASSED_BYTES
    return _Graphed(direct, job) if job.runtime.cuda_graphs and is_light and _can_capture(job.graph) else direct


def _is_staged(tensor: Tensor) -> bool:
    """Tell whether a copy from a tensor has read it by the time it returns, even without waiting for the GPU."""
    return tensor.is_cpu and not tensor.is_pinned()


def _can_capture(graph: Graph) -> bool:
    """A replay cannot ask the host for anything: no values, no sizes that depend on data, no checks, no loans."""
    for node in graph.nodes:
        on_host = is_tensor(node) and (spec(node).device.type == "cpu" or None in spec(node).shape)
        if on_host or is_sealed(node) or has_effect(node) or node.target in _ON_HOST:
            return False
    return True


@dataclass
class _Recording:
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    sources: list[Callable[[], Tensor | None]]  # the earlier part's result that each input holds


class _Graphed:
    provider = "CUDA graph"

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine, self._lane = engine, job.runtime.lanes[job.device]
        self._immutable = [name.startswith("value") for name in job.inputs]
        self._constants = list(job.constants.values())
        self._addresses: list[int] = []
        # False stands for shapes that cannot be recorded.
        self._recordings: LRU[Hashable, _Recording | Literal[False]] = LRU(MAX_GRAPHS)
        # Shapes that have run beside a control loop, whose next two calls share the rest of a recording's work.
        self._rehearsed: dict[Hashable, list[Tensor] | None] = {}  # After the first: its results, if it did not wait.

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if background.is_worker():  # During a capture, other threads could neither draw nor wait for the device.
            self._rehearsed[_shapes(inputs)] = None
            return self._engine(*inputs)
        with self._lane.lock:
            if self._rehearsed and self._rehearsed.get(_shapes(inputs), True) is None:
                return self._probe(inputs)
            recording = self._recording(inputs)
            if recording is None:
                return self._engine(*inputs)
            self._lane.follow()
            self._fill(recording, inputs)
            recording.graph.replay()
            # The next replay overwrites the outputs.
            results = list(map(torch.empty_like, recording.outputs))
            _copy(results, recording.outputs)
            return results

    def _recording(self, inputs: Sequence[Tensor]) -> _Recording | None:
        # A graph holds addresses. Offloading brings the same weights back to other ones.
        addresses = list(map(torch_private.storage_address, self._constants))
        if addresses != self._addresses:
            self._recordings.clear()
            self._addresses = addresses
        key = _shapes(inputs)
        if (recording := self._recordings.get(key)) is None:
            recording = self._recordings.put(key, self._record(inputs) or False)
        return recording or None

    def _fill(self, recording: _Recording, inputs: Sequence[Tensor]) -> None:
        targets, values, sources = [], [], recording.sources.copy()
        for i, tensor in enumerate(inputs):
            if self._immutable[i]:  # An earlier part's result never changes, so it is copied once.
                if recording.sources[i]() is not tensor:
                    # The source goes on record only after the copy, in case of an interrupt.
                    recording.sources[i], sources[i] = lambda: None, weakref.ref(tensor)
                    targets.append(recording.inputs[i])
                    values.append(tensor)
            else:
                recording.inputs[i].copy_(tensor, non_blocking=_is_staged(tensor))
        _copy(targets, values)
        recording.sources = sources

    def _probe(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Answer without a graph, and find out meanwhile whether there can be one."""
        lane, results = self._lane, list[Tensor]()
        with _capturing, lane.turn(), torch.cuda.stream(lane.stream):
            moved = [tensor.to(lane.device) for tensor in inputs]
            waits = _waits(lambda: results.extend(self._engine(*moved)))
        self._rehearsed[_shapes(inputs)] = [] if waits else results
        return [tensor.clone() for tensor in results]

    def _record(self, inputs: Sequence[Tensor]) -> _Recording | None:
        lane = self._lane
        with _capturing, lane.turn(), torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(lane.stream):
            static = [tensor.to(lane.device, copy=True) for tensor in inputs]
            run = partial(self._engine, *static)
            # Kernels are compiled and chosen, and workspaces allocated, on a first run.
            probed = self._rehearsed.pop(_shapes(inputs), None)
            outputs = list(map(torch.empty_like, probed or run()))
            graph = None if not probed and _waits(run) else _capture(lambda: _copy(outputs, run()), lane)
        if graph is None:
            self.provider = "CUDA"
            return None
        return _Recording(graph, static, outputs, [lambda: None] * len(inputs))


def _shapes(inputs: Sequence[Tensor]) -> Hashable:
    return tuple(map(Tensor.size, inputs))


def _waits(run: Callable[[], object]) -> bool:
    """Tell whether some kernel makes the host wait. A capture would fail, and torch does not clean up after that."""
    mode, caller, waiting = torch.cuda.get_sync_debug_mode(), threading.get_ident(), set[int]()

    def is_ours(text: str) -> bool:
        if "called a synchronizing" not in text:
            return threading.get_ident() == caller
        waiting.add(threading.get_ident())
        return (
            threading.get_ident() == caller or not mode
        )  # The switch is global, and other threads did not ask for it.

    with hiding_warnings(is_ours):
        try:
            torch.cuda.set_sync_debug_mode("warn")
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if caller in waiting:
        logging.getLogger("stepfold").info("A kernel makes the host wait, so its engine runs without a CUDA graph")
    return caller in waiting


def _capture(run: Callable[[], None], lane: Lane) -> "torch.cuda.CUDAGraph | None":
    graph, sibling = torch.cuda.CUDAGraph(), next(iter(lane.graphs), None)
    pool = sibling.pool() if sibling else None
    # Destroying any graph can free its stream's cuBLAS workspace. So each capture makes its own, inside the pool.
    torch_private.clear_cublas_workspaces()
    try:
        # Freeing another graph is not allowed during a capture.
        with collector_paused(), torch.cuda.graph(graph, pool, lane.stream, capture_error_mode="thread_local"):
            run()
    except RuntimeError as error:
        logging.getLogger("stepfold").info("An engine runs without a CUDA graph: %s", summarise(error))
        _abandoned.append(graph)
        lane.graphs.clear()
        # The default generator refuses to draw until it has seen a capture end.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, lane.stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=lane.device)
        return None
    finally:
        torch_private.clear_cublas_workspaces()
    lane.graphs.add(graph)
    return graph


def _copy(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(values[0])
    elif targets:
        torch._foreach_copy_(list(targets), list(values))
