"""Triton kernels for NVIDIA GPUs, and the passes that put them in a graph of static shapes.

Only this file and `choice` can be imported without Triton.
"""

import logging
from functools import cache

import torch

from stepfold.errors import summarise


@cache
def supported(device: torch.device) -> bool:
    """Tell whether the kernels can run. Triton needs a C compiler, and has no bf16 before Ampere."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver here, and passes on whatever goes wrong.
        logging.getLogger("stepfold").info("Triton cannot run, so torch's own kernels will: %s", summarise(error))
        return False
    return True
