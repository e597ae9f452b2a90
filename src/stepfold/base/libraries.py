"""What the bookkeeping of torch, the Hugging Face libraries and ComfyUI means for a stage."""

from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch
from torch import nn

# Where accelerate's hooks keep the method that they wrap.
WRAPPED_FORWARD = "_old_forward"

# Attributes that do not take part in a forward pass: where a checkpoint came from, and hooks for saving or training.
INERT_ATTRIBUTES = frozenset(
    {
        *("_name_or_path", "name_or_path", "_commit_hash", "_class_name", "_use_default_values", "architectures"),
        *("_diffusers_version", "transformers_version", "_non_persistent_buffers_set"),
        *("_backward_hooks", "_backward_pre_hooks", "_is_full_backward_hook", "_is_hf_initialized"),
        *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
        *("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"),
        # ComfyUI's accounts of what it has loaded.
        *("current_weight_patches_uuid", "model_loaded_weight_memory", "model_offload_buffer_memory"),
        *("lowvram_patch_counter", "comfy_patched_weights"),
    }
)
# What ComfyUI's dynamic VRAM keeps on a layer, and rewrites as pages come and go. The layer's lender answers for it.
PAGING_ATTRIBUTES = frozenset(
    {
        *("_pin_state", "_pins", "_prefetch", "_v", "_v_signature", "_v_weight", "_v_bias"),
        *("weight_lowvram_function", "bias_lowvram_function"),
    }
)


def is_managed(module: nn.Module) -> bool:
    """Tell whether hooks fetch a module's weights for each call, or move or cache anything between its layers."""
    hook, inner = vars(module).get("_hf_hook"), (vars(item) for item in module.modules() if item is not module)
    return any(getattr(item, "offload", False) for item in getattr(hook, "hooks", [hook])) or any(
        "_hf_hook" in state or getattr(state.get("_diffusers_hook"), "hooks", None) for state in inner
    )


def weight_hooks(module: nn.Module) -> list[Any]:
    """Return a module's own hooks that fetch or cast weights for each call."""
    state = vars(module)
    if "_hf_hook" not in state and "_diffusers_hook" not in state:
        return []
    hook, named = state.get("_hf_hook"), getattr(state.get("_diffusers_hook"), "hooks", {})
    found = [item for item in getattr(hook, "hooks", [hook]) if getattr(item, "offload", False)]
    return found + [named[name] for name in ("group_offloading", "layerwise_casting") if name in named]


def is_parallel(module: nn.Module) -> bool:
    """Tell whether diffusers' `enable_parallelism` has spread a model over several ranks."""
    return vars(module).get("_parallel_config") is not None


def shards_arguments(module: nn.Module) -> bool:
    """Tell whether a hook of diffusers' context parallelism cuts up what a module is called with."""
    return any(name.startswith("cp_input") for name in getattr(vars(module).get("_diffusers_hook"), "hooks", ()))


def gathers_own_sizes(code: Iterable[CodeType]) -> bool:
    """Tell from a call's code that diffusers is asking the ranks for their shares of tensors that it has cut up."""
    return {"shard_anything", "gather_size_by_comm"} <= {item.co_name for item in code}


def has_cache(module: nn.Module) -> bool:
    """Tell whether diffusers' hooks keep anything from one of a module's calls to the next."""
    named = (getattr(vars(layer).get("_diffusers_hook"), "hooks", {}) for layer in module.modules())
    return any(getattr(hook, "_is_stateful", False) for hooks in named for hook in hooks.values())


def hook_obstacle(module: nn.Module) -> str | None:
    """Say why no graph can stand for what the hooks in a module do, if that is so."""
    layers = list(module.modules())
    devices = {getattr(vars(layer).get("_hf_hook"), "execution_device", None) for layer in layers} - {None}
    if len(set(map(torch.device, devices))) > 1:  # type: ignore[arg-type]
        return "hooks spread it over several devices"
    hooks = [hook for layer in layers for hook in weight_hooks(layer) if hasattr(hook, "group")]
    groups = [group for hook in hooks for group in (hook.group, hook.next_group) if group]
    leaders = {leader for group in groups for leader in (group.onload_leader, group.offload_leader)} - {None}
    return None if leaders <= set(layers) else "its weights are fetched together with those of layers outside it"


def without_fetching(method: Any) -> Any:
    """Take off the decorator with which an autoencoder's method has an offloading hook fetch its weights first."""
    function = getattr(method, "__func__", None)
    if getattr(getattr(function, "__code__", None), "co_qualname", "") != "apply_forward_hook.<locals>.wrapper":
        return method
    return method.__wrapped__.__get__(method.__self__)


def fetch_weights(module: nn.Module, method: Any) -> None:
    """Do what `without_fetching` leaves out."""
    if hasattr(hook := vars(module).get("_hf_hook"), "pre_forward") and without_fetching(method) is not method:
        hook.pre_forward(module)  # type: ignore[union-attr]


def unclipped_results(scheduler: Any) -> list[tuple[float, float]]:
    """If a diffusers scheduler clips the picture that each step predicts, return the results that it leaves alone.

    For each of its timesteps they are those within a width of a multiple of the sample: first the multiple.
    """
    config = getattr(scheduler, "config", None)
    if not (getattr(config, "clip_sample", False) and hasattr(scheduler, "alphas_cumprod")):
        return []
    limit, kind = getattr(config, "clip_sample_range", 1.0), getattr(config, "prediction_type", "epsilon")
    shares = scheduler.alphas_cumprod.cpu()[scheduler.timesteps.cpu().long()].tolist()
    scales = [(share**0.5, max(1 - share, 1e-12) ** 0.5) for share in shares]
    if kind == "epsilon":
        return [(1 / noise, limit * signal / noise) for signal, noise in scales]
    return [(signal / noise, limit / noise) if kind == "v_prediction" else (0.0, limit) for signal, noise in scales]


def execution_device(module: nn.Module) -> torch.device:
    """Return where a module runs. An offloaded one waits elsewhere."""
    hooked = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    placed = next((parameter.device for parameter in module.parameters() if not parameter.is_meta), "cpu")
    return torch.device(placed if hooked is None else hooked)
