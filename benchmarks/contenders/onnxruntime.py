"""A plain ONNX export of every stage on ONNX Runtime's CPU provider."""

from functools import partial
from pathlib import Path

import onnxruntime
import torch

from benchmarks.contenders.exported import ONNX_FILE, Engine, Runtime, export_onnx, input_position, run_on


def load(folder: Path) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads spin within a run and sleep after it, when torch or another session needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / ONNX_FILE, options, providers=["CPUExecutionProvider"])
    positions = {port.name: input_position(port.name) for port in session.get_inputs()}
    return lambda arrays: session.run(None, {name: arrays[position] for name, position in positions.items()})


set_up = partial(run_on, Runtime("onnx", export_onnx, load))
