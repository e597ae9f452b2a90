"""Open an ONNX Runtime session on the right providers, and make sure that they are the ones running."""

import io
import logging
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import torch

from stepfold.backends.ort.bindings import GPU_WHEEL, library, reinstall
from stepfold.base import machine
from stepfold.base.options import Runtime
from stepfold.base.tensors import text_digest
from stepfold.errors import UnavailableError, summarise

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
_GRAPH_FAULTS = ("InvalidGraph", "NotImplemented")
_SMALLEST = '<ir_version: 9, opset_import: ["": 20]> relu (float[1] x) => (float[1] y) { y = Relu(x) }'


def candidates(device: torch.device, runtime: Runtime) -> list[list[str]]:
    """Return the lists of providers to try, best first."""
    on_gpu = device.type == "cuda" or not {TENSORRT, CUDA}.isdisjoint(runtime.providers)
    available = library(on_gpu).get_available_providers()
    if not runtime.providers and device.type not in ("cpu", "cuda"):
        raise UnavailableError(f"the onnxruntime backend cannot run on {device}; use the `torch` backend")
    for name in runtime.providers or [CUDA if device.type == "cuda" else CPU]:
        if name not in available:
            remedy = f"run {reinstall(GPU_WHEEL)}" if name in (TENSORRT, CUDA) else f"choose from {available}"
            raise UnavailableError(f"this build of ONNX Runtime has no {name}; {remedy}")
    if runtime.providers:
        return [list(runtime.providers)]
    if device.type == "cpu":
        return [[CPU]]
    return [*[[TENSORRT, CUDA, CPU]] * (TENSORRT in available and _tensorrt_loads(device)), [CUDA, CPU]]


@cache
def _tensorrt_loads(device: torch.device) -> bool:
    """The GPU wheel lists the provider even without TensorRT, and a graph is written for the provider that runs it."""
    model, providers = onnx.parser.parse_model(_SMALLEST), [(TENSORRT, {"device_id": str(device.index or 0)})]
    try:
        session = library().InferenceSession(model.SerializeToString(), None, providers, enable_fallback=0)
    except Exception as error:  # Its exceptions share no base class.
        failure = summarise(error)
    else:
        if TENSORRT in session.get_providers():
            return True
        failure = "it did not load"
    logging.getLogger("stepfold").info("ONNX Runtime goes without %s: %s", TENSORRT, failure)
    return False


class TensorrtCaches:
    """The TensorRT provider keeps engines and timings in folders. These are temporary ones, filled from the store."""

    def __init__(self, runtime: Runtime, device: torch.device, identity: object) -> None:
        self._store, self._folder = runtime.store, tempfile.TemporaryDirectory(prefix="stepfold-")
        common = library().__version__, machine.describe(device)
        # The provider's own key leaves out the weights, which its engines hold. Ours has them.
        self._keys = {
            "engine": text_digest("provider engine", common, identity),
            "timing": text_digest("timing", common),
        }
        self.settings: dict[str, str] = {}
        for kind, key in self._keys.items():
            path = Path(self._folder.name, kind)
            path.mkdir()
            self.settings |= {f"trt_{kind}_cache_enable": "True", f"trt_{kind}_cache_path": str(path)}
            if content := self._store.get(key):
                zipfile.ZipFile(io.BytesIO(content)).extractall(path)
        self._saved = self._listing()

    def save(self) -> None:
        """Store what the provider has built since the last time."""
        if self._listing() == self._saved:
            return
        self._saved = self._listing()
        for kind, key in self._keys.items():
            content = io.BytesIO()
            with zipfile.ZipFile(content, "w") as archive:
                for path in Path(self._folder.name, kind).iterdir():
                    archive.write(path, path.name)
            self._store.put(key, content.getvalue())

    def _listing(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in Path(self._folder.name).glob("*/*")}


def open_session(
    model: bytes | Path, options: Any, device: torch.device, runtime: Runtime, tensorrt: dict[str, str], graphs: bool
) -> tuple[Any, bool]:
    """Return a session, and whether it replays a CUDA graph. `tensorrt` has further settings for that provider."""
    onnxruntime = library()
    attempts = [
        (names, use) for names in candidates(device, runtime) for use in [True] * (graphs and names[0] != CPU) + [False]
    ]
    for names, use_graph in attempts:
        providers = [
            (name, _settings(name, device, runtime, tensorrt, use_graph and name == names[0])) for name in names
        ]
        try:
            # Left to itself, it replaces a provider that fails with the next one, and only prints a note.
            session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
        except Exception as error:  # Its exceptions share no base class.
            # A fault in the graph is the stage's, which can fall back. It says nothing about the user's libraries.
            if names == [CPU] or ((names, use_graph) == attempts[-1] and type(error).__name__ in _GRAPH_FAULTS):
                raise
            failure = summarise(error)
        else:
            if not (missing := [name for name in names if name not in session.get_providers()]):
                return session, use_graph
            failure = f"{missing[0]} did not load"
        way = names[0] + " with a CUDA graph" * use_graph
        logging.getLogger("stepfold").info("ONNX Runtime cannot run this on %s: %s", way, failure)
    raise UnavailableError(
        f"ONNX Runtime cannot run this on {names[0]} ({failure}); check its CUDA, cuDNN and TensorRT libraries"
    )


def _settings(
    name: str, device: torch.device, runtime: Runtime, tensorrt: dict[str, str], graph: bool
) -> dict[str, str]:
    if name not in (TENSORRT, CUDA):
        return {}
    settings: dict[str, Any] = {"device_id": device.index or 0}
    if device.type == "cuda":
        settings["user_compute_stream"] = runtime.lanes[device].stream.cuda_stream
    if name == CUDA:
        settings |= {"use_tf32": int(machine.tf32_products()), "enable_cuda_graph": int(graph)}
        settings |= {"arena_extend_strategy": "kSameAsRequested", "gpu_mem_limit": runtime.arena_bytes}
    else:
        settings |= {"trt_cuda_graph_enable": graph, "trt_max_workspace_size": runtime.workspace_bytes, **tensorrt}
        settings["trt_extra_plugin_lib_paths"] = ";".join(map(str, runtime.plugins)) or None
    return {key: str(value) for key, value in settings.items() if value is not None}
