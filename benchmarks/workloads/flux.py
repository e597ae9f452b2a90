"""Flux at its real widths, with 1 of its 19 double and 2 of its 38 single blocks, or all. It has no text encoders."""

from typing import Any

import diffusers
import torch

from benchmarks.workloads.text_to_image import TextToImage
from benchmarks.workloads.vae import create_vae


class Flux(TextToImage):
    name = "flux"
    full_size = 1024
    stage_names = ("transformer", "vae.decode")
    single_blocks = 2

    def create_transformer(self) -> Any:
        with self.in_own_type():
            return diffusers.FluxTransformer2DModel(
                num_layers=self.depth(19, 1, 1),
                num_single_layers=self.depth(38, self.single_blocks, 1),
                num_attention_heads=self.scaled(24, 2),
                guidance_embeds=True,
            )

    def create(self) -> Any:
        transformer = self.create_transformer()
        vae = create_vae(self, latent_channels=16, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)
        text = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        return diffusers.FluxPipeline(transformer=transformer, vae=vae, scheduler=scheduler, **text)

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        return self.call(
            model,
            prompt_embeds=self.noise(generator, self.scaled(512, 8), 4096),
            pooled_prompt_embeds=self.noise(generator, 768),
            generator=generator,
            num_inference_steps=steps,
            height=self.height,
            width=self.width,
        )
