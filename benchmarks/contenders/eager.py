"""The model as it is."""

from typing import Any

from benchmarks.workloads import Workload


def warm_up(workload: Workload, model: Any) -> None:
    """A few requests, short if possible, meet every shape and let allocators and CUDA graphs settle."""
    for seed in range(0 if workload.settings.cold else 2 if workload.warm_up_steps else 4):
        workload.request(model, seed, workload.warm_up_steps)


def set_up(workload: Workload, model: Any) -> dict[str, Any]:
    warm_up(workload, model)
    return {}
