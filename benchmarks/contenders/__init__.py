"""The contenders. Each is a module with `set_up(workload, model, **options) -> details`, imported when needed."""

import json
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from benchmarks.solvers import SOLVERS
from benchmarks.workloads import Workload
from benchmarks.workloads.lerobot import Chunk
from benchmarks.workloads.packed import PackedFlux

BASELINES = ("eager", "inductor", "onnxruntime", "openvino", "ggml")
CACHES = ("deepcache", "cachedit", "taylorseer")
KINDS = (*BASELINES, "ncnn", "stepfold", *CACHES)
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


@dataclass(frozen=True)
class Contender:
    name: str
    kind: str
    options: dict[str, Any]
    sampler: str | None = None
    steps: int | None = None

    @classmethod
    def parse(cls, name: str) -> "Contender":
        """Read `KIND[:KEY=VALUE]...`. A value is JSON where it can be, and a string otherwise.

        Every kind takes `sampler` and `steps`, in place of the race's own.
        """
        kind, *pairs = name.split(":")
        if kind not in KINDS:
            raise ValueError(f"unknown contender {kind!r}; choose from {', '.join(KINDS)}")
        if not all("=" in pair for pair in pairs):
            raise ValueError(f"{name!r}: write options as {kind}:KEY=VALUE")
        options = {key: _value(text) for key, text in (pair.split("=", 1) for pair in pairs)}
        sampler, steps = options.pop("sampler", None), options.pop("steps", None)
        if sampler not in (None, *SOLVERS):
            raise ValueError(f"{name!r}: choose a sampler from {', '.join(SOLVERS)}")
        if steps is not None and not (type(steps) is int and steps > 0):
            raise ValueError(f"{name!r}: steps must be a whole number, at least 1")
        return cls(name, kind, options, sampler, steps)

    @property
    def is_lossy(self) -> bool:
        return self.kind in CACHES or "min_psnr" in self.options or bool(self.sampler or self.steps)

    @property
    def environment(self) -> dict[str, str]:
        """Variables that the contender's process needs from its start."""
        # Where torch does only the glue, its idle OpenMP threads must not spin on the runtime's cores.
        # ncnn runs on OpenMP itself, and on an idle machine passive waits slow it by a fifth.
        glue_only = self.kind in ("onnxruntime", "openvino")
        return NO_TELEMETRY | ({"OMP_WAIT_POLICY": "PASSIVE"} if glue_only else {})

    def set_up(self, workload: Workload, model: Any) -> dict[str, Any]:
        """Change `model` and `workload` in place and warm it up. Return JSON data; its `note` goes in the table.

        So does its `precision`: the type that its products run in, where that may not be the race's.
        """
        if self.sampler:
            workload.use_solver(model, self.sampler)
        workload.steps = self.steps or workload.steps
        details: dict[str, Any] = import_module(f"{__name__}.{self.kind}").set_up(workload, model, **self.options)
        return details


def default_names(workload: Workload) -> list[str]:
    if isinstance(workload, Chunk):
        peer = "inductor:mode=reduce-overhead" if workload.settings.on_cuda else "inductor"
        return [peer, *[f"{peer}:whole=true"] * bool(workload.loop_names), "stepfold"]
    if workload.settings.on_cuda:
        return ["inductor:mode=reduce-overhead", "inductor:mode=max-autotune", "stepfold"]
    if isinstance(workload, PackedFlux):
        return ["inductor", "stepfold", "stepfold:dense=true"]
    plain = workload.settings.dtype == "float32"
    # On a processor with bfloat16, OpenVINO runs an fp32 model in that unless it is told otherwise.
    narrower = ["openvino:precision=default"] * (plain and torch.cpu._is_avx512_bf16_supported())
    return ["inductor", "onnxruntime", "openvino", *narrower, *["ncnn"] * workload.suits_ncnn, "stepfold"]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
