"""diffusers' own TaylorSeer cache on a model's transformer."""

from typing import Any

import torch
from diffusers.hooks import HookRegistry, TaylorSeerCacheConfig, apply_taylorseer_cache
from diffusers.models.cache_utils import CacheMixin

from benchmarks.contenders.eager import warm_up
from benchmarks.workloads import Workload


def set_up(workload: Workload, model: Any, interval: int = 3, order: int = 1) -> dict[str, Any]:
    # The lite mode skips whole blocks. The default forecasts only attention, and gains little.
    config = TaylorSeerCacheConfig(interval, max_order=order, taylor_factors_dtype=torch.float32, use_lite_mode=True)
    apply_taylorseer_cache(model.transformer, config)
    run = workload.run

    def run_afresh(*args: Any) -> torch.Tensor:
        HookRegistry.check_if_exists_or_initialize(model.transformer).reset_stateful_hooks()
        with CacheMixin.cache_context(model.transformer, "both"):
            return run(*args)

    workload.run = run_afresh
    warm_up(workload, model)
    return {}
