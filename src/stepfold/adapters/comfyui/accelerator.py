"""The engines of one ComfyUI model, which go whenever ComfyUI moves its weights."""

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
from stepfold.adapters.comfyui.site import Site
from stepfold.api import make_options
from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.formats import probe_format
from stepfold.base.options import Options
from stepfold.capture.walk import Wrapper
from stepfold.files.module import PLAN_SUFFIXES
from stepfold.reports import StageReport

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

    def options(self) -> Options:
        return make_options(backend=self.backend, memory=self.memory, cuda_graphs=self.cuda_graphs)


class Sentinel(nn.Module):
    """A layer with no weights, which tells when its model is unloaded, wholly or in part, or gets other LoRAs.

    A patcher's callbacks will not do: they miss partial unloading, and all that is done through another clone. To
    ComfyUI this is a loaded layer like any other, and being the smallest, it is among the first that it moves.
    """

    comfy_cast_weights = False
    weight = bias = None

    def __init__(self) -> None:
        super().__init__()
        self.comfy_patched_weights = True
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "Sentinel":
        for accelerator in list(_live.values()):
            if accelerator.sentinel is self:
                accelerator.release()
        return self


class Accelerator(Wrapper):
    def __init__(self, sentinel: Sentinel, settings: Settings, device: torch.device) -> None:
        self.sentinel, self._settings = sentinel, settings
        self.sites: dict[str, Site] = {}
        self._options = settings.options()
        if settings.backend != "auto":
            backends.get(settings.backend).probe(device, self._options.runtime)
        if settings.file:  # It is opened at the sampler's first step, long after this.
            is_plan = settings.file.suffix.lower() in PLAN_SUFFIXES
            probe_format("tensorrt" if is_plan else "onnx", device, self._options.runtime)
        self._files = open_files(settings.file) if settings.file else {}

    @classmethod
    def of(cls, patcher: Any, settings: Settings) -> "Accelerator":
        sentinel = getattr(patcher.model, _SENTINEL, None) or Sentinel()
        key = sentinel, settings, settings.file and settings.file.stat().st_mtime_ns
        found = _live.get(key) or cls(sentinel, settings, patcher.load_device)
        if not settings.exporting:
            _live[key] = found
        if not is_dynamic(patcher):
            patcher.model.add_module(_SENTINEL, sentinel)
        return found

    def wrapped(self) -> None:
        """A patch may hold its patcher, and so lead the guards here."""

    @contextlib.contextmanager
    def serving(self, name: str, module: nn.Module, method: str, patcher: Any) -> Iterator[None]:
        """Answer a method of one of the patcher's modules from engines, if ComfyUI holds the weights still."""
        if name not in self.sites:
            self.sites[name] = Site(name, self._options, self._files.get(name), exporting=self._settings.exporting)
        if reason := self._obstacle(patcher):
            self.sites[name].decline(reason)
            yield
            return
        objects = {key: item for key, item in patcher.object_patches.items() if key.startswith("diffusion_model")}
        attached = [item for item in (objects, patcher.weight_wrapper_patches) if item]
        if name in self._files:
            self._files[name].has_lora = bool(patcher.patches)
        with self.sites[name].serving(module, method, attached):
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
        if is_dynamic(patcher):
            return "ComfyUI streams its weights; start ComfyUI with --disable-dynamic-vram"
        if getattr(patcher.model, _SENTINEL, None) is not self.sentinel:
            return "this is a copy that another node made; put the stepfold node after that one"
        if patcher.model.model_lowvram:
            return "ComfyUI has loaded only part of it, for lack of memory"
        if patcher.hook_patches:
            return "hook LoRAs change its weights between calls"
        if "torch_compile_kwargs" in patcher.model_options:
            return "torch.compile has been applied to it too; remove one of the two nodes"
        return None


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and patcher.is_dynamic()
