"""Run an engine of torch operations as a CUDA graph: one for each set of shapes, all in their lane's pool."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepfold.backends.base import Engine, Job
from stepfold.cost import flops
from stepfold.graph import aten, has_effect, is_tensor, placeholders, source, spec
from stepfold.timing import race

MAX_GRAPHS = 8
_FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Scope = Callable[[], AbstractContextManager[Any]]


def on_gpu(engine: Engine, job: Job, scope: Scope = contextlib.nullcontext) -> Engine:
    """Wrap an engine whose graph has been through `move_to_device`. `scope` is entered while its kernels are chosen."""
    nodes = [node for node in placeholders(job.graph) if source(node) != "constant"]
    if job.runtime.cuda_graphs and _can_capture(job.graph):
        return _Graphed(engine, job, [source(node) == "value" for node in nodes], scope)
    devices = [spec(node).device for node in nodes]
    return lambda *inputs: engine(
        *(x.to(device, non_blocking=x.is_cpu) for x, device in zip(inputs, devices, strict=True))
    )


def fastest_attention(graph: Graph, sizes: Mapping[str, int]) -> Scope:
    """Race torch's attention kernels on the graph's largest attention. Which wins depends on the GPU and the shape."""
    nodes = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    if not nodes:
        return contextlib.nullcontext
    specs = [spec(item).at(sizes) for item in max(nodes, key=flops).args[:3]]
    tensors = [torch.zeros(item.shape, dtype=item.dtype, device=item.device) for item in specs]
    scopes = [partial(sdpa_kernel, order, set_priority=True) for order in (_FLASH_FIRST, _CUDNN_FIRST)]

    def attend(scope: Scope) -> None:
        with scope():
            for _ in range(10):
                aten.scaled_dot_product_attention(*tensors, enable_gqa=specs[0].shape[1] != specs[1].shape[1])

    flash, cudnn = race([partial(attend, scope) for scope in scopes], tensors)
    return scopes[cudnn < flash]


def _can_capture(graph: Graph) -> bool:
    """A replay cannot ask the host for anything: no values, no sizes that depend on data, no checks."""
    for node in graph.nodes:
        on_host = is_tensor(node) and (spec(node).device.type == "cpu" or None in spec(node).shape)
        if on_host or has_effect(node) or node.target in (aten.item.default, aten._local_scalar_dense.default):
            return False
    return True


@dataclass
class _Recording:
    graph: Any
    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    sources: list[Callable[[], Tensor | None]]  # the tensor last copied into each input


class _Graphed:
    provider = "CUDA graph"

    def __init__(self, engine: Engine, job: Job, immutable: list[bool], scope: Scope) -> None:
        self._engine, self._immutable, self._scope = engine, immutable, scope
        self._lane = job.runtime.lanes[job.device]
        self._recordings: OrderedDict[Hashable, _Recording | None] = OrderedDict()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        key = tuple(tensor.shape for tensor in inputs)
        with self._lane.turn():
            if key not in self._recordings:
                self._recordings[key] = self._record(inputs)
                if len(self._recordings) > MAX_GRAPHS:
                    self._recordings.popitem(last=False)
            self._recordings.move_to_end(key)
            recording = self._recordings[key]
            if recording is None:
                return self._engine(*(tensor.to(self._lane.device) for tensor in inputs))
            results = [torch.empty_like(tensor) for tensor in recording.outputs]
            with torch.cuda.stream(self._lane.stream):
                for i, tensor in enumerate(inputs):
                    # An earlier part's result never changes, so it is copied once rather than at each step.
                    if not (self._immutable[i] and recording.sources[i]() is tensor):
                        recording.inputs[i].copy_(tensor, non_blocking=True)
                        recording.sources[i] = weakref.ref(tensor)
                recording.graph.replay()
                # The next replay of any graph in the pool may overwrite the outputs.
                for result, output in zip(results, recording.outputs, strict=True):
                    result.copy_(output)
            return results

    def _record(self, inputs: Sequence[Tensor]) -> _Recording | None:
        lane = self._lane
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(lane.stream), self._scope():
            static = [tensor.to(lane.device, copy=True, memory_format=torch.contiguous_format) for tensor in inputs]
            self._engine(*static)  # Libraries choose kernels and allocate workspaces on a first run.
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, lane.pool.id, lane.stream, capture_error_mode="thread_local"):
                    outputs = self._engine(*static)
            except RuntimeError:  # Some kernel waits for the host, so this engine runs without a graph.
                self.provider = "CUDA"
                return None
        return _Recording(graph, static, outputs, [lambda: None] * len(inputs))
