"""DeepCache on a pipeline's UNet."""

from typing import Any

from DeepCache import DeepCacheSDHelper

from benchmarks.contenders.eager import warm_up
from benchmarks.workloads import Workload


def set_up(workload: Workload, model: Any, interval: int = 3, branch: int = 0) -> dict[str, Any]:
    helper = DeepCacheSDHelper(model)
    helper.set_params(cache_interval=interval, cache_branch_id=branch)
    helper.enable()
    warm_up(workload, model)
    return {}
