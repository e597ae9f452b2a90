"""The `inductor` backend: torch.compile's code generator. The weights stay inputs, shared with torch."""

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor import CompiledArtifact, cpp_builder, exc, standalone_compile
from torch.fx import Graph

from stepfold.backends.base import Engine, Job, bind_constants
from stepfold.backends.cuda_graph import fastest_attention, on_gpu
from stepfold.backends.reexport import to_program
from stepfold.errors import UnavailableError, require
from stepfold.exporting import tracing
from stepfold.graph import placeholders
from stepfold.graph_json import to_json
from stepfold.machine import describe
from stepfold.options import Runtime
from stepfold.passes import Rewrites
from stepfold.passes.device import move_to_device
from stepfold.passes.segments import Function, Segment, block_starts, chain, cut
from stepfold.tensors import text_digest

SIZES = "any"
COPIES_WEIGHTS = False

# Each compile has a fixed cost, which repeats of fewer operations than this do not win back.
LEAST_SAVING = 150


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
    scope = fastest_attention(job.graph, sizes) if job.device.type == "cuda" else contextlib.nullcontext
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


def _segments(graph: Graph) -> list[tuple[str, Segment]]:
    return [(text_digest(to_json(item.graph)), item) for item in cut(graph, block_starts(graph, LEAST_SAVING))]


def _on_dense(compiled: Function) -> Function:
    """Compiled code assumes the strides that it was traced with."""

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        return compiled(*(tensor.contiguous() for tensor in tensors))

    return run
