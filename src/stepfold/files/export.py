"""Write each way in which a stage was called as one ordinary file, with its weights."""

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from stepfold.base.accuracy import check
from stepfold.base.calls import Call, Result
from stepfold.base.libraries import execution_device
from stepfold.base.progress import announce
from stepfold.base.tensors import text_digest
from stepfold.base.torch_private import without_autocast
from stepfold.engines.fold import Folded, Weight
from stepfold.errors import StageError, UsageError, summarise
from stepfold.files import manifest
from stepfold.files.coverage import Traced, calls_to_write, cover
from stepfold.files.exportable import Example
from stepfold.files.module import open_runner
from stepfold.files.naming import result_names
from stepfold.files.trace import Trace, call_values
from stepfold.graph import (
    Spec,
    add_placeholder,
    aten,
    emit,
    extract,
    has_effect,
    placeholders,
    results,
    source,
    spec,
    substitute,
)
from stepfold.passes import Rewrites
from stepfold.passes.portable import rewrite
from stepfold.runtime import install
from stepfold.runtime.context import standing_aside
from stepfold.runtime.stage import Stage
from stepfold.weights.dense import Weights

SUFFIXES = {"onnx": ".onnx", "tensorrt": ".plan"}


def export_stages(target: Any, directory: Path, format: str, dynamic: bool) -> list[Path]:
    if format not in SUFFIXES:
        raise UsageError(f"there is no format {format!r}; choose from {', '.join(SUFFIXES)}")
    stages, calls = dict(install.stages(target)), {}
    for name, stage in stages.items():
        if stage.router:
            with _exporting(stage):
                calls[name] = calls_to_write(stage, stage.router.ways)
    if not any(calls.values()):
        raise UsageError("no stage has been called; accelerate the model and run one request before exporting it")
    for name in filter(calls.get, calls):
        probe_format(format, execution_device(stages[name].module), stages[name].options.runtime)
    paths = {module: path for path, module in install.modules(target)}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Nothing in the folder is touched until every file has been written and checked.
        with tempfile.TemporaryDirectory(prefix=".stepfold-", dir=directory) as staging:
            traces, entries = {}, {}
            for name in filter(calls.get, calls):  # Tracing is where a stage is refused, so it all comes first.
                with announce(f"{name}: tracing", (stage := stages[name]).options.progress), _exporting(stage):
                    traces[name] = cover(stage, paths[stage.module], calls[name], dynamic)
            for name in list(traces):
                stems = (stem for i in itertools.count(2) if (stem := f"{name}-{i}") not in stages)
                files = (
                    Path(staging, x.replace(os.sep, "_") + SUFFIXES[format]) for x in itertools.chain([name], stems)
                )
                with announce(f"{name}: exporting", (stage := stages[name]).options.progress), _exporting(stage):
                    entries[name] = _write_stage(stage, traces.pop(name), files)
            manifest.write(Path(staging), entries)
            for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == manifest.NAME):
                path.replace(directory / path.name)
    except OSError as error:
        raise UsageError(
            f"cannot write to {directory} ({error.strerror}); choose another folder, or make room"
        ) from error
    return list(dict.fromkeys(directory / entry.file for listed in entries.values() for entry in listed))


@contextlib.contextmanager
def _exporting(stage: Stage) -> Iterator[None]:
    assert stage.router
    try:
        with stage.router.lock, standing_aside(), torch.no_grad():
            yield
    except OSError:
        raise
    except Exception as error:  # Exporters raise what they like.
        remedy = "" if "; " in summarise(error) else "; change that, or restore its module to export the rest"
        raise StageError(f"{stage.tally.name} cannot be exported: {summarise(error)}{remedy}") from error


def _write_stage(stage: Stage, traces: Sequence[Traced], paths: Iterator[Path]) -> list[manifest.Entry]:
    """Ways that come to the same arithmetic share a file."""
    entries: list[manifest.Entry] = []
    written: dict[str, tuple[set[str], manifest.Entry]] = {}
    for traced in traces:
        key, names = _arithmetic(traced), set(result_names(traced.example.result))
        # `load` finds outputs by name if it can, so a name must not mean one tensor here and another there.
        if key in written and (written[key][0].isdisjoint(names) or _same_outputs(traced, written[key][1])):
            file, outputs = written[key][1].file, written[key][1].outputs
        else:
            with without_autocast():  # The graph has its casts written out.
                file, outputs = (path := next(paths)).name, _write_file(stage, traced, path)
        entries.append(replace(traced.entry, file=file, outputs=outputs))
        written.setdefault(key, (names, entries[-1]))
    return entries


def _same_outputs(traced: Traced, entry: manifest.Entry) -> bool:
    names = dict.fromkeys(result_names(traced.example.result))
    return all(output in (name, f"out_{name}") for name, output in zip(names, entry.outputs, strict=True))


def _arithmetic(traced: Traced) -> str:
    """Stand for all that goes into a file."""
    graph = _with_distinct_results(traced.trace.graph, traced.example.result)
    inputs = [
        id(traced.example.weights[int(str(node.target).removeprefix("weight_"))])
        if source(node) == "weight"
        else (traced.titles.get(str(node.target)), str(spec(node)))
        for node in placeholders(graph)
    ]
    return text_digest(str(graph), inputs, traced.entry.shapes, traced.trace.size_guards)


def _write_file(stage: Stage, traced: Traced, path: Path) -> list[str]:
    """Return the names of its outputs."""
    runtime, device = stage.options.runtime, execution_device(stage.module)
    call, example, found, titles = traced.call, traced.example, traced.trace, traced.titles
    expected = dict(zip(result_names(example.result), example.result.tensors, strict=True))
    graph, sizes, rewrites = _with_distinct_results(found.graph, example.result), found.sizes, Rewrites()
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
        feeds = {titles[name]: value for name, value in call_values(call).items()}
        runner = open_runner(path, device, "auto", runtime)
        check(runner({port.name: feeds[port.name] for port in runner.inputs}), list(expected.values()), found.limit)
    return [item.name for item in model.graph.output]


def _weights(graph: Graph, example: Example) -> dict[str, Weight]:
    names = [str(node.target) for node in placeholders(graph) if source(node) == "weight"]
    read = Weights([example.weights[int(name.removeprefix("weight_"))] for name in names])
    return dict(zip(names, map(Weight, read.tensors, read.digests), strict=True))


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
