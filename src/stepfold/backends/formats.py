"""The runtime that each format of file needs."""

import torch

from stepfold.backends import ort
from stepfold.backends.trt.bindings import library
from stepfold.base.options import Runtime


def probe_format(format: str, device: torch.device, runtime: Runtime) -> None:
    """Raise if the runtime that builds, checks and runs this format is missing, or unfit for the device."""
    if format == "tensorrt":
        library()  # TensorRT-RTX builds without a GPU.
    else:
        ort.probe(device, runtime)
