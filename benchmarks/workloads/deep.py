"""Transformers with all of their layers and two of their heads, without text encoders or VAEs.

A request takes about as long on a CPU as the real model's does on a GPU, so the host's work weighs as it would there.
"""

from typing import Any

import diffusers
import torch

from benchmarks.workloads.base import Workload

TEXT_WIDTH = 256
_NO_TEXT = {"text_encoder": None, "tokenizer": None, "vae": None}


class Qwen(Workload):
    name = "qwen"
    default_size = 192
    stage_names = ("transformer",)

    def create(self) -> Any:
        transformer = diffusers.QwenImageTransformer2DModel(
            num_layers=self.scaled(60, 2), num_attention_heads=2, joint_attention_dim=TEXT_WIDTH
        )
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        return diffusers.QwenImagePipeline(transformer=transformer, scheduler=scheduler, **_NO_TEXT)

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        arguments = self.arguments(self.noise(generator, self.prompt_tokens, TEXT_WIDTH))
        size = {"height": self.height, "width": self.width}
        return model(**arguments, **size, generator=generator, num_inference_steps=steps, output_type="latent")[0]

    def arguments(self, prompt: torch.Tensor) -> dict[str, Any]:
        return {"prompt_embeds": prompt, "prompt_embeds_mask": _mask(prompt), "true_cfg_scale": 1.0}


class ZImage(Qwen):
    name = "zimage"

    def create(self) -> Any:
        transformer = diffusers.ZImageTransformer2DModel(
            dim=256, n_layers=self.scaled(30, 2), n_heads=2, n_kv_heads=2, cap_feat_dim=TEXT_WIDTH
        )
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        return diffusers.ZImagePipeline(transformer=transformer, scheduler=scheduler, **_NO_TEXT)

    def arguments(self, prompt: torch.Tensor) -> dict[str, Any]:
        return {"prompt_embeds": list(prompt), "guidance_scale": 0.0}


class Ltx(Qwen):
    name = "ltx"
    default_size = 256

    def create(self) -> Any:
        transformer = diffusers.LTXVideoTransformer3DModel(
            num_layers=self.scaled(28, 2), num_attention_heads=2, cross_attention_dim=128, caption_channels=TEXT_WIDTH
        )
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        return diffusers.LTXPipeline(transformer=transformer, scheduler=scheduler, **_NO_TEXT)

    def arguments(self, prompt: torch.Tensor) -> dict[str, Any]:
        negative = {"negative_prompt_embeds": prompt.flip(-1), "negative_prompt_attention_mask": _mask(prompt)}
        return {"prompt_embeds": prompt, "prompt_attention_mask": _mask(prompt), **negative, "num_frames": 17}


def _mask(prompt: torch.Tensor) -> torch.Tensor:
    return torch.ones(prompt.shape[:2], dtype=torch.long, device=prompt.device)
