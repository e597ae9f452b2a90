"""Facts about the machine: hardware, versions, memory and peak arithmetic."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.settings import Settings

GIB = 2**30


def versions(*packages: str) -> dict[str, str]:
    """Return the versions of those packages that are installed."""
    found = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def describe(settings: Settings) -> dict[str, Any]:
    return {
        "hardware": torch.cuda.get_device_name(settings.device) if settings.on_cuda else _processor(),
        "threads": torch.get_num_threads(),
        "memory_gib": psutil.virtual_memory().total / GIB,
        "peak_gflops": peak_flops(settings) / 1e9,
        "versions": versions("stepfold", "torch", "diffusers", "transformers", "onnxruntime", "openvino", "ncnn"),
    }


def release_memory() -> None:
    """Give garbage and freed pages back to the system."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def resident_bytes() -> int:
    release_memory()
    return int(psutil.Process().memory_info().rss)


def timed(work: Callable[[], Any], settings: Settings) -> tuple[float, Any]:
    """Return the seconds that `work` takes, queued device work included, and its result."""
    start = time.perf_counter()
    result = work()
    if settings.on_cuda:
        torch.cuda.synchronize(settings.device)
    return time.perf_counter() - start, result


def peak_flops(settings: Settings) -> float:
    """Return the best rate of any matrix product that torch offers in the race's dtype."""
    rates = []
    shapes = [(8192, 8192, 8192)] if settings.on_cuda else [(256, 1024, 4096), (2048, 2048, 2048)]
    for rows, inner, columns in shapes:
        x, weight = (torch.randn(n, inner).to(settings.device, settings.torch_dtype) for n in (rows, columns))
        products = [partial(torch.nn.functional.linear, x, weight)]
        if not settings.on_cuda and settings.dtype == "float32" and torch.backends.mkldnn.is_available():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            products.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
        seconds = min(timed(product, settings)[0] for product in products for _ in range(8))
        rates.append(2 * rows * inner * columns / seconds)
    return max(rates)


def _processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
