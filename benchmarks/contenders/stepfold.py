"""stepfold, from an empty store."""

import atexit
import shutil
import sys
import tempfile
from typing import Any

import stepfold
from benchmarks.workloads import Workload


def set_up(workload: Workload, model: Any, **options: Any) -> dict[str, Any]:
    store = tempfile.mkdtemp(prefix="stepfold-benchmark-")
    atexit.register(shutil.rmtree, store, ignore_errors=True)
    goal = {name: options.pop(name) for name in ("min_psnr", "search_seconds", "methods") if name in options}
    stepfold.accelerate(model, **{"cache_dir": store, **options})
    report = stepfold.warmup(model, lambda seed: workload.request(model, seed), **goal)
    print(report, file=sys.stderr)
    if not any(stage.engine_calls for stage in report.stages):
        raise RuntimeError("no stage ran on an engine")
    return {"report": report.to_dict()}
