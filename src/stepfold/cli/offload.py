"""Put a pipeline on its device, whole or with diffusers' offloading. Hooks come last, after any LoRA's layers."""

import itertools
from typing import Any

import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from diffusers.hooks import apply_group_offloading
from diffusers.modular_pipelines.components_manager import custom_offload_with_hook
from transformers import PreTrainedModel

from stepfold.cli.loading import is_modular
from stepfold.cli.watching import is_denoiser
from stepfold.cli.weights.packed import is_gguf
from stepfold.cli.weights.placement import reads_its_layers
from stepfold.errors import UsageError


def place(pipe: Any, device: torch.device, offload: str | None, name: str) -> None:
    parts = {label: part for label, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    if offload is None:
        pipe.to(device, silence_dtype_warnings=True)
    elif offload == "model" and not is_modular(pipe) and pipe.model_cpu_offload_seq:
        pipe.enable_model_cpu_offload(device=device)
    elif offload == "model":  # With no order to go by, each part sends all the others back.
        hooks = [custom_offload_with_hook(label, part, device) for label, part in parts.items()]
        for hook, other in itertools.permutations(hooks, 2):
            hook.add_other_hook(other)
    else:
        for label, part in parts.items():
            is_encoder = isinstance(part, PreTrainedModel) and label not in getattr(
                pipe, "_exclude_from_cpu_offload", ()
            )
            if is_encoder or is_denoiser(label, part):
                _stream(part, device, offload, f"the {label} of {name}")
                continue
            # The rest are small, and some are entered by methods that no hook sees.
            part.to(device)
            if offload == "sequential":  # A pipeline asks its parts' hooks where it runs.
                add_hook_to_module(part, AlignDevicesHook(device))


def _stream(part: Any, device: torch.device, offload: str, described: str) -> None:
    quantiser = getattr(part, "quantization_method", None)
    if quantiser == "bitsandbytes":  # Its scales are no parameters, and would be left behind.
        raise UsageError(f"{described} is quantised with bitsandbytes, and moves only as a whole; give --offload model")
    readers = sorted({type(module).__name__ for module in part.modules() if reads_its_layers(module)})
    by_block = offload == "block" and not isinstance(part, PreTrainedModel)  # An encoder's blocks lie too deep.
    # accelerate cannot make a quantised weight again. Groups of one layer do the same job by moving it.
    if not (by_block or quantiser or any(map(is_gguf, part.modules()))) and (offload == "sequential" or readers):
        cpu_offload(part, device, offload_buffers=bool(part._parameters), preload_module_classes=readers)
        return
    if not getattr(part, "_supports_group_offloading", True):
        raise UsageError(f"diffusers cannot stream {described} in that way; give --offload model")
    level = {"offload_type": "block_level", "num_blocks_per_group": 1} if by_block else {"offload_type": "leaf_level"}
    # The last option keeps the host's copy, so that nothing is copied back.
    apply_group_offloading(part, device, **level, low_cpu_mem_usage=True)
