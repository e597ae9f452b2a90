"""stepfold, from an empty store. `source=FOLDER` takes the package from another checkout's `src`.

`dense=true` first widens a GGUF transformer's weights, to show what keeping them packed costs.
"""

import atexit
import shutil
import sys
import tempfile
from typing import Any

from benchmarks.workloads import Workload


def set_up(workload: Workload, model: Any, source: str = "", dense: bool = False, **options: Any) -> dict[str, Any]:
    sys.path[:0] = [source] if source else []
    import stepfold

    if not stepfold.__file__.startswith(source):
        raise RuntimeError(f"stepfold came from {stepfold.__file__}; give the absolute path of a checkout's src")
    if dense:
        model.transformer.dequantize()
    store = tempfile.mkdtemp(prefix="stepfold-benchmark-")
    atexit.register(shutil.rmtree, store, ignore_errors=True)
    goal = {name: options.pop(name) for name in ("min_psnr", "search_seconds", "methods") if name in options}
    stepfold.accelerate(model, **{"cache_dir": store, **options})
    if workload.settings.cold:
        atexit.register(lambda: print(stepfold.report(model), file=sys.stderr))
        return {}
    report = stepfold.warmup(model, lambda seed: workload.request(model, seed), **goal)
    print(report, file=sys.stderr)
    if not any(stage.engine_calls for stage in report.stages):
        raise RuntimeError("no stage ran on an engine")
    return {"report": report.to_dict()}
