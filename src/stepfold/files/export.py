"""Write each called stage as one ordinary file, with its weights."""

import inspect
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.onnx_file import write_model
from stepfold.backends.profiles import Profile
from stepfold.backends.reexport import lower_for_gpu, lower_for_onnx, shape_ranges, to_onnx
from stepfold.backends.trt.bindings import library
from stepfold.backends.trt.builder import build_plan
from stepfold.base.accuracy import check, limit_for
from stepfold.base.calls import Call, Result, copy_call
from stepfold.base.libraries import execution_device
from stepfold.base.progress import announce
from stepfold.capture import Capture, capture, number_names, observe
from stepfold.engines.fold import Folded
from stepfold.errors import StageError, StepfoldError, UsageError, summarise
from stepfold.files import manifest
from stepfold.files.module import open_runner
from stepfold.files.naming import argument_leaves, result_names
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
from stepfold.runtime.tracker import weights_for
from stepfold.watch import Snapshot

SUFFIXES = {"onnx": ".onnx", "tensorrt": ".plan"}


def export_stages(target: Any, directory: Path, format: str, dynamic: bool) -> list[Path]:
    if format not in SUFFIXES:
        raise UsageError(f"there is no format {format!r}; choose from {', '.join(SUFFIXES)}")
    if format == "tensorrt":
        library()
    called = {name: stage for name, stage in install.stages(target) if stage.tuner and not stage.is_loop}
    if not called:
        raise UsageError("no stage has been called; accelerate the model and run one request before exporting it")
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
    try:
        with stage.lock, standing_aside(), torch.no_grad():
            return _write_stage(stage, module_path, path, dynamic)
    except OSError:
        raise
    except Exception as error:  # Exporters raise what they like.
        raise StageError(f"{stage.tally.name} cannot be exported: {summarise(error)}") from error


def _write_stage(stage: Stage, module_path: str, path: Path, dynamic: bool) -> manifest.Entry:
    assert stage.tuner
    tracker, runtime, device = stage.tuner.tracker, stage.options.runtime, execution_device(stage.module)
    if tracker.current().walk.obstacle or stage.tuner.example is None:
        raise StageError(tracker.current().walk.obstacle or stage.tally.reason or "it has not been called")
    call, family = copy_call(stage.tuner.example[0]), stage.tuner.example[1]
    seen = observe(stage.original, call, lambda: tracker.current().walk.tensors)
    if seen.effect or seen.result is None:
        raise StageError(seen.effect)
    state = tracker.current()
    found, sizes = _capture(stage.original, state, call, None if dynamic else family.varying_dimensions(call))
    leaves = dict(argument_leaves(call, inspect.signature(stage.original)))
    kinds = {"tensor": "input", "number": "argument"}
    titles = {f"{kinds[leaf[0]]}_{leaf[1]}": name for name, leaf in leaves.items() if leaf[0] in kinds}
    expected = dict(zip(result_names(seen.result), seen.result.tensors, strict=True))

    numbers, rewrites = number_names(call.numbers, state.dials), Rewrites()
    graph = _with_distinct_results(found.graph(), seen.result)
    limit = limit_for({spec(node).dtype for node in graph.nodes if is_tensor(node)})
    settled = rewrite(graph, titles, rewrites)
    _read_sizes_from_inputs(graph, found, call)
    if path.suffix == ".plan":
        lower_for_gpu(graph, rewrites)
    else:
        lower_for_onnx(graph, device, rewrites)
    folded = Folded(graph, weights_for(settled, state, numbers), math.inf)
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


def _capture(
    original: Callable[..., Any], state: Snapshot, call: Call, varying: list[tuple[int, int]] | None
) -> tuple[Capture, dict[str, int]]:
    """Capture a call, and return it with an example of each dynamic size. None leaves every size free."""
    attempts = [call]
    batched = [tensor.ndim > 0 and len(tensor) == 1 for tensor in call.tensors]
    if varying is None and any(batched):  # Export fixes any size that is 1 in its example.
        attempts.insert(
            0, copy_call(call, [torch.cat([t, t]) if b else t for t, b in zip(call.tensors, batched, strict=True)])
        )
    for attempt in attempts:
        free = [(i, d) for i, tensor in enumerate(attempt.tensors) for d in range(tensor.ndim)]
        try:
            found = capture(original, state, attempt, free if varying is None else varying)
        except StepfoldError:
            if attempt is call:
                raise
            continue
        pairs = zip(found.shapes, call.tensors, strict=True)
        if all(
            isinstance(a, str) or a == b for shape, tensor in pairs for a, b in zip(shape, tensor.shape, strict=True)
        ):
            break
    return found, found.bind(attempt.tensors) or {}


def _only_excludes_one(guard: Any) -> bool:
    """Export assumes that every dynamic size is at least 2, though its graph holds for 1 as well."""
    return isinstance(guard, tuple) and isinstance(guard[1], str) and (guard[0], *guard[2:]) in (("ge", 2), ("ne", 1))


def _with_distinct_results(graph: Graph, result: Result) -> Graph:
    distinct: dict[int, Any] = {}
    for tensor, node in zip(result.tensors, results(graph), strict=True):
        distinct.setdefault(id(tensor), node)
    return extract(list(distinct.values()), {}, effects=filter(has_effect, graph.nodes))


def _read_sizes_from_inputs(graph: Graph, found: Capture, call: Call) -> None:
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
