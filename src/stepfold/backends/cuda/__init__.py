"""Triton kernels for NVIDIA GPUs, and the passes that put them in a graph of static shapes.

Only this file and `choice` can be imported without Triton.
"""

import logging
from functools import cache

import torch

from stepfold.errors import summarise

# Triton cannot compile bf16 before Ampere. On Turing it is used only for packed weights, in the other types.
AMPERE, TURING = (8, 0), (7, 5)


@cache
def supported(device: torch.device, oldest: tuple[int, int] = AMPERE) -> bool:
    """Tell whether the kernels can run. Triton needs a C compiler."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < oldest:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver here, and passes on whatever goes wrong.
        logging.getLogger("stepfold").info("Triton cannot run, so torch's own kernels will: %s", summarise(error))
        return False
    return True
