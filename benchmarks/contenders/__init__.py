"""The contenders. Each is a module with `set_up(workload, model, **options) -> details`, imported when needed."""

import json
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from benchmarks.workloads import Workload

BASELINES = ("eager", "inductor", "onnxruntime", "openvino")
CACHES = ("deepcache", "cachedit", "taylorseer")
KINDS = (*BASELINES, "ncnn", "stepfold", *CACHES)
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


@dataclass(frozen=True)
class Contender:
    name: str
    kind: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, name: str) -> "Contender":
        """Read `KIND[:KEY=VALUE]...`. A value is JSON where it can be, and a string otherwise."""
        kind, *pairs = name.split(":")
        if kind not in KINDS:
            raise ValueError(f"unknown contender {kind!r}; choose from {', '.join(KINDS)}")
        if not all("=" in pair for pair in pairs):
            raise ValueError(f"{name!r}: write options as {kind}:KEY=VALUE")
        return cls(name, kind, {key: _value(text) for key, text in (pair.split("=", 1) for pair in pairs)})

    @property
    def is_lossy(self) -> bool:
        return self.kind in CACHES or "min_psnr" in self.options

    @property
    def environment(self) -> dict[str, str]:
        """Variables that the contender's process needs from its start."""
        # Where torch does only the glue, its idle OpenMP threads must not spin on the runtime's cores.
        # ncnn runs on OpenMP itself, and on an idle machine passive waits slow it by a fifth.
        glue_only = self.kind in ("onnxruntime", "openvino")
        return NO_TELEMETRY | ({"OMP_WAIT_POLICY": "PASSIVE"} if glue_only else {})

    def set_up(self, workload: Workload, model: Any) -> dict[str, Any]:
        """Change `model` in place and warm it up. Return JSON data; its `note` goes in the table."""
        details: dict[str, Any] = import_module(f"{__name__}.{self.kind}").set_up(workload, model, **self.options)
        return details


def default_names(workload: Workload) -> list[str]:
    if workload.settings.on_cuda:
        return ["inductor:mode=reduce-overhead", "inductor:mode=max-autotune", "stepfold"]
    return [kind for kind in KINDS if kind not in CACHES and (kind != "ncnn" or workload.suits_ncnn)]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
