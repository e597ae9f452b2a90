"""The public functions."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stepfold import backends, lossy
from stepfold.base import background, machine
from stepfold.base.libraries import execution_device, is_parallel
from stepfold.base.options import Options, Runtime
from stepfold.errors import UsageError
from stepfold.lossy import planning
from stepfold.passes import OPTIONAL
from stepfold.policies.loop import loop_methods, loops
from stepfold.reports import Report
from stepfold.runtime import install
from stepfold.runtime.stage import Stage
from stepfold.runtime.warmup import warm_up


def accelerate[T](
    target: T,
    *,
    backend: str | Mapping[str, str] = "auto",
    cache_dir: str | os.PathLike[str] | None = None,
    strict: bool = False,
    memory: str = "default",
    skip: str | Iterable[str] = (),
    progress: bool = True,
    providers: str | Sequence[str] = (),
    cuda_graphs: bool = True,
    workspace_gb: float | None = None,
    arena_gb: float | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> T:
    """Make a diffusers pipeline or any `nn.Module` faster, in place, and return it.

    Engines are built as calls arrive, and each is compared with the original before its results are used.

    Args:
        backend: `auto`, `torch`, `onnxruntime`, `openvino`, `inductor` or `tensorrt`; or a dict from stage names to
            those, with `*` for the rest.
        cache_dir: where graphs are stored. The default is `STEPFOLD_CACHE`, or the user's cache folder.
        strict: raise where a stage would otherwise warn and run the original code.
        memory: `low` keeps almost no second copy of the weights, at some cost in speed.
        skip: rewrites to switch off, from `stepfold.passes.OPTIONAL`.
        progress: write a line to standard error for each build.
        providers: ONNX Runtime's, best first. The default follows the device.
        cuda_graphs: replay each engine's kernels as one CUDA graph.
        workspace_gb: a limit on TensorRT's workspace.
        arena_gb: a limit on ONNX Runtime's CUDA arena.
        plugins: TensorRT plugin libraries.
    """
    options = make_options(**{name: value for name, value in locals().items() if name in _KEYWORDS})
    _probe(target, options)
    if any(stage.options != options for _, stage in install.stages(target)):
        install.uninstall(target)
    install.install(target, options, loops)
    return target


_KEYWORDS: Mapping[str, Any] = accelerate.__kwdefaults__ or {}


def warmup(
    target: Any,
    run: Callable[[int], Any],
    *,
    min_psnr: float | None = None,
    search_seconds: float | None = None,
    methods: str | Iterable[str] = lossy.METHODS,
) -> Report:
    """Repeat `run(seed)` until every stage has settled, then compare one whole request with the original.

    Args:
        run: performs one request and returns its output: tensors, arrays or pictures, in any container.
        min_psnr: a floor on quality, in dB. Search for the fastest lossy plan that keeps whole outputs above it.
            Without one, everything is exact, and an earlier lossy plan is removed.
        search_seconds: the time that the search may take. The default is 600.
        methods: the lossy methods that it may use.
    """

    def stages() -> list[Stage]:
        return [stage for _, stage in install.stages(target)]

    if not stages():
        raise UsageError("nothing here is accelerated; call stepfold.accelerate(target) before warmup")
    if not callable(run):
        raise UsageError("`run` must be a function that takes a seed, performs one request and returns its output")
    for name, value, unit in (("min_psnr", min_psnr, "dB"), ("search_seconds", search_seconds, "seconds")):
        if value is not None and not (isinstance(value, (int, float)) and 0 < value < math.inf):
            raise UsageError(f"{name} is {value!r}; give a positive number of {unit}, such as 30")
    allowed = _as_set(methods)
    if unknown := allowed.difference(lossy.METHODS):
        raise UsageError(f"there is no lossy method {min(unknown)!r}; choose from {', '.join(lossy.METHODS)}")
    if min_psnr is not None and any(is_parallel(stage.module) for stage in stages()):
        raise UsageError("each rank would search for its own lossy plan, and they would hang; leave out min_psnr")
    planning.remove(stages())
    error, psnr, note = warm_up(stages, run)
    if min_psnr is not None:
        goal = planning.Goal(min_psnr, search_seconds or planning.DEFAULT_SECONDS, allowed)
        lossy_error = planning.plan(target, stages(), run, goal, psnr)
        if (found := planning.current(stages())) and found.worst_psnr is not None:
            error, psnr = lossy_error, found.worst_psnr
    return replace(report(target), error=error, psnr=psnr, note=note)


def report(target: Any) -> Report:
    """Say what has run so far, for every stage that was called and every file that was loaded."""
    stages = install.stages(target, permanent=True)
    rows = [replace(stage.report(), name=name) for name, stage in stages if not stage.is_loop]
    in_place = planning.current([stage for _, stage in install.stages(target)])
    shown = [row for row in rows if row.engine_calls or row.eager_calls or row.reason or row.backend == "file"]
    return Report(shown, lossy=in_place)


def restore[T](target: T) -> T:
    """Put the original code back, free the engines, and return the target."""
    install.uninstall(target)
    return target


def export(
    target: Any,
    directory: str | os.PathLike[str],
    *,
    format: str = "onnx",
    dynamic: bool = False,
    whole_loop: bool | None = None,
) -> list[Path]:
    """Write each stage that has been called as `<stage name>.onnx` or `.plan`, with its weights, and return the paths.

    Sizes that have varied between calls are left free. `dynamic` frees every size that the model allows. Calls that
    one file cannot serve get further files, `<stage name>-2.onnx` and so on, among which `load` chooses.

    A policy becomes one file, from observation and noise to actions, if it can; otherwise its submodules are written.
    `whole_loop` insists on the one or the other.
    """
    from stepfold.files.export import export_stages

    background.lend(None)  # Tracing moves switches that every thread shares.
    return export_stages(target, Path(directory).expanduser(), format, dynamic, whole_loop)


def load(
    path: str | os.PathLike[str],
    *,
    like: Any = None,
    device: torch.device | str | None = None,
    backend: str = "auto",
    method: str | None = None,
    names: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    ignore: str | Iterable[str] = (),
    check: bool = True,
    providers: str | Sequence[str] = (),
    plugins: Iterable[str | os.PathLike[str]] = (),
    workspace_gb: float | None = None,
    arena_gb: float | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Wrap an ONNX file or a TensorRT plan as a module on torch tensors, or load an exported folder into `like`.

    Args:
        like: the module that the file replaces. The result has its class, attributes, signature and kind of result.
        device: where to run. The default is `like`'s device, or the CPU; for a plan, the GPU.
        backend: `onnxruntime` or `openvino` for an ONNX file.
        method: the method of `like` that the file stands for. An autoencoder's is found from the file's shapes.
        names: the file's input for each argument that it calls something else.
        defaults: a value for each input that calls may omit, or a function from the earlier inputs to one.
        ignore: arguments that the file does not take, and that may be dropped.
        check: compare the file with `like` on the first call of each shape.
    """
    from stepfold.files.loading import Loader

    try:
        place = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"there is no device {device!r}; use cpu, cuda or cuda:1") from error
    options = Options("auto", Runtime.parse(cache_dir, providers, True, workspace_gb, arena_gb, plugins))
    loader = Loader(place, backend, options, dict(names or {}), dict(defaults or {}), _as_set(ignore), check)
    source = Path(path).expanduser().absolute()
    return loader.folder(source, like, method) if source.is_dir() else loader.file(source, like, method)


