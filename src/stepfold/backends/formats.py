"""What it takes to write a file."""

import torch

from stepfold.backends import ort
from stepfold.backends.trt.bindings import library
from stepfold.base.options import Runtime


def probe_format(format: str, device: torch.device, runtime: Runtime) -> None:
    """Raise if a model on this device cannot be written in the format, or its file cannot be checked."""
    if format == "tensorrt":
        library()  # TensorRT-RTX builds without a GPU.
    else:
        ort.probe(device, runtime)
