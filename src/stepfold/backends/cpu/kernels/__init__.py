"""CPU kernels that sum in single precision, written in Numba on explicit vectors and run on torch's own thread pool."""

import torch


def supported() -> bool:
    """Tell whether this processor has the vector instructions that the kernels were written for."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
