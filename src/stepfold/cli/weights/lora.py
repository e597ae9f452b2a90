"""Apply adapters to a pipeline: plain LoRAs as peft's layers, and their relatives by changing the weights."""

import math
import re
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional as F

from stepfold.cli.output import say
from stepfold.cli.weights.adapter import Adapter, Patch
from stepfold.cli.weights.packed import unpack
from stepfold.cli.weights.placement import Layer, Layers, Place
from stepfold.errors import UsageError

# An inpainting or control model has more input channels here than the model that a LoRA was trained on.
_INPUT_LAYERS = ("conv_in", "x_embedder")
_CONTROL_PIPELINES = ("FluxControlPipeline", "FluxControlImg2ImgPipeline", "FluxControlInpaintPipeline")

Factors = tuple[Tensor, Tensor, float]  # down, up and scale


class Loras:
    def __init__(self, pipe: Any, device: str, only: str | None = None) -> None:
        """`device` does the arithmetic. With `only`, they change that denoiser and no other part."""
        self._pipe, self._device, self._layers = pipe, device, Layers(pipe, only)
        self._names: list[str] = []
        self._wrapped: dict[nn.Module, Any] = {}  # by the layer inside

    @torch.no_grad()
    def add(self, adapter: Adapter, strength: float) -> None:
        self._make_room_for_control(adapter)
        low_rank: dict[str, dict[str, Factors]] = {}
        unpacked = 0
        for patch, places in _place(adapter, self._layers):
            self._add_bias(patch, places, strength)
            if not (patch.is_low_rank and all(layer.takes_peft for layer, _ in places)):
                if (delta := patch.delta(self._device)) is not None:
                    unpacked += sum(unpack(layer.module) for layer, _ in places)
                    self._merge(adapter, patch, delta, places, strength)
                continue
            for layer, rows in places:
                down = _widen(patch.tensors["down"].flatten(1), layer).unflatten(1, layer.shape[1:])
                up = patch.tensors["up"][rows].reshape(-1, len(down), *[1] * (down.ndim - 2))
                low_rank.setdefault(layer.part, {})[layer.name] = down, up, strength * patch.scale
        if unpacked:
            cost = f"so {unpacked:,} packed {'layers take' if unpacked > 1 else 'layer takes'} --dtype's memory"
            say(f"{adapter.ledger.source} changes whole weights, {cost}; a plain LoRA would not")
        self._names.append(f"lora_{len(self._names)}")
        for part, factors in low_rank.items():
            wrappers = _attach(getattr(self._pipe, part), self._names[-1], factors)
            self._wrapped |= {wrapper.get_base_layer(): wrapper for wrapper in wrappers}
        for wrapper in self._wrapped.values():
            wrapper.set_adapter([*self._names], inference_mode=True)

    def _make_room_for_control(self, adapter: Adapter) -> None:
        """Flux's control LoRAs read the control image through input channels that the plain model lacks."""
        for patch in adapter.patches if type(self._pipe).__name__ in _CONTROL_PIPELINES else ():
            rows, columns = adapter.shapes[patch.layer]
            for layer, _ in self._layers.find(patch, rows):
                if layer.name == "x_embedder" and columns and (more := columns - layer.shape[1]) > 0:
                    unpack(layer.module)
                    layer.module.weight = nn.Parameter(F.pad(layer.module.weight, (0, more)), requires_grad=False)
                    layer.module.in_features = columns
                    self._pipe.transformer.register_to_config(in_channels=columns)

    def _merge(self, adapter: Adapter, patch: Patch, delta: Tensor, places: list[Place], strength: float) -> None:
        for layer, _ in places:
            if type(layer.module.weight) is not nn.Parameter or layer.module.weight.element_size() < 2:
                cause = f"{adapter.ledger.source} changes whole weights, and those of {layer.part} are quantised"
                raise UsageError(f"{cause}; use a model that is not, or a plain LoRA")
        delta = _widen(delta, places[0].layer)
        weight = torch.empty_like(delta)
        for layer, rows in places:
            weight[rows] = layer.module.weight.reshape(layer.shape[0], -1).to(weight)
        if (magnitude := patch.tensors.get("magnitude")) is not None:
            # peft's are always for outputs, though a convolution's have the shape of LyCORIS's for inputs.
            by_input = patch.keys["magnitude"].endswith("dora_scale") and len(magnitude) != len(weight)
            whole = weight.clone()
            for layer, rows in places:
                if wrapper := self._wrapped.get(layer.module):
                    whole[rows] += sum(wrapper.get_delta_weight(name).flatten(1).to(whole) for name in wrapper.lora_A)
            delta = _with_magnitude(whole + delta, magnitude.to(whole), by_input) - whole
        weight = delta if "whole" in patch.tensors else weight + strength * delta
        for layer, rows in places:
            layer.module.weight.copy_(weight[rows].reshape(layer.shape))

    def _add_bias(self, patch: Patch, places: list[Place], strength: float) -> None:
        if (bias := patch.bias()) is not None:
            for layer, rows in places:
                module = layer.module
                before = 0 if getattr(module, "bias", None) is None else module.bias.cpu()
                dtype = _type_of(module, getattr(self._pipe, layer.part))
                module.bias = nn.Parameter((before + strength * bias[rows]).to(dtype), requires_grad=False)


