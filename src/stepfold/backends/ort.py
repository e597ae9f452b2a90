"""The `onnxruntime` backend. Inputs and results are bound by address, on the tensors' own device."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.base import Engine
from stepfold.backends.reexport import lower_for_onnx, onnx_versions, to_onnx
from stepfold.errors import StageError, UnavailableError, require
from stepfold.graph import placeholders, results, spec
from stepfold.tensors import address, memory

SPECIALISES = False
COPIES_WEIGHTS = True

lower = lower_for_onnx
build = to_onnx

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_SWAP = "`pip uninstall -y onnxruntime && pip install onnxruntime-gpu`"
# ONNX Runtime reads shapes and axes from small constants before it is handed the external ones.
_INLINE_BYTES = 256


def probe(device: torch.device) -> str:
    runtime = require("onnxruntime")
    if device.type not in _PROVIDERS:
        raise UnavailableError(f"the onnxruntime backend cannot run on {device}; use the `torch` backend")
    if _PROVIDERS[device.type] not in runtime.get_available_providers():
        raise UnavailableError(f"this build of ONNX Runtime cannot run on {device}; swap it with {_SWAP}")
    return onnx_versions()


def load(graph: Graph, artifact: bytes, constants: Mapping[str, Tensor], device: torch.device, copy: bool) -> Engine:
    return _Session(graph, artifact, constants, device, copy)


class _Session:
    def __init__(
        self, graph: Graph, artifact: bytes, constants: Mapping[str, Tensor], device: torch.device, copy: bool
    ) -> None:
        runtime = require("onnxruntime")
        model = onnx.load_from_string(artifact)
        self._types = {item.name: item.type.tensor_type.elem_type for item in model.graph.input}
        self._inputs = [str(node.target) for node in placeholders(graph) if node.target not in constants]
        self._outputs = [item.name for item in model.graph.output]  # A name repeats if a result does.
        self._results = dict(zip(self._outputs, map(spec, results(graph)), strict=True))
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise spin while torch's run the scheduler.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        copied = {name: tensor.detach().contiguous().cpu() for name, tensor in constants.items()} if copy else {}
        values = _make_initializers(model, copied, self._types)
        options.add_external_initializers(list(values), list(values.values()))
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        provider, settings = _PROVIDERS[device.type], {}
        if self._stream:
            settings = {"device_id": device.index, "user_compute_stream": str(self._stream.cuda_stream), "use_tf32": 0}
        self._session = runtime.InferenceSession(
            model.SerializeToString(), options, [(provider, settings)], enable_fallback=0
        )
        if self._session.get_providers()[0] != provider:
            raise StageError(f"ONNX Runtime could not load its {provider}; check that CUDA and cuDNN are installed")
        # Binding hundreds of weights takes milliseconds, so there is one binding, and one call at a time uses it.
        self._lock = threading.Lock()
        self._binding = self._session.io_binding()
        self._shared = [self._bind(name, tensor) for name, tensor in constants.items() if name not in copied]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with self._lock:
            held = [self._bind(name, tensor) for name, tensor in zip(self._inputs, inputs, strict=True)]
            for name, like in self._results.items():
                self._binding.bind_output(name, like.device.type, like.device.index or 0)
            if self._stream:  # A run waits for its own stream before it returns, but not for torch's before it starts.
                self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            self._session.run_with_iobinding(self._binding)
            values = zip(self._results.items(), self._binding.get_outputs(), strict=True)
            outputs = {name: _to_torch(value, like.dtype) for (name, like), value in values}
            self._binding.clear_binding_outputs()
            del held
        return [outputs[name] for name in self._outputs]

    def _bind(self, name: str, tensor: Tensor) -> Tensor:
        """Bind a tensor, and return what must stay alive. A binding has no strides and takes no null pointer."""
        dense = tensor.contiguous() if tensor.numel() else tensor.new_empty(1)
        device = dense.device
        self._binding.bind_input(name, device.type, device.index or 0, self._types[name], tensor.shape, address(dense))
        return dense


def _make_initializers(
    model: onnx.ModelProto, tensors: Mapping[str, Tensor], types: Mapping[str, int]
) -> dict[str, Any]:
    """Turn graph inputs into initializers, and return the values of the external ones."""
    runtime = require("onnxruntime")
    remaining = [item for item in model.graph.input if item.name not in tensors]
    model.graph.ClearField("input")
    model.graph.input.extend(remaining)
    external = {}
    for name, tensor in tensors.items():
        entry = model.graph.initializer.add(name=name, data_type=types[name], dims=tensor.shape)
        if tensor.nbytes <= _INLINE_BYTES:
            entry.raw_data = bytes(memory(tensor))
        else:
            entry.data_location = onnx.TensorProto.EXTERNAL
            entry.external_data.add(key="location", value="memory")
            array = np.frombuffer(memory(tensor), f"u{tensor.itemsize}").reshape(tensor.shape)
            external[name] = runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, types[name])
    return external


def _to_torch(value: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_dlpack(value)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)  # Booleans may come back as bytes.
