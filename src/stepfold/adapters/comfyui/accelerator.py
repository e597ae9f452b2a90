"""The engines of one ComfyUI model, which go whenever ComfyUI unloads it."""

import contextlib
import gc
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from stepfold import backends
from stepfold.adapters.comfyui.files import open_files
from stepfold.adapters.comfyui.sentinel import Sentinel
from stepfold.adapters.comfyui.site import Occasion, Site
from stepfold.api import make_options
from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.formats import probe_format
from stepfold.base.options import Options
from stepfold.capture.walk import Wrapper
from stepfold.files.module import PLAN_SUFFIXES
from stepfold.reports import StageReport
from stepfold.weights.packed import is_subclass

_SENTINEL = "stepfold_sentinel"
# Nodes' outputs own the accelerators. Outputs with the same model and settings share one.
_live: "WeakValueDictionary[Hashable, Accelerator]" = WeakValueDictionary()


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    memory: str = "default"
    cuda_graphs: bool = True
    file: Path | None = None
    exporting: bool = False

    @property
    def uses_files(self) -> bool:
        return self.exporting or self.file is not None

    def options(self) -> Options:
        return make_options(backend=self.backend, memory=self.memory, cuda_graphs=self.cuda_graphs)


class Accelerator(Wrapper):
    def __init__(self, sentinel: Sentinel, settings: Settings, device: torch.device) -> None:
        self.sentinel, self._settings, self.device = sentinel, settings, device
        self.sites: dict[str, Site] = {}
        self._options = settings.options()
        if settings.backend != "auto":
            backends.get(settings.backend).probe(device, self._options.runtime)
        if settings.file:  # It is opened at the sampler's first step, long after this.
            is_plan = settings.file.suffix.lower() in PLAN_SUFFIXES
            probe_format("tensorrt" if is_plan else "onnx", device, self._options.runtime)
        self._files = open_files(settings.file) if settings.file else {}
        sentinel.tell(self)

    @classmethod
    def of(cls, patcher: Any, settings: Settings) -> "Accelerator":
        sentinel = getattr(patcher.model, _SENTINEL, None) or Sentinel()
        key = sentinel, settings, patcher.load_device, settings.file and settings.file.stat().st_mtime_ns
        found = _live.get(key) or cls(sentinel, settings, patcher.load_device)
        if not settings.exporting:
            _live[key] = found
        patcher.model.add_module(_SENTINEL, sentinel)
        return found

    def wrapped(self) -> None:
        """A patch may hold its patcher, and so lead the guards here."""

    @contextlib.contextmanager
    def serving(
        self, name: str, module: nn.Module, method: str, patcher: Any, schedule: Callable[[], object] | None = None
    ) -> Iterator[None]:
        """Answer a method of one of the patcher's modules from engines."""
        if name not in self.sites:
            file, exporting = self._files.get(name), self._settings.exporting
            self.sites[name] = Site(name, self._options, self.device, file, exporting=exporting)
        unfit = _obstacle_to_files(module, patcher) if self._settings.uses_files else None
        if reason := self._obstacle(patcher) or (unfit if self._settings.exporting else None):
            self.sites[name].decline(reason)
            yield
            return
        objects = {key: item for key, item in patcher.object_patches.items() if key.startswith("diffusion_model")}
        attached = [item for item in (objects, patcher.weight_wrapper_patches) if item]
        if name in self._files:
            self._files[name].has_lora, self._files[name].obstacle = bool(patcher.patches), unfit
        with self.sites[name].serving(module, method, Occasion(attached, is_streamed(patcher), schedule)):
            yield

    def release(self) -> None:
        if not self.sites or sys.is_finalizing():
            return
        self._options = self._settings.options()  # The old ones hold the GPU's scratch memory and graph pool.
        if sum(site.release(self._options) for site in self.sites.values()):
            gc.collect()  # ComfyUI next measures the free memory, or looks for models that outlive their patchers.
            buffers.trim(False)

    __del__ = release

    def rows(self) -> list[StageReport]:
        return [row for site in self.sites.values() for row in site.rows()]

    def _obstacle(self, patcher: Any) -> str | None:
        if patcher.hook_patches:
            return "hook LoRAs change its weights between calls"
        if getattr(patcher.model, _SENTINEL, None) is not self.sentinel:
            return "this is a copy that another node made; put the stepfold node after that one"
        if "torch_compile_kwargs" in patcher.model_options:
            return "torch.compile has been applied to it too; remove one of the two nodes"
        return None


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and patcher.is_dynamic()


def is_streamed(patcher: Any) -> bool:
    return is_dynamic(patcher) or patcher.model.model_lowvram


def _obstacle_to_files(module: nn.Module, patcher: Any) -> str | None:
    """A file is written from, and compared with, dense weights that have their LoRAs merged in."""
    if is_streamed(patcher):
        return "a file needs the whole model in memory, and ComfyUI has loaded only part of it"
    if any(map(is_subclass, module.parameters())):
        return "a file cannot hold quantised weights; load the model from an unquantised checkpoint"
    return None