def make_options(**keywords: Any) -> Options:
    """Validate keywords of `accelerate`. Those left out have its defaults."""
    if strange := keywords.keys() - _KEYWORDS.keys():
        raise UsageError(f"there is no option {min(strange)!r}; choose from {', '.join(_KEYWORDS)}")
    given = {**_KEYWORDS, **keywords}
    backend, strict, memory, progress = map(given.pop, ("backend", "strict", "memory", "progress"))
    skipped = _as_set(given.pop("skip"))
    if unknown := skipped.difference(OPTIONAL):
        raise UsageError(f"there is no pass {min(unknown)!r} to skip; choose from {', '.join(OPTIONAL)}")
    if memory not in machine.SHARES:
        raise UsageError(f"memory is {memory!r}; choose from {', '.join(machine.SHARES)}")
    runtime = Runtime.parse(**given)
    by_stage = dict(backend) if isinstance(backend, Mapping) else {"*": backend}
    default = by_stage.pop("*", "auto")
    # Only one backend has providers, so naming them chooses it.
    default = "onnxruntime" if default == "auto" and runtime.providers and not by_stage else default
    return Options(default, runtime, strict, memory, skipped, progress, by_stage)


def _as_set(names: str | Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def _probe(target: Any, options: Options) -> None:
    """Raise now if a backend that was asked for by name cannot run where its stage's weights are."""
    names = [name for name, _ in install.sites(target)]
    names += [install.title(name, item, key) for name, item in install.modules(target) for key in loop_methods(item)]
    for name in options.by_stage:
        if not any(f"{known}.".startswith(f"{name}.") for known in names):
            choices = ", ".join(name for name in install.roots(target) if name) or ", ".join(names[:12])
            raise UsageError(f"`backend` names the stage {name!r}, which is not here; choose from {choices}")
    for title, (module, _) in install.sites(target):
        name, outermost = options.backend_for(title), module in install.roots(target).values()
        if name != "auto" and (outermost or title in options.by_stage):
            backends.get(name).probe(execution_device(module), options.runtime)
