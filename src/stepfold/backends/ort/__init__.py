"""The `onnxruntime` backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from stepfold.backends.base import Engine, Job
from stepfold.backends.onnx_file import INLINE_BYTES, make_initializers
from stepfold.backends.onnx_reading import Linked
from stepfold.backends.ort.attention import fuse_attention
from stepfold.backends.ort.bindings import library
from stepfold.backends.ort.providers import CPU, CUDA, candidates
from stepfold.backends.ort.runner import ArrayRunner, OrtRunner, session_options
from stepfold.backends.reexport import lower_for_onnx, onnx_versions, to_onnx
from stepfold.base.options import Runtime
from stepfold.base.tensors import memory
from stepfold.graph import duplicate, is_tensor, results, spec

SIZES = "any"
COPIES_WEIGHTS = True

lower = lower_for_onnx


def probe(device: torch.device, runtime: Runtime) -> str:
    return onnx_versions() + " with its own operators" * _takes_own_operators(device, runtime)


def build(job: Job) -> bytes:
    graph = duplicate(job.graph)
    if _takes_own_operators(job.device, job.runtime):
        fuse_attention(graph)
    return to_onnx(graph, job.profile.usual)


def load(job: Job, artifact: bytes) -> Engine:
    return _Engine(job, artifact)


def open_file(path: Path, device: torch.device, runtime: Runtime, linked: Linked | None = None) -> OrtRunner:
    # A model's weights may be in any of the files beside it.
    identity = sorted(
        (item.name, item.stat().st_size, item.stat().st_mtime_ns) for item in path.parent.iterdir() if item.is_file()
    )
    options = session_options()
    _alive = _lend(linked.model, linked.constants, options) if linked else None
    return ArrayRunner(linked.model.SerializeToString() if linked else path, options, device, runtime, (path, identity))


def _lend(model: onnx.ModelProto, constants: Mapping[str, Tensor], options: Any) -> object:
    """Turn inputs into weights that a session copies from memory. Return what must stay alive until it has."""
    from_array = library().OrtValue.ortvalue_from_numpy_with_onnx_type
    external, values = list(make_initializers(model, constants, INLINE_BYTES)), []
    for entry, tensor in external:
        entry.external_data.add(key="location", value="memory")
        array = np.frombuffer(memory(tensor), f"u{tensor.itemsize}").reshape(tensor.shape)
        values.append(from_array(array, entry.data_type))
    options.add_external_initializers([entry.name for entry, _ in external], values)
    return external, values


def _takes_own_operators(device: torch.device, runtime: Runtime) -> bool:
    """Any other provider would have its graph cut at each operator from outside ONNX. TensorRT does its own fusing."""
    return candidates(device, runtime)[0][0] in (CPU, CUDA)


class _Engine:
    def __init__(self, job: Job, artifact: bytes) -> None:
        model, options = onnx.load_from_string(artifact), session_options()
        _alive = _lend(model, job.constants if job.copy else {}, options)

        specs = [spec(node) for node in job.graph.nodes if is_tensor(node)]
        # Without this, the provider computes in fp32 whatever the graph's types.
        types = {"fp16": torch.float16, "bf16": torch.bfloat16}
        tensorrt = {f"trt_{name}_enable": str(any(s.dtype is dtype for s in specs)) for name, dtype in types.items()}
        identity = artifact, job.folded.identity, tensorrt
        static = all(item.static for item in specs)
        self._runner = OrtRunner(
            model.SerializeToString(), options, job.device, job.runtime, identity, tensorrt=tensorrt, static=static
        )
        self._runner.share({} if job.copy else job.constants)
        self._names, self._devices = job.inputs, [spec(node).device for node in results(job.graph)]
        self.provider = self._runner.provider

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs = self._runner(dict(zip(self._names, inputs, strict=True)))
        return [tensor.to(device) for tensor, device in zip(outputs, self._devices, strict=True)]
