"""A plain ONNX export of every stage on OpenVINO's CPU device."""

from functools import partial
from pathlib import Path

import openvino
import psutil
import torch

from benchmarks.contenders.exported import ONNX_FILE, Engine, Runtime, export_onnx, input_position, run_on


def load(folder: Path) -> Engine:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bf16 on processors that have it.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": torch.get_num_threads() > (psutil.cpu_count(logical=False) or 1),
    }
    model = openvino.Core().compile_model(folder / ONNX_FILE, "CPU", config)
    request = model.create_infer_request()
    # A port also answers to the names of any no-ops that follow it.
    names = [next(name for name in port.names if name.startswith("input_")) for port in model.inputs]
    positions = [input_position(name) for name in names]
    return lambda arrays: request.infer([arrays[position] for position in positions], share_inputs=True).to_tuple()


set_up = partial(run_on, Runtime("onnx", export_onnx, load))
