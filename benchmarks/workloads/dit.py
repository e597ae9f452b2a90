"""Guided sampling with a transformer that is trained on first use."""

import platformdirs
import torch
from safetensors.torch import load_file, save_file

from benchmarks import digits
from benchmarks.workloads.base import Workload

WEIGHTS = platformdirs.user_cache_path("stepfold-benchmarks") / "digits.safetensors"


class Dit(Workload):
    """A new class and new noise in; a digit out."""

    name = "dit"
    default_size = digits.SIZE
    default_steps = 30
    stage_names = ("transformer",)

    @property
    def random_weights(self) -> bool:
        return self.settings.smoke

    def create(self) -> digits.Digits:
        if self.settings.smoke:
            return digits.Digits(heads=1, layers=3)
        model = digits.Digits()
        if not WEIGHTS.exists():
            digits.train(model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
            WEIGHTS.parent.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.half() for name, tensor in model.state_dict().items()}, WEIGHTS)
        model.load_state_dict(load_file(WEIGHTS))
        return model

    def run(self, model: digits.Digits, generator: torch.Generator, steps: int) -> torch.Tensor:
        noise = self.noise(generator, 1, digits.SIZE, digits.SIZE)
        labels = torch.randint(digits.CLASSES, (len(noise),), generator=generator)
        return model.sample(noise, labels.to(noise.device), steps)
