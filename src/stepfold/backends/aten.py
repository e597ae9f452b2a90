"""The `torch` backend: the rewritten graph as a flat function, on stepfold's kernels; on a GPU, as a CUDA graph."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends import cuda
from stepfold.backends.base import Engine, Job, bind_constants
from stepfold.backends.cpu import kernels, spots
from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.lowering import lower_to_kernels
from stepfold.backends.cpu.lowering.halves import widen_halves
from stepfold.backends.cpu.replay.choice import suits_replay
from stepfold.backends.cpu.replay.engine import Replayed
from stepfold.backends.cuda.graphs import on_device, on_gpu
from stepfold.base.options import Runtime
from stepfold.base.torch_private import has_storage
from stepfold.graph.function import to_function, with_callees
from stepfold.graph.lockstep import in_lockstep
from stepfold.passes import Rewrites
from stepfold.passes.device import channels_last, is_on, move_to_device
from stepfold.passes.loans import schedule_loans
from stepfold.passes.products import use_bitsandbytes
from stepfold.passes.projections import fuse_projections

SIZES = "exact"
COPIES_WEIGHTS = False

build = None


def probe(device: torch.device, runtime: Runtime) -> str:
    return str(torch.__version__)


def lower(graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
    if device.type == "cuda":
        rewrites.apply("move_to_device", move_to_device, graph, device)
        triton = "triton" not in rewrites.skip and is_on(graph, device)
        if triton and cuda.supported(device):
            from stepfold.backends.cuda.lowering import lower_to_triton

            lower_to_triton(graph, rewrites)
        else:
            rewrites.apply("fuse_projections", fuse_projections, graph, rewrites.budget // 2, math.inf)
            rewrites.apply("convolution", channels_last, graph)
            if triton and cuda.supported(device, cuda.TURING):
                from stepfold.backends.cuda.layers import lower_packed

                rewrites.apply("linear", lower_packed, graph, False)
        rewrites.apply("bitsandbytes", use_bitsandbytes, graph)
    elif device.type == "cpu":
        widen_halves(graph, rewrites)
        if kernels.supported():
            lower_to_kernels(graph, rewrites)


def load(job: Job, artifact: bytes) -> Engine:
    """The engine has an attribute `in_lockstep`, another engine that takes several values for an input."""
    constants = job.constants
    # Whoever keeps weights packed is short of memory.
    generous = job.copy and not any("packing" in node.kwargs for node in job.graph.nodes)
    schedule_loans(job.graph)
    function = to_function(job.graph)

    def checked_if_wanted(*values: Tensor) -> Sequence[Tensor]:
        return (with_callees(function, spots.checked) if spots.are_wanted() else function)(*values)

    def on_cpu(run: Engine, *inputs: Tensor) -> Sequence[Tensor]:
        try:
            return run(*inputs)
        finally:
            buffers.trim(generous)

    together = bind_constants(lambda *values: in_lockstep(function)(*values), job.graph, constants)
    engine: Any
    if job.device.type == "cuda":
        engine = on_gpu(bind_constants(function, job.graph, constants), job)
        engine.in_lockstep = on_device(together, job)
    else:
        engine = partial(on_cpu, bind_constants(checked_if_wanted, job.graph, constants))
        if suits_replay(job.graph) and all(map(has_storage, constants.values())):  # oneDNN hides int8 weights.
            engine = Replayed(engine, function, job)
        engine.in_lockstep = partial(on_cpu, together)
    return engine
