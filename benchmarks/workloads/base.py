"""What every workload provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from benchmarks.settings import Settings
from benchmarks.solvers import create_solver

PROMPT_TOKENS = 20  # including the two that mark the start and the end


class Workload(ABC):
    """A seeded model and a whole request to it. It holds no weights, so it can be sent to another process."""

    name: ClassVar[str]
    default_size: ClassVar[int] = 256
    full_size: ClassVar[int | None] = None
    default_steps: ClassVar[int] = 20
    suits_ncnn: ClassVar[bool] = False
    stage_names: ClassVar[tuple[str, ...]]  # `component` or `component.method`; an empty component is the model
    loop_names: ClassVar[tuple[str, ...]] = ()  # other stages, of which one holds the whole sampling loop
    keeps_results: ClassVar[bool] = False  # a stage's results stay in use, as in a key-value cache
    warm_up_steps: ClassVar[int | None] = 2  # None for all of them
    solver_settings: ClassVar[dict[str, dict[str, Any]]] = {}  # by solver, those that come closest to the full request

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        usual = (settings.full and self.full_size) or self.default_size
        self.size = settings.size or (32 if settings.smoke else usual)
        self.steps = settings.steps or self.default_steps
        # A series of requests changes these as it goes.
        self.height, self.width, self.prompt_tokens = self.size, self.size, PROMPT_TOKENS

    @property
    def random_weights(self) -> bool:
        return True

    @abstractmethod
    def create(self) -> Any:
        """Return the model, in fp32 unless it is too large for that."""

    @abstractmethod
    def run(self, model: Any, generator: torch.Generator, steps: int) -> Tensor:
        """Perform one request, drawing its noise and its conditioning from `generator`."""

    def build(self) -> Any:
        """Return the model on its device, with the same weights in every process."""
        torch.manual_seed(0)
        with torch.device(self.settings.device if self.random_weights else "cpu"):
            model = self.create()
        if self.settings.on_cuda and getattr(
            model, "scheduler", None
        ):  # Users' schedulers keep their tables on the host.
            model.scheduler = type(model.scheduler).from_config(model.scheduler.config)
        for module in components(model):
            if self.random_weights:
                perturb_constants(module)
            nn.Module.to(module.eval(), self.settings.device, self.settings.torch_dtype)
        if hasattr(model, "set_progress_bar_config"):
            model.set_progress_bar_config(disable=True)
        torch.cuda.empty_cache()
        return model

    @torch.no_grad()
    def request(self, model: Any, seed: int, steps: int | None = None) -> Tensor:
        """Return the output for `seed` in fp32 on the CPU, which also waits for the device."""
        return self.run(model, torch.Generator().manual_seed(seed), steps or self.steps).float().cpu()

    def change(self, model: Any, lora: int | None = None, **attributes: int) -> None:
        """Set the size or the prompt's length, or put the LoRA with that seed in place of any other."""
        vars(self).update(attributes)
        if lora is not None:
            model.unload_lora_weights()
            model.load_lora_weights(_random_lora(model.unet, lora), adapter_name=f"style_{lora}")

    def use_solver(self, model: Any, name: str) -> None:
        """Have later requests sample with one of `SOLVERS`, from the same noise."""
        if not hasattr(model, "scheduler"):
            raise ValueError(f"{self.name} has no scheduler for {name} to replace")
        model.scheduler = create_solver(name, model.scheduler, **self.solver_settings.get(name, {}))

    def stages(self, model: Any, whole: bool = False) -> Iterator[tuple[str, nn.Module, str]]:
        """Yield the name, module and method of each stage that a peer should replace."""
        for name in (whole and self.loop_names) or self.stage_names:
            component, method = name.rsplit(".", 1) if "." in name else (name, "forward")
            yield name.lstrip("."), attrgetter(component)(model) if component else model, method

    def noise(self, generator: torch.Generator, *shape: int) -> Tensor:
        """Return a batch of normal noise on the model's device."""
        noise = torch.randn(self.settings.batch, *shape, generator=generator)
        return noise.to(self.settings.device, self.settings.torch_dtype)

    @contextmanager
    def in_own_type(self) -> Iterator[None]:
        """Make layers in the race's type at once, for a model of which several fp32 copies would not fit."""
        torch.set_default_dtype(self.settings.torch_dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)

    def scaled(self, real: int, smoke: int) -> int:
        """Choose between a real size and its tiny stand-in."""
        return smoke if self.settings.smoke else real

    def depth(self, full: int, cut: int, smoke: int) -> int:
        """Choose a number of layers: all of them, as many as a CPU can race, or a tiny stand-in."""
        return self.scaled(full if self.settings.full else cut, smoke)


def components(model: Any) -> list[nn.Module]:
    """Return the modules of a pipeline, or the model itself if it is a module."""
    parts = [model] if isinstance(model, nn.Module) else model.components.values()
    return [part for part in parts if isinstance(part, nn.Module)]


@torch.no_grad()
def perturb_constants(module: nn.Module) -> None:
    """Add noise to gates, biases and norm scales, which a compiler could drop while they are all zero or all one."""
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)


def _random_lora(unet: nn.Module, seed: int, rank: int = 16) -> dict[str, Tensor]:
    """Return one for every linear layer of the attention blocks, as most trainers make them."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, layer in unet.named_modules():
        if "transformer_blocks" in name and isinstance(layer, nn.Linear):
            for side, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
                weights[f"unet.{name}.lora_{side}.weight"] = 0.02 * torch.randn(shape, generator=generator)
    return weights
