"""torch.compile on every stage, with frozen weights, channels-last convolutions, and static shapes unless they vary.

`whole=true` compiles a policy's whole sampling loop in place of its step, as LeRobot's `compile_model` does.
"""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch.utils._pytree import tree_map_only

from benchmarks import cache
from benchmarks.contenders.eager import warm_up
from benchmarks.workloads import Workload


def set_up(workload: Workload, model: Any, mode: str = "default", whole: bool = False) -> dict[str, Any]:
    folder = cache.folder_for(workload) / f"inductor-{mode}{'-whole' * whole}"
    if workload.settings.cold:
        shutil.rmtree(folder, ignore_errors=True)
    details = {"note": "warm compile cache"} if folder.exists() else {}
    # The process belongs to this contender, so global settings reach no other.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    torch._inductor.config.freezing = True
    for _, module, method in workload.stages(model, whole):
        for layer in module.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
                layout = torch.channels_last if layer.weight.ndim == 4 else torch.channels_last_3d
                layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
        compiled = torch.compile(getattr(module, method), mode=mode, dynamic=None if workload.settings.cold else False)
        copied = workload.settings.on_cuda and not workload.keeps_results
        setattr(module, method, _with_own_results(compiled) if copied else compiled)
    if workload.settings.on_cuda and workload.keeps_results:
        workload.run = _with_own_results(workload.run)  # CUDA graphs then keep their outputs for the whole request.
    warm_up(workload, model)
    return details


def _with_own_results(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay overwrites a CUDA graph's outputs.
        return tree_map_only(torch.Tensor, torch.clone, compiled(*args, **kwargs))

    return call
