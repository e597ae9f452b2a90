"""What the command line decides about a race."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    """`size` and `steps` of None leave the choice to the workload."""

    size: int | None = None
    batch: int = 1
    steps: int | None = None
    latent: bool = False
    smoke: bool = False
    full: bool = False
    cold: bool = False  # no contender is warmed up, or has anything stored
    device: str = "cpu"
    dtype: str = "float32"

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def on_cuda(self) -> bool:
        return torch.device(self.device).type == "cuda"
