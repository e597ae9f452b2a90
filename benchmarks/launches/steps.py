"""One call of each denoiser, at its real size, on tensors that have no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor, nn


@dataclass
class Step:
    model: nn.Module
    arguments: dict[str, Any]  # The sample and the timestep come first. The other tensors are the same at each step.


def create(name: str, blocks: int | None, device: str) -> Step:
    """`blocks` cuts each stack of transformer blocks to that many."""
    with torch.device(device):
        step = STEPS[name](lambda real: min(real, blocks or real))
    step.model.eval().requires_grad_(False)
    step.arguments["return_dict"] = False
    return step


def _as_loaded(model: Any, dtype: torch.dtype) -> nn.Module:
    """Cast the weights as `from_pretrained` does, which leaves some in fp32."""
    wide = set(model._keep_in_fp32_modules or ())
    for name, module in model.named_modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            if wide.isdisjoint([*name.split("."), key]):
                setattr(module, key, nn.Parameter(weight.detach().to(dtype)))
    return model


def _bf16(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16)


def _sdxl(depth: Callable[[int], int]) -> Step:
    """1024 px, with guidance in a batch of two."""
    model = diffusers.UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, depth(2), depth(10)),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    arguments = {
        "sample": _bf16(2, 4, 128, 128).half(),
        "timestep": torch.empty(()),
        "encoder_hidden_states": _bf16(2, 77, 2048).half(),
        "added_cond_kwargs": {"text_embeds": _bf16(2, 1280).half(), "time_ids": _bf16(2, 6).half()},
    }
    return Step(_as_loaded(model, torch.float16), arguments)


def _flux(depth: Callable[[int], int]) -> Step:
    """1024 px, and a prompt of 512 tokens."""
    model = diffusers.FluxTransformer2DModel(num_layers=depth(19), num_single_layers=depth(38), guidance_embeds=True)
    arguments = {
        "hidden_states": _bf16(1, 4096, 64),
        "timestep": _bf16(1),
        "guidance": torch.empty(1),
        "pooled_projections": _bf16(1, 768),
        "encoder_hidden_states": _bf16(1, 512, 4096),
        "txt_ids": _bf16(512, 3),
        "img_ids": _bf16(4096, 3),
    }
    return Step(_as_loaded(model, torch.bfloat16), arguments)


def _qwen(depth: Callable[[int], int]) -> Step:
    """1328 px, and a prompt of 128 tokens with no padding."""
    model = diffusers.QwenImageTransformer2DModel(num_layers=depth(60))
    arguments = {
        "hidden_states": _bf16(1, 83 * 83, 64),
        "timestep": _bf16(1),
        "encoder_hidden_states": _bf16(1, 128, 3584),
        "img_shapes": [[(1, 83, 83)]],
    }
    return Step(_as_loaded(model, torch.bfloat16), arguments)


def _wan(depth: Callable[[int], int]) -> Step:
    """Wan 2.1 (1.3B): 81 frames of 832 by 480 px, and a prompt of 512 tokens."""
    model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=depth(30))
    arguments = {
        "hidden_states": _bf16(1, 16, 21, 60, 104),
        "timestep": torch.empty(1),
        "encoder_hidden_states": _bf16(1, 512, 4096),
    }
    return Step(_as_loaded(model, torch.bfloat16), arguments)


STEPS = {"sdxl": _sdxl, "flux": _flux, "qwen": _qwen, "wan": _wan}
