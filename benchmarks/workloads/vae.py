"""Stable Diffusion's VAE, and HunyuanVideo's."""

from typing import Any

import diffusers
import torch

from benchmarks.workloads.base import Workload


def create_vae(workload: Workload, **config: Any) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=tuple(workload.scaled(128, 8) * factor for factor in (1, 2, 4, 4)),
        layers_per_block=workload.scaled(2, 1),
        norm_num_groups=workload.scaled(32, 4),
        sample_size=512,
        **config,
    )


class Vae(Workload):
    """One decode; there are no steps."""

    name = "vae"
    default_steps = 1
    suits_ncnn = True
    stage_names = (".decode",)

    def create(self) -> Any:
        return create_vae(self)

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        return model.decode(self.noise(generator, 4, self.size // 8, self.size // 8)).sample


class HunyuanVae(Workload):
    """One decode of 9 frames, all at once. Unlike Wan's, it has group norms and pads by replication."""

    name = "hunyuanvae"
    default_size = 128
    default_steps = 1
    stage_names = (".decode",)

    def create(self) -> Any:
        return diffusers.AutoencoderKLHunyuanVideo(
            block_out_channels=tuple(self.scaled(128, 8) * factor for factor in (1, 2, 4, 4)),
            layers_per_block=self.scaled(2, 1),
            norm_num_groups=self.scaled(32, 4),
        )

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        return model.decode(self.noise(generator, 16, 3, self.size // 8, self.size // 8)).sample
