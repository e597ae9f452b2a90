"""cache-dit's DBCache on a model's transformer, with its TaylorSeer calibrator unless `order` is 0."""

from typing import Any

import cache_dit

from benchmarks.workloads import Workload


def set_up(workload: Workload, model: Any, threshold: float = 0.08, order: int = 1, warm: int = 4) -> dict[str, Any]:
    # Its default of eight leading blocks is more than a small model has. Given the steps, it resets itself.
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1,
        residual_diff_threshold=threshold,
        max_warmup_steps=warm,
        num_inference_steps=workload.steps,
    )
    calibrator = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
    cache_dit.enable_cache(model.transformer, cache_config=config, calibrator_config=calibrator)
    for seed in range(2):
        workload.request(model, seed)
    return {}
