"""Runs every stage of a model from exported files: one static graph for each signature that it is called with.

The files are fp32 whatever the race's type, since these runtimes choose their own precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from benchmarks import cache, machine
from benchmarks.contenders.eager import warm_up
from benchmarks.workloads import Workload

Engine = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
ONNX_FILE = "model.onnx"


@dataclass(frozen=True)
class Runtime:
    """Runtimes of one `format` share their files."""

    format: str
    export: Callable[["FlatStage", list[Tensor], Path], None]
    load: Callable[[Path], Engine]


class Template:
    """A nest of values in which the tensors can be replaced."""

    def __init__(self, nest: Any) -> None:
        self.leaves, self.structure = tree_flatten(nest)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)

    def signature(self) -> tuple[Any, ...]:
        """All that a graph freezes. `vae.decode` is given a generator, and ignores it."""
        leaves = [leaf for leaf in self.leaves if not isinstance(leaf, torch.Generator)]
        return self.structure, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


class FlatStage(nn.Module):
    """One call of a stage, with only tensors going in and out."""

    def __init__(self, module: nn.Module, original: Callable[..., Any], arguments: Template) -> None:
        super().__init__()
        self.module, self.original, self.arguments = module, original, arguments
        self.training = False

    def call(self, tensors: Sequence[Tensor]) -> Template:
        args, kwargs = self.arguments.fill(tensors)
        return Template(self.original(*args, **kwargs))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(tensors).tensors)


class ExportedStage:
    """Stands in for a stage's method."""

    def __init__(self, module: nn.Module, method: str, runtime: Runtime, folder: Path) -> None:
        self.module, self.original, self.runtime, self.folder = module, getattr(module, method), runtime, folder
        self.engines: dict[tuple[Any, ...], tuple[Engine, Template]] = {}
        self.reused = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Template((args, kwargs))
        signature = arguments.signature()
        if signature not in self.engines:
            self.engines[signature] = self._build(arguments)
        engine, result = self.engines[signature]
        outputs = engine([_widened(tensor).contiguous().numpy() for tensor in arguments.tensors])
        pairs = zip(outputs, result.tensors, strict=True)
        return result.fill([torch.from_numpy(array).reshape(like.shape).to(like.dtype) for array, like in pairs])

    def _build(self, arguments: Template) -> tuple[Engine, Template]:
        stage = FlatStage(self.module, self.original, arguments)
        folder = self.folder / cache.digest(arguments.signature())
        with torch.inference_mode(False), torch.no_grad():
            # Export would merge two arguments that are one tensor.
            inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in arguments.tensors]
            result = stage.call(inputs)
            self.reused += not cache.write_once(folder, partial(self._export, stage, inputs))
        machine.release_memory()
        return self.runtime.load(folder), result

    def _export(self, stage: FlatStage, inputs: list[Tensor], folder: Path) -> None:
        dtype = next(stage.parameters(), torch.empty(0)).dtype
        self.runtime.export(stage.float(), list(map(_widened, inputs)), folder)
        stage.to(dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def run_on(runtime: Runtime, workload: Workload, model: Any) -> dict[str, Any]:
    """Put every stage of `model` on `runtime`, and warm it up."""
    if workload.settings.device != "cpu":
        raise ValueError("this peer races only on the CPU")
    folder = cache.folder_for(workload) / runtime.format
    stages = []
    for name, module, method in workload.stages(model):
        stages.append(ExportedStage(module, method, runtime, folder / name))
        setattr(module, method, stages[-1])
    warm_up(workload, model)
    return {"precision": "float32"} | ({"note": "export reused"} if any(stage.reused for stage in stages) else {})


def export_onnx(stage: FlatStage, inputs: list[Tensor], folder: Path) -> None:
    """Export with torch's defaults. The weights go in a file of their own, since ONNX holds at most 2 GB."""
    names = [f"input_{index}" for index in range(len(inputs))]
    # Captured apart: under `is_in_onnx_export()` Cosmos makes its shapes depend on data.
    program = torch.export.export(stage, tuple(inputs))
    torch.onnx.export(program, f=folder / ONNX_FILE, input_names=names, external_data=True, verbose=False)


def input_position(name: str) -> int:
    """Return the argument that an ONNX input stands for. A runtime may drop the unused ones."""
    return int(name.removeprefix("input_"))
