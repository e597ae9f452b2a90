"""What the bookkeeping of torch, the Hugging Face libraries and ComfyUI means for a stage."""

from typing import Any

import torch
from torch import nn

# Where accelerate's hooks keep the method that they wrap.
WRAPPED_FORWARD = "_old_forward"
# Hooks that move weights between devices, or keep state between steps.
HOOK_ATTRIBUTES = ("_hf_hook", "_diffusers_hook")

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


def is_traceable_hook(hook: Any) -> bool:
    """Tell whether a forward hook only computes: torch's weight normalisation, or transformers' output collection."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.nn.utils.", "transformers.utils."))


def has_library_hook(module: nn.Module) -> bool:
    state = vars(module)
    return "_hf_hook" in state or bool(getattr(state.get("_diffusers_hook"), "hooks", None))


def streams_weights(module: nn.Module) -> bool:
    """Tell whether a hook fetches this module's weights for each call."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(item, "offload", False) for item in getattr(hook, "hooks", [hook]))


def execution_device(module: nn.Module) -> torch.device:
    """Return where a module runs. An offloaded one waits elsewhere."""
    hooked = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    placed = next((parameter.device for parameter in module.parameters() if not parameter.is_meta), "cpu")
    return torch.device(placed if hooked is None else hooked)
