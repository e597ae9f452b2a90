"""Run PyTorch's own operator database through `torch.compile(backend="onnxrt")`: `python -m benchmarks.operators`.

Each operator is compiled on one sample, then called again on other values, which no check has seen.
"""

import argparse
import gc
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from stepfold import dynamo

# Their results are uninitialised memory.
_UNDEFINED = ("empty", "new_empty")


def survey(every: int) -> dict[str, list[str]]:
    """Return the names of every `every`-th operator that takes fp32 on the CPU, by outcome."""
    from torch.testing._internal.common_methods_invocations import op_db

    usable = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith(_UNDEFINED)]
    outcomes: dict[str, list[str]] = {"on the engine": [], "left in torch": [], "wrong": []}
    for op in usable[::every]:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            if outcome := _try(op):
                outcomes[outcome].append(op.full_name)
    return outcomes


def _try(op: Any) -> str | None:
    torch._dynamo.reset()
    gc.collect()
    samples = [s for s in op.sample_inputs("cpu", torch.float32) if isinstance(s.input, torch.Tensor)]
    if not samples:
        return None
    sample = max(samples[:8], key=lambda item: min(item.input.numel(), 64))
    fast = torch.compile(lambda *args, **kwargs: op.op(*args, **kwargs), backend="onnxrt")
    before = sum(stage.engine_calls for stage in dynamo.report().stages)
    for factor in (1.0, 0.5, -1.5):
        results = []
        for function in (op.op, fast):
            args, kwargs = tree_map_only(
                torch.Tensor, torch.clone, ((sample.input * factor, *sample.args), sample.kwargs)
            )
            torch.manual_seed(0)
            try:
                results.append(function(*args, **kwargs))
            except Exception:
                if function is fast:
                    return "wrong"
                break  # These values are outside the operator's domain.
        try:
            if len(results) == 2:
                torch.testing.assert_close(*results[::-1], rtol=1e-3, atol=1e-4, equal_nan=True)
        except AssertionError:
            return "wrong"
    ran = sum(stage.engine_calls for stage in dynamo.report().stages) > before
    return "on the engine" if ran else "left in torch"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take every n-th operator")
    found = survey(parser.parse_args().every)
    for outcome, names in found.items():
        print(f"{outcome}: {len(names)}", *(names if outcome == "wrong" else ()))
    raise SystemExit(bool(found["wrong"]))
