"""What the command line decides about a race."""

import argparse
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


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--smoke", action="store_true", help="tiny random models, to test the benchmark itself")
    parser.add_argument("--full", action="store_true", help="give a transformer all of its layers, and its real size")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))


def shared_settings(arguments: argparse.Namespace) -> Settings:
    return Settings(smoke=arguments.smoke, full=arguments.full, device=arguments.device, dtype=arguments.dtype)
