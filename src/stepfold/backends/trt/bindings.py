"""Find TensorRT (10, 11 or TensorRT-RTX), and turn its silent failures into errors."""

import ctypes
import threading
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.torch_version import TorchVersion

from stepfold.errors import StepfoldError, UnavailableError, summarise

FLOOR = "10.2"  # the first that can mark single weights as refittable

_TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_TYPES |= {name.upper(): name for name in ("bool", "int8", "uint8", "int32", "int64")}


class TensorrtError(StepfoldError):
    """TensorRT refused to parse, build, load or run something."""


class Library:
    def __init__(self, module: Any) -> None:
        self.trt = module
        self.version = f"{module.__name__} {module.__version__}"
        self.dtypes = {getattr(module.DataType, name): getattr(torch, dtype) for name, dtype in _TYPES.items()}
        self._log = log = threading.local()

        class Logger(module.ILogger):  # type: ignore[name-defined]
            def __init__(self) -> None:
                module.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(module.ILogger.Severity.ERROR):
                    log.errors = [*getattr(log, "errors", [])[:2], message]

        self.logger = Logger()
        self.ensure(module.init_libnvinfer_plugins(self.logger, ""), "register its plugins")

    def ensure[T](self, result: T, action: str) -> T:
        """Return a call's result. Most failures are only a False or a None, and a line in the log."""
        errors, self._log.errors = getattr(self._log, "errors", []), []
        if result is None or result is False:
            raise TensorrtError(
                f"{self.version} could not {action}: {' '.join(' '.join(errors).split()) or 'no reason given'}"
            )
        return result

    def load_plugins(self, paths: Iterable[Path]) -> None:
        for path in paths:
            try:
                # Older plugins register themselves as their library loads. Newer ones export a list of creators.
                if hasattr(_open(path), "getCreators"):
                    _register(self, path)
            except OSError as error:
                raise UnavailableError(f"the plugin library {path} does not load: {error}") from error


@cache
def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)


@cache
def _register(found: Library, path: Path) -> None:
    found.ensure(found.trt.get_plugin_registry().load_library(str(path)), f"register the plugins in {path}")


@cache
def library() -> Library:
    name = next(filter(find_spec, ("tensorrt", "tensorrt_rtx")), None)
    if name is None:
        raise UnavailableError("TensorRT is not installed; `pip install tensorrt`, or `tensorrt-rtx` for an RTX card")
    try:
        module = import_module(name)
        if name == "tensorrt" and TorchVersion(version := module.__version__) < FLOOR:
            raise UnavailableError(f'TensorRT {version} is older than {FLOOR}; run `pip install "tensorrt>={FLOOR}"`')
        return Library(module)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{name} cannot be imported ({summarise(error)}); reinstall it for your CUDA") from error
