"""Write each called stage as one ordinary file, with its weights."""

import contextlib
import inspect
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.formats import probe_format
from stepfold.backends.onnx_file import write_model
from stepfold.backends.profiles import Profile
from stepfold.backends.reexport import lower_for_gpu, lower_for_onnx, shape_ranges, to_onnx
from stepfold.backends.trt.builder import build_plan
from stepfold.base.accuracy import check, limit_for
from stepfold.base.calls import Call, Result, copy_call
from stepfold.base.libraries import execution_device, is_managed
from stepfold.base.progress import announce
from stepfold.engines.fold import Folded, Weight
from stepfold.errors import StageError, StepfoldError, UsageError, summarise
from stepfold.files import manifest
from stepfold.files.exportable import Example, run_example
from stepfold.files.module import open_runner
from stepfold.files.naming import argument_leaves, result_names
from stepfold.files.trace import Trace, trace
from stepfold.graph import (
    Spec,
    add_placeholder,
    aten,
    emit,
    extract,
    has_effect,
    is_tensor,
    placeholders,
    results,
    source,
    spec,
    substitute,
)
from stepfold.graph.expr import names as names_in
from stepfold.passes import Rewrites
from stepfold.passes.portable import rewrite
from stepfold.runtime import install
from stepfold.runtime.run import number_tensor
from stepfold.runtime.stage import Stage, standing_aside
from stepfold.weights.dense import Weights

SUFFIXES = {"onnx": ".onnx", "tensorrt": ".plan"}


def export_stages(target: Any, directory: Path, format: str, dynamic: bool) -> list[Path]:
    if format not in SUFFIXES:
        raise UsageError(f"there is no format {format!r}; choose from {', '.join(SUFFIXES)}")
    called = {name: stage for name, stage in install.stages(target) if stage.router and not stage.is_loop}
    if not called:
        raise UsageError("no stage has been called; accelerate the model and run one request before exporting it")
    for stage in called.values():
        probe_format(format, execution_device(stage.module), stage.options.runtime)
    paths = {module: path for path, module in install.modules(target)}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Nothing in the folder is touched until every file has been written and checked.
        with tempfile.TemporaryDirectory(prefix=".stepfold-", dir=directory) as staging:
            entries = {}
            for name, stage in called.items():
                with announce(f"{name}: exporting", stage.options.progress):
                    path = Path(staging, name.replace(os.sep, "_") + SUFFIXES[format])
                    entries[name] = _export(stage, paths[stage.module], path, dynamic)
            manifest.write(Path(staging), entries)
            for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == manifest.NAME):
                path.replace(directory / path.name)
    except OSError as error:
        raise UsageError(
            f"cannot write to {directory} ({error.strerror}); choose another folder, or make room"
        ) from error
    return [directory / entry.file for entry in entries.values()]


def _export(stage: Stage, module_path: str, path: Path, dynamic: bool) -> manifest.Entry:
    assert stage.router
    try:
        with stage.router.lock, standing_aside(), torch.no_grad():
            return _write_stage(stage, module_path, path, dynamic)
    except OSError:
        raise
    except Exception as error:  # Exporters raise what they like.
        raise StageError(f"{stage.tally.name} cannot be exported: {summarise(error)}") from error


