"""The arithmetic in an eager request."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.workloads.base import Workload, components


def count_flops(workload: Workload, model: Any) -> int:
    """Count requests of one and two steps, and extend the line: every step does the same work."""
    for module in components(model):
        module.requires_grad_(False)  # The counter's hooks fail on views of parameters under no_grad.
    one, two = (_count(workload, model, steps) for steps in (1, 2))
    return one + (two - one) * (workload.steps - 1)


def _count(workload: Workload, model: Any, steps: int) -> int:
    missing = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=missing) as counter:
        workload.request(model, 0, steps)
    return counter.get_total_flops()


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return int(sdpa_flop_count(query, key, value))
