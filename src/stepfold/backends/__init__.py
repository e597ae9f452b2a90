"""The runtimes that can run a graph. Each is a module that follows `base.Backend`, imported on first use."""

import os
from functools import cache
from importlib import import_module
from typing import cast

import torch

from stepfold.backends.base import Backend
from stepfold.base.options import Runtime
from stepfold.errors import UsageError, summarise

# Both runtimes report usage to their makers unless told not to, before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_MODULES = {"torch": "aten", "onnxruntime": "ort", "openvino": "openvino", "inductor": "inductor", "tensorrt": "trt"}
NAMES = tuple(_MODULES)
# A rough price for a trial, known without importing the runtime: seconds, and seconds for each node.
BUILD_SECONDS = {
    "torch": (1.0, 0.001),
    "onnxruntime": (4.0, 0.015),
    "openvino": (4.0, 0.02),
    "inductor": (15.0, 0.08),
    "tensorrt": (30.0, 0.1),
}


_registered: dict[str, Backend] = {}


def register(name: str, backend: Backend) -> None:
    """Make a backend from outside the package available by name. `auto` does not try it."""
    if name in (*NAMES, "auto"):
        raise UsageError(f"{name!r} is one of stepfold's own backends; choose another name")
    _registered[name] = backend


def get(name: str) -> Backend:
    """Return a backend, or say why it cannot run here."""
    return _registered[name] if name in _registered else _own(name)


def obstacle(name: str, device: torch.device, runtime: Runtime) -> str | None:
    """Say why a backend cannot run on a device, if it cannot. This is for `auto`, which has others to choose from."""
    try:
        get(name).probe(device, runtime)
    except Exception as error:  # A broken runtime can fail in any way.
        return summarise(error)
    return None


@cache
def _own(name: str) -> Backend:
    if name not in NAMES:
        raise UsageError(f"there is no backend {name!r}; choose from auto, {', '.join([*NAMES, *_registered])}")
    return cast(Backend, import_module(f"stepfold.backends.{_MODULES[name]}"))
