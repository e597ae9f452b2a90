"""How a command accelerates its model."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from stepfold import api, backends
from stepfold.base.options import Runtime
from stepfold.cli.model import Model, find_device
from stepfold.reports import Report


@dataclass(frozen=True)
class Speed:
    backend: str
    cache_dir: Path | None
    memory: str
    min_psnr: float | None
    search_seconds: float | None

    @classmethod
    def parse(cls, arguments: argparse.Namespace, backend: str) -> "Speed":
        if backend != "auto":
            backends.get(backend)
        memory = "low" if arguments.low_memory else "default"
        cache_dir = arguments.cache_dir and arguments.cache_dir.absolute()
        return cls(backend, cache_dir, memory, arguments.min_psnr, arguments.search_seconds)

    def probe(self, device: str) -> None:
        """Raise if the backend cannot run on the device. It needs no model."""
        place, runtime = find_device(device), Runtime.parse(self.cache_dir)
        if self.backend != "auto":
            backends.get(self.backend).probe(place, runtime)

    def accelerate(self, model: Model, progress: bool = True) -> None:
        api.accelerate(
            model.pipe, backend=self.backend, cache_dir=self.cache_dir, memory=self.memory, progress=progress
        )

    def displaced(self, report: Report) -> list[str]:
        """Return a line for each stage that the backend which was named has left to the torch backend."""
        moved = [stage for stage in report.stages if stage.backend == "torch" != self.backend]
        reasons = {stage.name: stage.trials.get(f"step: {self.backend}") for stage in moved}
        return [f"{name} ran on torch, not {self.backend}: {reason}" for name, reason in reasons.items() if reason]

    def warm_up(self, model: Model, prompts: list[str | None]) -> Report:
        def run(seed: int) -> object:
            return model.make(prompts[seed % len(prompts)], seed).arrays()

        return api.warmup(model.pipe, run, min_psnr=self.min_psnr, search_seconds=self.search_seconds)
