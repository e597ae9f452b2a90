"""The public functions."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from stepfold import backends, machine, patching, settling
from stepfold.errors import UsageError
from stepfold.options import Options
from stepfold.passes import OPTIONAL
from stepfold.reports import Report
from stepfold.store import Store

T = TypeVar("T")


def accelerate(
    target: T,
    *,
    backend: str = "auto",
    cache_dir: str | os.PathLike[str] | None = None,
    strict: bool = False,
    memory: str = "default",
    skip: str | Iterable[str] = (),
    progress: bool = True,
) -> T:
    """Make a diffusers pipeline or any `nn.Module` faster, in place, and return it.

    Engines are built as calls arrive, and each is compared with the original before its results are used.

    Args:
        backend: `auto`, `torch`, `onnxruntime`, `openvino` or `inductor`.
        cache_dir: where graphs are stored. The default is `STEPFOLD_CACHE`, or the user's cache folder.
        strict: raise where a stage would otherwise warn and run the original code.
        memory: `low` keeps almost no second copy of the weights, at some cost in speed.
        skip: rewrites to switch off, from `stepfold.passes.OPTIONAL`.
        progress: write a line to standard error for each build.
    """
    models = patching.roots(target)
    skipped = frozenset([skip] if isinstance(skip, str) else skip)
    if unknown := skipped.difference(OPTIONAL):
        raise UsageError(f"there is no pass {min(unknown)!r} to skip; choose from {', '.join(OPTIONAL)}")
    if memory not in machine.SHARES:
        raise UsageError(f"memory is {memory!r}; choose from {', '.join(machine.SHARES)}")
    if backend != "auto":
        devices = {p.device for model in models.values() for p in model.parameters() if not p.is_meta}
        for device in devices or [torch.device("cpu")]:
            backends.get(backend).probe(device)
    options = Options(backend, Store(cache_dir), strict, memory, skipped, progress)
    if any(stage.options != options for _, stage in patching.stages(target)):
        patching.uninstall(target)
    patching.install(target, options)
    return target


def warmup(target: Any, run: Callable[[int], Any], *, min_psnr: float | None = None) -> Report:
    """Repeat `run(seed)` until every stage has settled, then compare one whole request with the original.

    `run` performs one request and returns its output: tensors, arrays or pictures, in any container. `min_psnr` is the
    quality, in dB, that lossy methods would have to keep. Every method in this release is exact.
    """
    stages = [stage for _, stage in patching.stages(target)]
    if not stages:
        raise UsageError("nothing here is accelerated; call stepfold.accelerate(target) before warmup")
    if not callable(run):
        raise UsageError("`run` must be a function that takes a seed, performs one request and returns its output")
    if min_psnr is not None and not (isinstance(min_psnr, (int, float)) and 0 < min_psnr < math.inf):
        raise UsageError(f"min_psnr is {min_psnr!r}; give a positive number of dB, such as 30")
    error, psnr, note = settling.settle(lambda: [stage for _, stage in patching.stages(target)], run)
    return replace(report(target), error=error, psnr=psnr, note=note)


def report(target: Any) -> Report:
    """Say what has run so far, for every stage that was called."""
    rows = [replace(stage.report(), name=name) for name, stage in patching.stages(target) if not stage.is_loop]
    return Report([row for row in rows if row.engine_calls or row.eager_calls or row.reason])


def restore(target: T) -> T:
    """Put the original code back, free the engines, and return the target."""
    patching.uninstall(target)
    return target
