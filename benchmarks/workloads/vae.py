"""Stable Diffusion's VAE."""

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