def _write_stage(stage: Stage, module_path: str, path: Path, dynamic: bool) -> manifest.Entry:
    runtime, device = stage.options.runtime, execution_device(stage.module)
    if is_managed(stage.module):
        raise StageError("an offloading or caching hook has to run between its layers")
    if not (stage.router and stage.router.example):
        raise StageError(stage.tally.reason or "it has not been called")
    call, roles = stage.router.example
    leaves = dict(argument_leaves(call, inspect.signature(stage.original)))
    for name, leaf in leaves.items():
        if leaf[0] == "object":
            raise StageError(f"`{name}` is a {type(call.objects[leaf[1]]).__name__}, which a file cannot take")
    example = run_example(stage.original, call)
    found = _trace_free(example, call) if dynamic else trace(example, call, set(roles.varying))
    kinds = {"tensor": "input", "number": "number"}
    titles = {f"{kinds[leaf[0]]}_{leaf[1]}": name for name, leaf in leaves.items() if leaf[0] in kinds}
    expected = dict(zip(result_names(example.result), example.result.tensors, strict=True))

    numbers = {f"number_{i}": value for i, value in enumerate(call.numbers)}
    graph, sizes, rewrites = _with_distinct_results(found.graph, example.result), found.sizes, Rewrites()
    limit = limit_for({spec(node).dtype for node in graph.nodes if is_tensor(node)})
    rewrite(graph, False, rewrites)
    _read_sizes_from_inputs(graph, found, call)
    if path.suffix == ".plan":
        lower_for_gpu(graph, rewrites)
    else:
        lower_for_onnx(graph, device, rewrites)
    folded = Folded(graph, _weights(graph, example), math.inf)
    model = onnx.load_from_string(to_onnx(folded.graph, sizes, titles, list(expected)))
    if path.suffix == ".plan":
        ranges = shape_ranges(folded.graph, Profile.around(sizes, found.size_guards))
        with tempfile.TemporaryDirectory() as folder:
            write_model(model, folded.constants(), graph_file := Path(folder, "model.onnx"))
            path.write_bytes(build_plan(graph_file, {titles[k]: v for k, v in ranges.items()}, (), device, runtime))
    else:
        write_model(model, folded.constants(), path)

    if path.suffix == ".onnx" or device.type == "cuda":  # TensorRT-RTX builds without a GPU, but cannot run.
        values = {f"input_{i}": tensor for i, tensor in enumerate(call.tensors)}
        values |= {name: number_tensor(value) for name, value in numbers.items()}
        feeds = {title: values[name] for name, title in titles.items()}
        runner = open_runner(path, device, "auto", runtime)
        check(runner({port.name: feeds[port.name] for port in runner.inputs}), list(expected.values()), limit)
    return manifest.Entry(
        file=path.name,
        module=module_path,
        method=stage.method,
        shapes={titles[f"input_{i}"]: shape for i, shape in enumerate(found.shapes)},
        numbers={title: name for name, title in titles.items() if name in numbers},
        fixed={name: repr(leaf[1]) for name, leaf in leaves.items() if leaf[0] == "constant"},
        guards=[
            *(guard for guard in found.size_guards if not _only_excludes_one(guard)),
            *(guard for guard in found.number_guards if names_in(guard) <= titles.keys()),
        ],
        outputs=[item.name for item in model.graph.output],
    )


def _trace_free(example: Example, call: Call) -> Trace:
    """Leave every size free that can be."""
    free = {(i, d) for i, tensor in enumerate(call.tensors) for d in range(tensor.ndim)}
    single = [tensor.ndim > 0 and len(tensor) == 1 for tensor in call.tensors]
    if any(single):  # Export fixes any size that is 1 in its example.
        doubled = [torch.cat([x, x]) if one else x for x, one in zip(call.tensors, single, strict=True)]
        # A model may take only one item. The manifest then shows a fixed batch.
        with contextlib.suppress(StepfoldError):
            if (found := trace(example, copy_call(call, doubled), free)).fits(call.tensors):
                return found
    return trace(example, call, free)


def _weights(graph: Graph, example: Example) -> dict[str, Weight]:
    names = [str(node.target) for node in placeholders(graph) if source(node) == "weight"]
    read = Weights([example.weights[int(name.removeprefix("weight_"))] for name in names])
    return dict(zip(names, map(Weight, read.tensors, read.digests), strict=True))


def _only_excludes_one(guard: Any) -> bool:
    """Export assumes that every dynamic size is at least 2, though its graph holds for 1 as well."""
    return isinstance(guard, tuple) and isinstance(guard[1], str) and (guard[0], *guard[2:]) in (("ge", 2), ("ne", 1))


def _with_distinct_results(graph: Graph, result: Result) -> Graph:
    distinct: dict[int, Any] = {}
    for tensor, node in zip(result.tensors, results(graph), strict=True):
        distinct.setdefault(id(tensor), node)
    return extract(list(distinct.values()), {}, effects=filter(has_effect, graph.nodes))


def _read_sizes_from_inputs(graph: Graph, found: Trace, call: Call) -> None:
    """A file's users give it tensors only, so each dynamic size is read from one that has it."""
    known = {str(node.target): node for node in placeholders(graph)}
    for carrier in [node for node in known.values() if source(node) == "size"]:
        i, shape = next((i, shape) for i, shape in enumerate(found.shapes) if carrier.target in shape)
        if f"input_{i}" not in known:
            tensor: Tensor = call.tensors[i]
            with graph.inserting_before(carrier):
                known[f"input_{i}"] = add_placeholder(graph, f"input_{i}", Spec(shape, tensor.dtype, tensor.device))
        body = next(node for node in graph.nodes if node.op != "placeholder")
        size = emit(body, aten.sym_size.int, known[f"input_{i}"], shape.index(carrier.target), like=None)
        substitute(carrier, emit(body, aten.empty.memory_format, [size], dtype=torch.int32, like=spec(carrier)))
