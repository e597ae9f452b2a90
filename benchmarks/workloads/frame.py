"""One frame of the policy."""

import torch

from benchmarks.policy import Policy
from benchmarks.workloads.base import Workload


class Frame(Workload):
    """A new image, embodiment and noise in; a chunk of actions out."""

    name = "policy"
    default_steps = 16
    stage_names = ("vision", "context", "action_encoder", "dit", "action_decoder")

    def create(self) -> Policy:
        if self.settings.smoke:
            return Policy(image_size=self.size, width=32, heads=2, vision_layers=1, context_layers=1, dit_layers=2)
        return Policy(image_size=self.size)

    def run(self, model: Policy, generator: torch.Generator, steps: int) -> torch.Tensor:
        frame = self.noise(generator, 3, self.size, self.size)
        embodiment = torch.randint(model.embodiments, (len(frame),), generator=generator).to(frame.device)
        return model.get_action(frame, embodiment, steps=steps, generator=generator)
