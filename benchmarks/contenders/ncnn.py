"""Every stage converted by pnnx and run on ncnn in fp32. ncnn has no batch axis, so samples run one by one."""

import subprocess
from functools import partial
from pathlib import Path

import ncnn
import numpy as np
import pnnx
import torch

from benchmarks.contenders.exported import ONNX_FILE, Engine, FlatStage, Runtime, run_on

PARAM, WEIGHTS = "model.ncnn.param", "model.ncnn.bin"


def export(stage: FlatStage, inputs: list[torch.Tensor], folder: Path) -> None:
    # ncnn computes in floats, and a timestep must have a batch axis for pnnx to remove.
    sample = [tensor[:1] if tensor.ndim else tensor.float()[None] for tensor in inputs]
    torch.onnx.export(
        torch.export.export(stage, tuple(sample)), f=folder / ONNX_FILE, external_data=False, verbose=False
    )
    shapes = ",".join(str(list(tensor.shape)).replace(" ", "") for tensor in sample)
    command = [pnnx.EXEC_PATH, ONNX_FILE, f"inputshape={shapes}", "fp16=0"]
    status = subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode
    if status or not (folder / PARAM).exists():
        raise RuntimeError(f"pnnx cannot convert {type(stage.module).__name__} (exit status {status})")
    for path in folder.iterdir():
        if path.is_file() and path.name not in (PARAM, WEIGHTS):
            path.unlink()


def load(folder: Path) -> Engine:
    net = ncnn.Net()
    net.opt.num_threads = torch.get_num_threads()
    for lossy in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{lossy}", False)
    if net.load_param(str(folder / PARAM)) or net.load_model(str(folder / WEIGHTS)):
        raise RuntimeError("ncnn cannot load the converted model")

    def run_sample(arrays: list[np.ndarray]) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            for index, array in enumerate(arrays):
                # An in-place layer crashes on a borrowed input.
                extractor.input(f"in{index}", ncnn.Mat(array).clone())
            results = [extractor.extract(f"out{index}") for index in range(len(net.output_names()))]
            if any(status for status, _ in results):
                raise RuntimeError("ncnn cannot run the converted model")
            return [np.array(output) for _, output in results]

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        samples = [
            run_sample([np.ascontiguousarray(array[index] if array.ndim else array, np.float32) for array in arrays])
            for index in range(len(arrays[0]))
        ]
        return [np.stack(outputs) for outputs in zip(*samples, strict=True)]

    return run


set_up = partial(run_on, Runtime("ncnn", export, load))
