"""Unconditional sampling with trained weights."""

from typing import Any, ClassVar

import diffusers
import torch

from benchmarks.workloads.base import Workload

# At 10 steps, these come 3 to 4 dB closer to 50 DDIM steps than the pipeline's own configuration does.
_SOLVER = {"solver_order": 3, "timestep_spacing": "leading", "steps_offset": 15, "final_sigmas_type": "sigma_min"}


class Ddpm(Workload):
    """google/ddpm-cifar10-32 under DDIM. The pipeline clamps its output to [0, 1]."""

    name = "ddpm"
    default_size = 32
    suits_ncnn = True
    stage_names = ("unet",)
    solver_settings: ClassVar = {"unipc": _SOLVER | {"disable_corrector": [0]}, "dpm++": _SOLVER}

    @property
    def random_weights(self) -> bool:
        return self.settings.smoke

    def create(self) -> Any:
        if self.settings.smoke:
            unet = diffusers.UNet2DModel(block_out_channels=(8, 8, 16, 16), layers_per_block=1, norm_num_groups=4)
            pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
        else:
            pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
        pipe.unet.register_to_config(sample_size=self.size)
        return pipe

    def use_solver(self, model: Any, name: str) -> None:
        super().use_solver(model, name)
        step = model.scheduler.step
        model.scheduler.step = lambda *args, **_: step(*args)  # The pipeline passes options that only DDIM has.

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        return model(self.settings.batch, generator, num_inference_steps=steps, output_type="pt").images
