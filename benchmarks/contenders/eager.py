"""The model as it is."""

from typing import Any

from benchmarks.workloads import Workload


def warm_up(workload: Workload, model: Any) -> None:
    """Two short requests meet every shape and let allocators and CUDA graphs settle."""
    for seed in range(0 if workload.settings.cold else 2):
        workload.request(model, seed, steps=2)


def set_up(workload: Workload, model: Any) -> dict[str, Any]:
    warm_up(workload, model)
    return {}
