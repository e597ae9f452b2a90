"""Run an engine of torch operations as a CUDA graph: one for each set of shapes, all in their lane's pool."""

import gc
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.base import Engine, Job
from stepfold.backends.cuda.choice import remembering
from stepfold.base.lane import Lane
from stepfold.base.tensors import storage_address
from stepfold.graph import aten, has_effect, is_tensor, placeholders, source, spec

MAX_GRAPHS = 8
# A capture starts by waiting for the whole device, which would break another that is under way.
_capturing = threading.Lock()
# The allocator goes on referring to a graph whose capture failed.
_abandoned: list[object] = []


def on_gpu(engine: Engine, job: Job) -> Engine:
    """Wrap an engine on the job's constants, whose graph has been through `move_to_device`."""
    devices = [spec(node).device for node in placeholders(job.graph) if source(node) != "constant"]
    device, store = job.device, job.runtime.store

    def direct(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.cuda.device(device), remembering(store):
            return engine(*(x.to(place, non_blocking=_is_staged(x)) for x, place in zip(inputs, devices, strict=True)))

    return _Graphed(direct, job) if job.runtime.cuda_graphs and _can_capture(job.graph) else direct


def _is_staged(tensor: Tensor) -> bool:
    """Tell whether a copy from a tensor has read it by the time it returns, even without waiting for the GPU."""
    return tensor.is_cpu and not tensor.is_pinned()


def _can_capture(graph: Graph) -> bool:
    """A replay cannot ask the host for anything: no values, no sizes that depend on data, no checks."""
    for node in graph.nodes:
        on_host = is_tensor(node) and (spec(node).device.type == "cpu" or None in spec(node).shape)
        if on_host or has_effect(node) or node.target in (aten.item.default, aten._local_scalar_dense.default):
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
        self._recordings: OrderedDict[Hashable, _Recording | None] = OrderedDict()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with self._lane.lock:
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
        addresses = list(map(storage_address, self._constants))
        if addresses != self._addresses:
            self._addresses = addresses
            self._recordings.clear()
        key = tuple(map(Tensor.size, inputs))
        if key not in self._recordings:
            self._recordings[key] = self._record(inputs)
            if len(self._recordings) > MAX_GRAPHS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key]

    def _fill(self, recording: _Recording, inputs: Sequence[Tensor]) -> None:
        targets, values = [], []
        for i, tensor in enumerate(inputs):
            if self._immutable[i]:  # An earlier part's result never changes, so it is copied once.
                if recording.sources[i]() is not tensor:
                    recording.sources[i] = weakref.ref(tensor)
                    targets.append(recording.inputs[i])
                    values.append(tensor)
            else:
                recording.inputs[i].copy_(tensor, non_blocking=_is_staged(tensor))
        _copy(targets, values)

    def _record(self, inputs: Sequence[Tensor]) -> _Recording | None:
        lane = self._lane
        with _capturing, lane.turn(), torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(lane.stream):
            static = [tensor.to(lane.device, copy=True) for tensor in inputs]
            run = partial(self._engine, *static)
            # Kernels are compiled and chosen, and workspaces allocated, on a first run.
            outputs = list(map(torch.empty_like, run()))
            graph = None if _waits(run) else _capture(lambda: _copy(outputs, run()), lane)
        if graph is None:
            self.provider = "CUDA"
            return None
        return _Recording(graph, static, outputs, [lambda: None] * len(inputs))


def _waits(run: Callable[[], object]) -> bool:
    """Tell whether some kernel makes the host wait. A capture would fail, and torch does not clean up after that."""
    mode, messages = torch.cuda.get_sync_debug_mode(), list[tuple[int, str]]()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: messages.append((threading.get_ident(), str(message)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any(thread == threading.get_ident() and "called a synchronizing" in text for thread, text in messages)


def _capture(run: Callable[[], None], lane: Lane) -> "torch.cuda.CUDAGraph | None":
    graph, sibling, collecting = torch.cuda.CUDAGraph(), next(iter(lane.graphs), None), gc.isenabled()
    pool = sibling.pool() if sibling else None
    gc.disable()  # Freeing another graph is not allowed during a capture.
    try:
        with torch.cuda.graph(graph, pool, lane.stream, capture_error_mode="thread_local"):
            run()
    except RuntimeError:
        _abandoned.append(graph)
        lane.graphs.clear()
        # The default generator refuses to draw until it has seen a capture end.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, lane.stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=lane.device)
        return None
    finally:
        if collecting:
            gc.enable()
    lane.graphs.add(graph)
    return graph


def _copy(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(values[0])
    elif targets:
        torch._foreach_copy_(list(targets), list(values))