def _place(adapter: Adapter, layers: Layers) -> list[tuple[Patch, list[Place]]]:
    placed, unused, misshapen, taken = [], [*adapter.unknown], {}, dict[Layer, Patch]()
    for patch in adapter.patches:
        rows, columns = adapter.shapes[patch.layer]
        places = layers.find(patch, rows)
        earlier = next((taken[layer] for layer, _ in places if layer in taken), None)
        if places and not earlier:
            placed.append((patch, places))
            taken |= {layer: patch for layer, _ in places}
        elif not (earlier and _are_equal(earlier, patch)):  # Some files hold each patch under two names.
            unused += patch.keys.values()
        for layer, part in places:
            expected = layer.shape[0], math.prod(layer.shape[1:])
            found = len(part) if isinstance(part, Tensor) else rows, columns or expected[1]
            if found != expected and not (layer.name in _INPUT_LAYERS and found[0] == expected[0] and found < expected):
                misshapen[patch.layer] = found, expected
    adapter.ledger.misshapen("the model", misshapen)
    if not placed:
        example = f" (it has {min(unused)!r})" if unused else ""
        raise UsageError(f"{adapter.ledger.source} fits no layer of the model{example}; {adapter.ledger.remedy}")
    adapter.ledger.unused(unused)
    return placed


def _are_equal(one: Patch, other: Patch) -> bool:
    same_roles = one.tensors.keys() == other.tensors.keys()
    return same_roles and all(torch.equal(tensor, other.tensors[role]) for role, tensor in one.tensors.items())


def _widen(matrix: Tensor, layer: Layer) -> Tensor:
    return F.pad(matrix, (0, math.prod(layer.shape[1:]) - matrix.shape[1]))


def _type_of(layer: Any, part: Any) -> torch.dtype:
    """Return what a layer computes in."""
    dtype = layer.weight.dtype
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else part.dtype


def _attach(part: Any, name: str, factors: dict[str, Factors]) -> list[LoraLayer]:
    """peft would match each layer against a pattern for every other rank and alpha, so they are set afterwards."""
    dtypes = [_type_of(part.get_submodule(path), part) for path in factors]
    inject_adapter_in_model(LoraConfig(r=1, target_modules="|".join(map(re.escape, factors))), part, name)
    wrappers = list(map(part.get_submodule, factors))
    for wrapper, (down, up, scale), dtype in zip(wrappers, factors.values(), dtypes, strict=True):
        for holder, value in ((wrapper.lora_A[name], down), (wrapper.lora_B[name], up)):
            holder.weight = nn.Parameter(value.to(dtype).contiguous(), requires_grad=False)
        wrapper.r[name], wrapper.lora_alpha[name], wrapper.scaling[name] = len(down), scale * len(down), scale
    return wrappers


def _with_magnitude(weight: Tensor, magnitude: Tensor, by_input: bool) -> Tensor:
    """DoRA (arXiv 2402.09353) sets the length of each output's weights, or in older files of each input's."""
    grouped = weight.unflatten(1, (magnitude.numel() if by_input else 1, -1))
    lengths = torch.linalg.vector_norm(grouped, dim=(0, 2) if by_input else (1, 2), keepdim=True)
    return (grouped * (magnitude.reshape(lengths.shape) / lengths.clamp_min(1e-12))).flatten(1)
