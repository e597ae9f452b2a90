"""The last steps of an export: fold a graph's weights, save its model, and compare the file with the original."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from torch import Tensor
from torch.fx import Graph

from stepfold.backends import base
from stepfold.backends.complex_ports import RealPorts, has_complex_ports
from stepfold.backends.onnx_file import Data, write_model
from stepfold.backends.reexport import lower_for_gpu, lower_for_onnx
from stepfold.backends.trt.builder import Ranges, build_plan
from stepfold.base.accuracy import check
from stepfold.base.libraries import execution_device
from stepfold.engines.fold import Folded, Weight
from stepfold.errors import StageError
from stepfold.files.module import open_runner
from stepfold.graph import placeholders, source
from stepfold.passes import Rewrites
from stepfold.runtime.stage import Stage
from stepfold.weights.dense import Weights


class Writer:
    """Writes one file for a stage. `feeds` are an example by the file's names, and the original gave `expected`."""

    def __init__(self, stage: Stage, path: Path, feeds: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
        self._device, self._runtime = execution_device(stage.module), stage.options.runtime
        self._path, self._feeds, self._expected = path, feeds, expected
        self.is_plan = path.suffix == ".plan"
        for name in (name for name, tensor in (*feeds.items(), *expected.items()) if tensor.is_complex()):
            raise StageError(f"`{name}` is complex, and a file takes and gives only real tensors")

    def fold(self, graph: Graph, weights: Sequence[Tensor]) -> base.Folded:
        if self.is_plan:
            lower_for_gpu(graph, Rewrites())
        else:
            lower_for_onnx(graph, self._device, Rewrites())
        names = [str(node.target) for node in placeholders(graph) if source(node) == "weight"]
        read = Weights([weights[int(name.removeprefix("weight_"))] for name in names])
        folded = Folded(graph, dict(zip(names, map(Weight, read.tensors, read.digests), strict=True)), math.inf)
        return RealPorts(folded) if has_complex_ports(folded) else folded

    def save(
        self, model: onnx.ModelProto, constants: Mapping[str, Tensor], ranges: Ranges, shared: Data | None = None
    ) -> list[str]:
        """Return the names of the outputs."""
        if self.is_plan:
            with tempfile.TemporaryDirectory() as folder:
                write_model(model, constants, graph_file := Path(folder, "model.onnx"))
                self._path.write_bytes(build_plan(graph_file, ranges, (), self._device, self._runtime))
        else:
            write_model(model, constants, self._path, shared)
        return [item.name for item in model.graph.output]

    def check(self, limit: float) -> None:
        if not self.is_plan or self._device.type == "cuda":  # TensorRT-RTX builds without a GPU, but cannot run.
            runner = open_runner(self._path, self._device, "auto", self._runtime)
            outputs = runner({port.name: self._feeds[port.name] for port in runner.inputs})
            check(outputs, list(self._expected.values()), limit)
