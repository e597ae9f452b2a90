"""Random packed weights."""

import torch

from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.packed import random_blocks


def packed(kind, outputs, inputs, dtype=torch.float32, *, compute=None, scales="rows", seed=0):
    """Return the arguments of `unpack`. For a byte format, `scales` is None, "one", "rows" or the length of a run."""
    noise, layout = torch.Generator().manual_seed(seed), LAYOUTS[kind]
    data, scale = random_blocks(kind, (outputs, inputs), noise), None
    if layout.step is None and (scales or layout.size > 1):
        run = scales if isinstance(scales, int) else 64 if layout.size > 1 else inputs
        shape = (1, 1) if scales == "one" and layout.size == 1 else (outputs, inputs // run)
        scale = (0.5 + torch.rand(shape, generator=noise)) / {"float8_e5m2": 2**14}.get(kind, 128)
    compute = compute or (torch.float32 if layout.step is None else torch.float16)
    return data, scale, kind, (outputs, inputs), compute, dtype
