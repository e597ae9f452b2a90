"""Stable Diffusion 3 Medium at its real widths, with 4 of its 24 blocks, or all. It has no text encoders."""

from typing import Any

import diffusers
import torch

from benchmarks.workloads.text_to_image import TextToImage
from benchmarks.workloads.vae import create_vae


class Sd3(TextToImage):
    name = "sd3"
    full_size = 1024
    stage_names = ("transformer", "vae.decode")

    def create(self) -> Any:
        heads = self.scaled(24, 1)
        transformer = diffusers.SD3Transformer2DModel(
            num_layers=self.depth(24, 4, 2),
            num_attention_heads=heads,
            caption_projection_dim=64 * heads,
            pos_embed_max_size=self.scaled(192, 16),
        )
        vae = create_vae(self, latent_channels=16, shift_factor=0.06, use_quant_conv=False, use_post_quant_conv=False)
        text = {f"{part}{suffix}": None for part in ("text_encoder", "tokenizer") for suffix in ("", "_2", "_3")}
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        return diffusers.StableDiffusion3Pipeline(transformer=transformer, vae=vae, scheduler=scheduler, **text)

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        shapes = {"prompt_embeds": (self.scaled(77 + 256, 8), 4096), "pooled_prompt_embeds": (2048,)}
        prompts = {side + name: self.noise(generator, *shapes[name]) for side in ("", "negative_") for name in shapes}
        return self.call(
            model, **prompts, generator=generator, num_inference_steps=steps, height=self.height, width=self.width
        )
