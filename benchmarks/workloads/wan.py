"""Wan 2.1 (1.3B) at its real widths, with 2 of its 30 blocks or all, and its VAE. It has no text encoder."""

from typing import Any

import diffusers
import torch

from benchmarks.workloads.base import Workload


class WanVae(Workload):
    """One decode, of 5 frames or with `--full` of 33. The VAE clamps its output."""

    name = "wanvae"
    default_steps = 1
    full_size = 640
    stage_names: tuple[str, ...] = (".decode",)

    @property
    def frames(self) -> int:
        return self.depth(33, 5, 5)

    def create(self) -> Any:
        return diffusers.AutoencoderKLWan(base_dim=self.scaled(96, 4), num_res_blocks=self.scaled(2, 1))

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        return model.decode(self.noise(generator, 16, self.frames // 4 + 1, self.size // 8, self.size // 8)).sample


class Wan(WanVae):
    """A guided request, up to its latent video."""

    name = "wan"
    default_steps = 20
    stage_names = ("transformer",)

    def create(self) -> Any:
        transformer = diffusers.WanTransformer3DModel(
            num_attention_heads=self.scaled(12, 2), ffn_dim=self.scaled(8960, 64), num_layers=self.depth(30, 2, 1)
        )
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        return diffusers.WanPipeline(
            tokenizer=None, text_encoder=None, vae=super().create(), scheduler=scheduler, transformer=transformer
        )

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        prompt, negative = (self.noise(generator, self.scaled(512, 8), 4096) for _ in range(2))
        return model(
            prompt_embeds=prompt,
            negative_prompt_embeds=negative,
            generator=generator,
            num_inference_steps=steps,
            num_frames=self.frames,
            height=self.height,
            width=self.width,
            output_type="latent",
        ).frames
