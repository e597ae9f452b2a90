"""The `inductor` backend: torch.compile's code generator. The weights stay inputs, shared with torch."""

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import CompiledArtifact, cpp_builder, exc, standalone_compile
from torch.fx import Graph
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepfold.backends.base import Engine, Job, bind_constants
from stepfold.backends.cuda.graphs import on_gpu
from stepfold.backends.reexport import to_program
from stepfold.backends.tracing import tracing
from stepfold.base.machine import describe
from stepfold.base.options import Runtime
from stepfold.base.tensors import text_digest
from stepfold.base.timing import race
from stepfold.errors import UnavailableError, require
from stepfold.graph import aten, placeholders, spec
from stepfold.graph.cost import flops
from stepfold.graph.serial import to_json
from stepfold.passes import Rewrites
from stepfold.passes.device import move_to_device
from stepfold.passes.segments import Function, Segment, block_starts, chain, cut

SIZES = "any"
COPIES_WEIGHTS = False

# Each compile has a fixed cost, which repeats of fewer operations than this do not win back.
LEAST_SAVING = 150
_FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Scope = Callable[[], AbstractContextManager[Any]]


def probe(device: torch.device, runtime: Runtime) -> str:
    if device.type != "cpu":
        require("triton")
    else:
        try:
            cpp_builder.get_cpp_compiler()
        except exc.InvalidCxxCompiler as error:
            raise UnavailableError("the inductor backend needs a C++ compiler; install g++, or set CXX") from error
    return f"torch {torch.__version__} on {describe(device)}"


def lower(graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
    if device.type == "cuda":
        rewrites.apply("move_to_device", move_to_device, graph, device)


def build(job: Job) -> bytes:
    """Compile each distinct block once."""
    sizes, archive = job.profile.usual, io.BytesIO()
    scope = _fastest_attention(job.graph, sizes) if job.device.type == "cuda" else contextlib.nullcontext
    with zipfile.ZipFile(archive, "w") as files, tempfile.TemporaryDirectory() as folder, scope():
        for key, segment in dict(_segments(job.graph)).items():
            module, path = to_program(segment.graph, sizes).graph_module, str(Path(folder, key))
            examples = [node.meta["val"] for node in placeholders(module.graph)]
            with tracing():
                standalone_compile(module, examples, dynamic_shapes="from_graph").save(path=path, format="binary")
            files.write(path, key)
    return archive.getvalue()


def load(job: Job, artifact: bytes) -> Engine:
    with zipfile.ZipFile(io.BytesIO(artifact)) as files, tempfile.TemporaryDirectory() as folder, tracing():
        compiled = {key: CompiledArtifact.load(path=files.extract(key, folder)) for key in files.namelist()}
    steps = [(_on_dense(compiled[key]), segment.reads, segment.gives) for key, segment in _segments(job.graph)]
    constants = {name: tensor.contiguous() for name, tensor in job.constants.items()}
    engine = bind_constants(chain(job.graph, placeholders(job.graph), steps), job.graph, constants)
    return on_gpu(engine, job) if job.device.type == "cuda" else engine


def _fastest_attention(graph: Graph, sizes: Mapping[str, int]) -> Scope:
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


def _segments(graph: Graph) -> list[tuple[str, Segment]]:
    return [(text_digest(to_json(item.graph)), item) for item in cut(graph, block_starts(graph, LEAST_SAVING))]


def _on_dense(compiled: Function) -> Function:
    """Compiled code assumes the strides that it was traced with."""

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        return compiled(*(tensor.contiguous() for tensor in tensors))

    return run
