"""Every stage of every family runs on an engine, and docs/models.md says so."""

import math

import pytest
from filelock import FileLock
from helpers import ROOT, agree, slow, stages
from more_pipelines import PIPELINES

import stepfold

TABLE = ROOT / "docs" / "models.md"
ALSO = {"onnxruntime": ["sd15", "pixart", "hunyuan_dit"], "openvino": ["sdxl"]}
CASES = [(name, "auto") for name in PIPELINES] + [("flux", "onnxruntime")]
CASES += [slow(name, backend) for backend, names in ALSO.items() for name in names]


@pytest.mark.parametrize(("family", "backend"), CASES)
def test_every_stage_runs_on_an_engine(family, backend, request):
    (pipe, call), (reference, _) = PIPELINES[family](), PIPELINES[family]()
    stepfold.accelerate(pipe, backend=backend, strict=True, progress=False)
    report = stepfold.warmup(pipe, lambda seed: call(pipe, seed))
    assert report.note is None
    agree(pipe, reference, lambda target: call(target, 77), 2e-2 if "half" in family else 1e-4)

    found = dict(sorted(stages(pipe).items()))
    assert all(stage.engine_calls for stage in found.values())
    (used,) = {stage.backend for stage in found.values()}
    row = f"| {family} | {used} | {', '.join(f'`{name}`' for name in found)} |"
    if request.config.getoption("--write-docs"):
        errors = ", ".join(f"1e{math.ceil(math.log10(s.error))}" if s.error else "0" for s in found.values())
        with FileLock(request.config.cache.mkdir("docs") / "lock"):
            lines = [line for line in TABLE.read_text().splitlines() if not line.startswith(f"| {family} | {used} |")]
            start = next(i for i, line in enumerate(lines) if line.startswith("| ---")) + 1
            TABLE.write_text("\n".join([*lines[:start], *sorted([*lines[start:], f"{row} {errors} |"])]) + "\n")
    assert row in TABLE.read_text(), "run `pytest tests/runtime/test_families.py -m '' --write-docs`"
