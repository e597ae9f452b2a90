"""The `tensorrt` backend. Plans are built without their weights, and refitted as they load."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.base import Engine, Job
from stepfold.backends.onnx_file import write_model
from stepfold.backends.reexport import lower_for_gpu, onnx_versions, shape_ranges, to_onnx
from stepfold.backends.trt.bindings import library
from stepfold.backends.trt.builder import build_plan
from stepfold.backends.trt.runner import TrtRunner
from stepfold.base import lane, machine
from stepfold.base.options import Runtime
from stepfold.graph import results, spec
from stepfold.passes import Rewrites

SIZES = "bounded"
COPIES_WEIGHTS = True


def probe(device: torch.device, runtime: Runtime) -> str:
    version = library().version
    gpu = machine.describe(lane.require_gpu(device, "the tensorrt backend"))
    plugins = [(path.name, path.stat().st_mtime_ns) for path in runtime.plugins]
    settings = runtime.workspace_bytes, plugins, machine.tf32_products()
    return f"{version} on {gpu}, {onnx_versions()}, {settings}"


def lower(graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
    lower_for_gpu(graph, rewrites)


def build(job: Job) -> bytes:
    weights = _refitted(job)
    with tempfile.TemporaryDirectory() as folder, job.runtime.lanes[job.device].turn():
        path = Path(folder, "model.onnx")
        write_model(onnx.load_from_string(to_onnx(job.graph, job.profile.usual)), weights, path)
        return build_plan(path, shape_ranges(job.graph, job.profile), weights, job.device, job.runtime)


def load(job: Job, artifact: bytes) -> Engine:
    return _Engine(job, artifact)


def open_file(path: Path, device: torch.device, runtime: Runtime) -> TrtRunner:
    return TrtRunner(path.read_bytes(), device, runtime, {})


def _refitted(job: Job) -> Mapping[str, Tensor]:
    """Return the constants that the engine copies, if there is memory for that. The rest stay inputs, read in place.

    TensorRT would fold single numbers and other types in for good.
    """
    kinds = (torch.float32, torch.float16, torch.bfloat16) if job.copy else ()
    return {name: tensor for name, tensor in job.constants.items() if tensor.dtype in kinds and tensor.numel() > 1}


class _Engine:
    def __init__(self, job: Job, artifact: bytes) -> None:
        weights = _refitted(job)
        self._runner = TrtRunner(artifact, job.device, job.runtime, weights)
        self._bound = {name: tensor.to(job.device) for name, tensor in job.constants.items() if name not in weights}
        self._names, self._results = job.inputs, [spec(node) for node in results(job.graph)]
        self.provider = self._runner.provider

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs = self._runner(self._bound | dict(zip(self._names, inputs, strict=True)))
        named = {port.name: tensor for port, tensor in zip(self._runner.outputs, outputs, strict=True)}
        return [named[f"result_{i}"].to(like.device, like.dtype) for i, like in enumerate(self._results)]
