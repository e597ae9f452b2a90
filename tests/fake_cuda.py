"""Streams and CUDA graphs on the CPU, strict enough to show a missing wait or a reused buffer."""

import contextlib
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepfold.base import lane, torch_private


class Stream:
    """Work queued here runs only when something waits for it."""

    handles = itertools.count(1)
    by_handle = {}  # noqa: RUF012

    def __init__(self, device=None):
        self.cuda_stream, self.queue, self.ordered = next(self.handles), [], False
        self.by_handle[self.cuda_stream] = self

    def wait_stream(self, other):
        other.synchronize()
        self.ordered, other.ordered = True, False

    def enqueue(self, work):
        assert self.ordered, "work was queued without waiting for the caller's stream"
        self.queue.append(work)

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


class CUDAGraph(TorchDispatchMode):
    """Replays the operations that it saw, on the very tensors that it saw."""

    # cuBLAS has a workspace after any work on the stream, and destroying a graph frees that, whoever else uses it.
    workspace = None  # the kind of work that made it

    def __init__(self):
        super().__init__()
        self.operations = []

    def __enter__(self):
        assert CUDAGraph.workspace != "eager", "the graph would use a workspace that is not its own"
        CUDAGraph.workspace = "capture"
        return super().__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masked = function is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype is torch.bool for i in args[1]
        )
        if masked or function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.operations.append((function, args, kwargs or {}, function(*args, **kwargs or {})))
        return self.operations[-1][-1]

    def pool(self):
        return 0, 1

    def replay(self):
        for function, args, kwargs, outputs in self.operations:
            if not function.is_view:
                for old, new in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                    if old is not None:
                        old.copy_(new)


def _on_stream(stream):
    assert CUDAGraph.workspace != "capture", "work outside a graph would use a workspace in the graph's pool"
    CUDAGraph.workspace = "eager"
    return contextlib.nullcontext()


def install(monkeypatch):
    caller = Stream()
    replacements = {
        "Stream": Stream,
        "current_stream": lambda device=None: caller,
        "device": lambda device: contextlib.nullcontext(),
        "stream": _on_stream,
        "CUDAGraph": CUDAGraph,
        "graph": lambda graph, pool, stream, capture_error_mode: graph,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
        "get_device_name": lambda device: "stand-in",
        "get_device_capability": lambda device: (9, 0),
    }
    for name, value in replacements.items():
        assert hasattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch_private, "clear_cublas_workspaces", lambda: setattr(CUDAGraph, "workspace", None))
    monkeypatch.setattr(CUDAGraph, "workspace", None)
    monkeypatch.setattr(lane, "require_gpu", lambda device, user: torch.device("cpu"))
