"""Learn when ComfyUI unloads a model, wholly or in part, or gives it other LoRAs.

A patcher's callbacks will not do: they miss partial unloading, and all that is done through another clone.
"""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn


class Tenant(Protocol):
    device: torch.device

    def release(self) -> None: ...


_tenants: "WeakKeyDictionary[Sentinel, WeakSet[Tenant]]" = WeakKeyDictionary()


class Sentinel(nn.Module):
    """A layer with no weights. To ComfyUI it is always loaded and, being the smallest, among the first to go."""

    comfy_cast_weights = False
    weight = bias = None

    def __init__(self) -> None:
        super().__init__()
        self.weight_function: list[Any] = [self]
        self.bias_function: list[Any] = []

    def tell(self, tenant: Tenant) -> None:
        _tenants.setdefault(self, WeakSet()).add(tenant)

    def _unloaded(self, loaded: bool = False) -> None:
        for tenant in [] if loaded else list(_tenants.get(self, ())):
            tenant.release()

    # A partial unload sets it to False, and a whole one deletes it.
    comfy_patched_weights = property(lambda _: True, _unloaded, _unloaded)

    def move_to(self, device: torch.device) -> int:
        """Dynamic VRAM moves no layer, but tells their weight functions. They answer with the bytes that they moved."""
        self._unloaded(all(tenant.device == device for tenant in _tenants.get(self, ())))
        return 0

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "Sentinel":
        """Another node moves the model itself. ComfyUI also comes here at each request, with the model's own device."""
        probes = [torch.empty(0, device=tenant.device) for tenant in _tenants.get(self, ())]
        self._unloaded(all(fn(probe).device == probe.device for probe in probes))
        return self
