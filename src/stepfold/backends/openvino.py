"""The `openvino` backend, on the CPU in single precision."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfold.backends.base import Engine, Job
from stepfold.backends.onnx_reading import Linked
from stepfold.backends.ports import Port
from stepfold.backends.reexport import lower_for_onnx, onnx_versions, to_onnx
from stepfold.base.machine import fork_safe_lock, keep_in_forks
from stepfold.base.options import Runtime
from stepfold.base.tensors import memory
from stepfold.base.torch_private import storage_address
from stepfold.errors import UnavailableError, require

SIZES = "any"
COPIES_WEIGHTS = True

lower = lower_for_onnx


def probe(device: torch.device, runtime: Runtime) -> str:
    require("openvino")
    if device.type != "cpu":
        raise UnavailableError(f"the openvino backend takes tensors on the CPU, not on {device}; use another backend")
    return onnx_versions()


def build(job: Job) -> bytes:
    return to_onnx(job.graph, job.profile.usual)


def load(job: Job, artifact: bytes) -> Engine:
    # Detached, they keep their memory alive when a parameter is given other data.
    constants = {name: tensor.detach().contiguous() for name, tensor in job.constants.items()}
    names, copy = job.inputs, job.copy
    loaded = list(map(storage_address, constants.values())), _Runner(artifact, constants, copy)

    def engine(*inputs: Tensor) -> Sequence[Tensor]:
        nonlocal loaded
        # The runtime holds addresses, and a weight that is resized or put in shared memory moves.
        if (addresses := list(map(storage_address, constants.values()))) != loaded[0]:
            loaded = addresses, _Runner(artifact, constants, copy)
        return loaded[1](dict(zip(names, inputs, strict=True)))

    return engine


def open_file(path: Path, device: torch.device, runtime: Runtime, linked: Linked | None = None) -> "_Runner":
    return _Runner(linked.model.SerializeToString(), linked.constants, True) if linked else _Runner(path, {}, False)


class _Runner:
    provider = "OpenVINO"

    def __init__(self, source: bytes | Path, constants: Mapping[str, Tensor], copy: bool) -> None:
        openvino = require("openvino")
        core = openvino.Core()
        model = core.read_model(source)
        # Constants share these tensors' memory until the runtime rearranges them. An edit to one reloads the engine.
        self._constants = constants
        parameters = {item.get_friendly_name(): item for item in model.get_parameters()}
        for name in self._constants.keys() & parameters.keys() if copy else ():
            parameter = parameters.pop(name)
            constant = openvino.op.Constant(_share(self._constants[name], parameter), shared_memory=True)
            for reader in parameter.output(0).get_target_inputs():
                reader.replace_source_output(constant.output(0))
            model.remove_parameter(parameter)
        model.validate_nodes_and_infer_types()
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 wherever the processor has it.
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # Pinning would outlast the call, and confine torch's threads too.
            "PERFORMANCE_HINT": "LATENCY",
        }
        self._request = core.compile_model(model, "CPU", settings).create_infer_request()
        self._places = {name: (model.get_parameter_index(item), item) for name, item in parameters.items()}
        self.inputs = [_port(name, item.output(0)) for name, item in parameters.items()]
        self.outputs = [_port(item.get_any_name(), item) for item in model.outputs]
        self._lock = fork_safe_lock(awaited=True)
        keep_in_forks(self)
        self._bind(self._constants)

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        dense = {name: tensor.contiguous() for name, tensor in feeds.items()}
        with self._lock:
            self._bind(dense)
            self._request.infer(share_outputs=True)
            # The next run overwrites the request's outputs.
            return [_copy(self._request.get_output_tensor(i), port.dtype) for i, port in enumerate(self.outputs)]

    def _bind(self, tensors: Mapping[str, Tensor]) -> None:
        for name in tensors.keys() & self._places.keys():
            index, parameter = self._places[name]
            self._request.set_input_tensor(index, _share(tensors[name], parameter))


def _port(name: str, output: Any) -> Port:
    kind, shape = output.get_element_type(), output.get_partial_shape()
    dtype = torch.bfloat16 if kind.get_type_name() == "bf16" else torch.from_numpy(np.empty(0, kind.to_dtype())).dtype
    sizes = tuple(size.get_length() if size.is_static else None for size in shape) if shape.rank.is_static else None
    return Port(name, dtype, sizes)


def _share(tensor: Tensor, parameter: Any) -> Any:
    runtime = require("openvino")
    kind, shape = parameter.get_element_type(), runtime.Shape(list(tensor.shape))
    if not tensor.numel():
        return runtime.Tensor(kind, shape)
    return runtime.Tensor(np.frombuffer(memory(tensor), np.uint8), shape, kind)


def _copy(value: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(value.data.copy())
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor.to(dtype)
