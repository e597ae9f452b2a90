"""What the bookkeeping of torch, the Hugging Face libraries and ComfyUI means for a stage."""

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


def is_managed(module: nn.Module) -> bool:
    """Tell whether hooks fetch a module's weights for each call, or move or cache anything between its layers."""
    hook, inner = vars(module).get("_hf_hook"), (vars(item) for item in module.modules() if item is not module)
    return any(getattr(item, "offload", False) for item in getattr(hook, "hooks", [hook])) or any(
        "_hf_hook" in state or getattr(state.get("_diffusers_hook"), "hooks", None) for state in inner
    )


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


def execution_device(module: nn.Module) -> torch.device:
    """Return where a module runs. An offloaded one waits elsewhere."""
    hooked = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    placed = next((parameter.device for parameter in module.parameters() if not parameter.is_meta), "cpu")
    return torch.device(placed if hooked is None else hooked)
