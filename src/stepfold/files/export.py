"""Write each way in which a stage was called as one ordinary file, with its weights."""

import contextlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.formats import probe_format
from stepfold.backends.onnx_file import Data
from stepfold.backends.profiles import Profile
from stepfold.backends.reexport import shape_ranges, to_onnx
from stepfold.base.calls import Call, Result
from stepfold.base.libraries import execution_device
from stepfold.base.progress import announce
from stepfold.base.tensors import text_digest
from stepfold.base.torch_private import without_autocast
from stepfold.errors import StageError, UsageError, summarise
from stepfold.files import manifest
from stepfold.files.coverage import Traced, calls_to_write, cover
from stepfold.files.naming import result_names
from stepfold.files.onnx_loop import to_model
from stepfold.files.trace import Trace, call_values, limit_of
from stepfold.files.whole import Policy, record_policy
from stepfold.files.writing import Writer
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
from stepfold.graph.bodies import bodies
from stepfold.passes import Rewrites
from stepfold.passes.portable import rewrite
from stepfold.policies.loop import Loop, by_submodule
from stepfold.runtime import install
from stepfold.runtime.context import standing_aside
from stepfold.runtime.stage import Stage

SUFFIXES = {"onnx": ".onnx", "tensorrt": ".plan"}

Policies = Mapping[str, Policy]  # by the name of the method that is written


def export_stages(target: Any, directory: Path, format: str, dynamic: bool, whole_loop: bool | None) -> list[Path]:
    if format not in SUFFIXES:
        raise UsageError(f"there is no format {format!r}; choose from {', '.join(SUFFIXES)}")
    if whole_loop and dynamic:
        raise UsageError("a whole policy is written for the sizes that it has had; leave out dynamic=True")
    paths, stages = {module: path for path, module in install.modules(target)}, dict(install.stages(target))
    policies = {} if dynamic or whole_loop is False else _record_policies(stages, paths, format, bool(whole_loop))
    others = {name: stage for name, stage in stages.items() if not any(x.holds(stage) for x in policies.values())}
    with by_submodule(list(others.values())):
        return _write_folder(others, policies, paths, directory, format, dynamic)


def _record_policies(stages: Mapping[str, Stage], paths: Mapping[Any, str], format: str, insists: bool) -> Policies:
    names, policies = {stage: name for name, stage in stages.items()}, {}
    for name, loop in stages.items():
        if not (isinstance(loop, Loop) and loop.router and any(loop.router.ways) and (insists or loop.exports_whole)):
            continue
        probe_format(format, execution_device(loop.module), loop.options.runtime)
        try:
            with announce(f"{name}: recording", loop.options.progress), _exporting(loop):
                policy = record_policy(loop, paths)
        except StageError as error:
            if insists:
                raise
            reason = summarise(error.__cause__ or error)
            warnings.warn(f"{name} is written as its submodules, and not whole: {reason}", stacklevel=4)
        else:
            policies[names[policy.stage]] = policy
    if insists and not policies:
        raise UsageError("no sampling loop has run as one stage; run one request first, or leave out whole_loop=True")
    return policies


def _write_folder(
    stages: Mapping[str, Stage],
    policies: Policies,
    paths: Mapping[Any, str],
    directory: Path,
    format: str,
    dynamic: bool,
) -> list[Path]:
    def files(name: str) -> Iterator[Path]:
        stems = (stem for i in itertools.count(2) if (stem := f"{name}-{i}") not in stages)
        return (Path(staging, x.replace(os.sep, "_") + SUFFIXES[format]) for x in itertools.chain([name], stems))

    calls = {}
    for name, stage in stages.items():
        if stage.router:
            with _exporting(stage):
                calls[name] = calls_to_write(stage, stage.router.ways)
    if not (policies or any(calls.values())):
        raise UsageError("no stage has been called; accelerate the model and run one request before exporting it")
    for name in filter(calls.get, calls):
        probe_format(format, execution_device(stages[name].module), stages[name].options.runtime)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Nothing in the folder is touched until every file has been written and checked.
        with tempfile.TemporaryDirectory(prefix=".stepfold-", dir=directory) as staging:
            traces, entries = {}, {}
            for name in filter(calls.get, calls):  # Tracing is where a stage is refused, so it all comes first.
                with announce(f"{name}: tracing", (stage := stages[name]).options.progress), _exporting(stage):
                    traces[name] = cover(stage, paths[stage.module], calls[name], dynamic)
            for name, policy in policies.items():
                with announce(f"{name}: exporting", policy.loop.options.progress), _exporting(policy.loop):
                    entries[name] = _write_policy(policy, files(name))
            for name in list(traces):
                with announce(f"{name}: exporting", (stage := stages[name]).options.progress), _exporting(stage):
                    entries[name] = _write_stage(stage, traces.pop(name), files(name))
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
        other = "pass whole_loop=False" if isinstance(stage, Loop) else "restore its module to export the rest"
        remedy = "" if "; " in summarise(error) else f"; change that, or {other}"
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
    call, example, found, titles = traced.call, traced.example, traced.trace, traced.titles
    expected = dict(zip(result_names(example.result), example.result.tensors, strict=True))
    graph = _with_distinct_results(found.graph, example.result)
    rewrite(graph, False, Rewrites())
    _read_sizes_from_inputs(graph, found, call)
    writer = Writer(stage, path, {titles[name]: value for name, value in call_values(call).items()}, expected)
    folded = writer.fold(graph, example.weights)
    model = onnx.load_from_string(to_onnx(folded.graph, found.sizes, titles, list(expected)))
    ranges = shape_ranges(folded.graph, Profile.around(found.sizes, found.size_guards)) if writer.is_plan else {}
    outputs = writer.save(model, folded.constants(), {titles[name]: sizes for name, sizes in ranges.items()})
    writer.check(found.limit)
    return outputs


def _write_policy(policy: Policy, paths: Iterator[Path]) -> list[manifest.Entry]:
    """Several ONNX files share one file of weights."""
    entries, shared = [], None
    for way, path in zip(policy.ways, paths, strict=False):
        shared = shared or (Data.beside(path) if len(policy.ways) > 1 else None)
        writer = Writer(policy.loop, path, way.feeds, way.expected)
        limit = max(map(limit_of, [way.graph, *(body.graph for body in bodies(way.graph))]))
        with without_autocast():
            fold = partial(writer.fold, weights=way.weights)
            outputs = writer.save(*to_model(way.graph, fold, way.titles, list(way.expected)), {}, shared)
            writer.check(limit)
        entries.append(replace(way.entry, file=path.name, outputs=outputs))
    return entries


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
