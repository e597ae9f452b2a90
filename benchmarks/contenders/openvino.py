"""A plain ONNX export of every stage on OpenVINO's CPU device.

`precision` is `f32`, `bf16` or `default`, which leaves the choice to OpenVINO: bf16 on a processor that has it. Without
the option, an fp32 race has `f32` and any other has `default`.
"""

from functools import partial
from pathlib import Path
from typing import Any

import openvino
import psutil
import torch

from benchmarks.contenders.exported import ONNX_FILE, Engine, Runtime, export_onnx, input_position, run_on
from benchmarks.workloads import Workload

_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def load(precision: str, used: set[str], folder: Path) -> Engine:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        **({} if precision == "default" else {"INFERENCE_PRECISION_HINT": precision}),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": torch.get_num_threads() > (psutil.cpu_count(logical=False) or 1),
    }
    model = openvino.Core().compile_model(folder / ONNX_FILE, "CPU", config)
    used.add(_TYPES[model.get_property("INFERENCE_PRECISION_HINT").get_type_name()])
    request = model.create_infer_request()
    # A port also answers to the names of any no-ops that follow it.
    names = [next(name for name in port.names if name.startswith("input_")) for port in model.inputs]
    positions = [input_position(name) for name in names]
    return lambda arrays: request.infer([arrays[position] for position in positions], share_inputs=True).to_tuple()


def set_up(workload: Workload, model: Any, precision: str = "") -> dict[str, Any]:
    precision, used = precision or ("f32" if workload.settings.dtype == "float32" else "default"), set[str]()
    details = run_on(Runtime("onnx", export_onnx, partial(load, precision, used)), workload, model)
    return details | {"precision": min(used, default=precision)}
