"""A file cannot draw from torch's random stream, so it takes a policy's draws as inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfold.capture.draws import Draw

_SETTINGS = ("dtype", "device", "layout", "pin_memory", "generator", "memory_format")


def plan_noise(draws: Sequence[Draw], noise: Sequence[Tensor], taken: Collection[str]) -> dict[str, Any]:
    """Return the manifest's `noise`. The first draw is one input, and later ones that are alike share another."""
    groups: dict[Any, dict[str, Any]] = {}
    for i, (draw, tensor) in enumerate(zip(draws, noise, strict=True)):
        stacked, text = bool(i) or "noise" in taken, _describe(draw)
        key = stacked, text, tensor.shape, tensor.dtype, tensor.device
        groups.setdefault(key, {"distribution": text, "stacked": stacked, "draws": []})["draws"].append(i)
    plan: dict[str, Any] = {}
    for group in groups.values():
        name = stem = "step_noise" if group["stacked"] else "noise"
        while name in plan or name in taken:
            name = f"{stem}_{int(name.removeprefix(stem).lstrip('_') or 1) + 1}"
        plan[name] = group
    return plan


def noise_inputs(plan: Mapping[str, Any], noise: Sequence[Tensor]) -> dict[str, Tensor]:
    """Arrange a call's draws as the file takes them."""
    found = {name: [noise[i] for i in group["draws"]] for name, group in plan.items()}
    return {name: torch.stack(items) if plan[name]["stacked"] else items[0] for name, items in found.items()}


def _describe(draw: Draw) -> str:
    """Name the function and its parameters, without the shape: `normal(0.0, 1.0)`."""
    given = [repr(item) for item in draw.args if isinstance(item, int | float)]
    given += [f"{name}={value!r}" for name, value in draw.kwargs.items() if name not in _SETTINGS]
    return f"{draw.op.overloadpacket.__name__.removesuffix('_').removesuffix('_like')}({', '.join(given)})"
