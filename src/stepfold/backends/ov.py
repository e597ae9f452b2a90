"""The `openvino` backend, on the CPU in single precision."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.base import Engine
from stepfold.backends.reexport import lower_for_onnx, onnx_versions, to_onnx
from stepfold.errors import UnavailableError, require
from stepfold.graph import placeholders, results, spec
from stepfold.tensors import memory

SPECIALISES = False
COPIES_WEIGHTS = True

lower = lower_for_onnx
build = to_onnx


def probe(device: torch.device) -> str:
    require("openvino")
    if device.type != "cpu":
        raise UnavailableError(f"the openvino backend takes tensors on the CPU, not on {device}; use another backend")
    return onnx_versions()


def load(graph: Graph, artifact: bytes, constants: Mapping[str, Tensor], device: torch.device, copy: bool) -> Engine:
    runtime = require("openvino")
    core = runtime.Core()
    model = core.read_model(artifact)
    # Constants share these tensors' memory until the runtime rearranges them. An edit to one reloads the engine.
    dense = {name: tensor.contiguous() for name, tensor in constants.items()}
    parameters = {name: item for item in model.get_parameters() for name in item.output(0).get_names()}
    if copy:
        for name in dense.keys() & parameters.keys():
            parameter = parameters.pop(name)
            constant = runtime.op.Constant(_share(dense[name], parameter), shared_memory=True)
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
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    ports = {name: (model.get_parameter_index(item), item) for name, item in parameters.items()}
    names = [str(node.target) for node in placeholders(graph) if node.target not in constants]
    dtypes = [spec(node).dtype for node in results(graph)]
    lock = threading.Lock()

    def bind(tensors: Mapping[str, Tensor]) -> None:
        for name in tensors.keys() & ports.keys():
            request.set_input_tensor(ports[name][0], _share(tensors[name], ports[name][1]))

    def engine(*inputs: Tensor, _alive: Any = dense) -> Sequence[Tensor]:
        held = {name: tensor.contiguous() for name, tensor in zip(names, inputs, strict=True)}
        with lock:
            bind(held)
            request.infer(share_outputs=True)
            # The next run overwrites the request's outputs.
            return [_copy(request.get_output_tensor(i), dtype) for i, dtype in enumerate(dtypes)]

    bind(dense)
    return engine


def _share(tensor: Tensor, parameter: Any) -> Any:
    runtime = require("openvino")
    kind, shape = parameter.get_element_type(), runtime.Shape(list(tensor.shape))
    if not tensor.numel():
        return runtime.Tensor(kind, shape)
    return runtime.Tensor(np.frombuffer(memory(tensor), np.uint8), shape, kind)


def _copy(value: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(value.data.copy())
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor.to(dtype)
