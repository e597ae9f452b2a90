"""The lenders of the layers that ComfyUI keeps off the device. Each has ComfyUI fetch one layer, as its own call would.

A *partly loaded* model has such layers on the host, and copies them into a reused buffer. Under *dynamic VRAM* each has
an address in `_v`, whose pages hold its weights for certain only while they are pinned.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfold.base.overriding import overriding
from stepfold.base.torch_private import as_class, without_subclasses
from stepfold.weights.lender import Lender, Lent
from stepfold.weights.packed import Rebuild, is_subclass, is_wrapper, leaves, rebuilder

_NAMES = ("weight", "bias")
_OFFLOADED = "prev_comfy_cast_weights"


class Types(NamedTuple):
    """The arguments of `cast_bias_weight` that say in what form the weights are wanted."""

    dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    compute_dtype: torch.dtype | None = None
    want_requant: bool = False


def weights_of(layer: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name in _NAMES if (weight := layer._parameters.get(name)) is not None}


def is_away(layer: nn.Module, device: torch.device | None = None) -> bool:
    """Tell whether ComfyUI has left a layer's weights unloaded, or they are not on this device."""
    state = vars(layer)
    if "_v" in state or (_OFFLOADED in state and not state.get("comfy_patched_weights")):
        return bool(weights_of(layer))
    return device is not None and any(weight.device != device for weight in weights_of(layer).values())


def merged_loras(layer: nn.Module) -> list[Any]:
    """Return the patches that dynamic VRAM merges into a layer's weights each time that it fills their pages."""
    state = vars(layer)
    functions = [state.get(f"{name}_lowvram_function") for name in _NAMES] if "_v" in state else []
    return [patch for function in functions if function is not None for patch in function.patches[function.key]]


def awaits_rounding(layer: nn.Module, dtype: torch.dtype) -> bool:
    """Tell whether a layer's next call will differ from those after it.

    The call that merges a LoRA computes with the sum as it is. Later ones read that sum rounded to the stored type.
    """
    if not merged_loras(layer) or all(
        not is_wrapper(w) and _stored_type(w) == dtype for w in weights_of(layer).values()
    ):
        return False
    pages = sys.modules["comfy_aimdo.model_vbar"]
    if (signature := pages.vbar_fault(layer._v)) is None:  # It does not fit, so nothing is ever stored.
        return False
    pages.vbar_unpin(layer._v)
    return not pages.vbar_signature_compare(signature, layer._v_signature)


class LayerLender(Lender):
    """Lends a layer's weight and bias. ComfyUI reuses its buffers, and unpins pages that neighbours share."""

    alone = True

    def __init__(self, layer: nn.Module, device: torch.device) -> None:
        self._layer, self._rebuilders = layer, dict[str, Rebuild]()
        self._named = self._named_by_id()  # While they live, no other object has their ids.
        super().__init__(device)

    def look(self) -> tuple[Sequence[Tensor], Hashable]:
        """To hash a file that dynamic VRAM has mapped would bring all of it into memory. Nothing writes to one."""
        with without_subclasses():
            tensors = [leaf for weight in weights_of(self._layer).values() for leaf in leaves(weight)]
            homes = [item for item in tensors if not hasattr(item.untyped_storage(), "_comfy_tensor_file_slice")]
            kinds = [(item.dtype, item.size(), item.stride(), item.storage_offset()) for item in tensors]
        return homes, (*map(id, self._named_by_id()), *kinds)

    def fetch(self, wanted: Sequence[int] | None) -> Lent:
        """A recorder gets copies: if its dry run ends during this loan, it takes all the earlier ones again."""
        weights, give_back = self._bring()
        tensors = [as_class(Tensor, leaf) for weight in weights.values() for leaf in leaves(weight)]
        if wanted is not None:
            return [tensors[i] for i in wanted], give_back
        try:
            self._rebuilders = {name: _rebuilder(weight) for name, weight in weights.items()}
            return [tensor.clone() for tensor in tensors], lambda: None
        finally:
            give_back()

    def as_if_loaded(self, tensors: Sequence[Tensor]) -> nn.Module:
        """Return a stand-in for the layer, whose weights are the lent ones."""
        twin, lent = object.__new__(type(self._layer)), iter(tensors)
        state = {name: item for name, item in vars(self._layer).items() if name not in ("_v", _OFFLOADED)}
        vars(twin).update(state, **{name: rebuild(lent) for name, rebuild in self._forms().items()})
        return twin

    def _bring(self) -> tuple[dict[str, Tensor], Callable[[], None]]:
        raise NotImplementedError

    def _forms(self) -> dict[str, Rebuild]:
        return self._rebuilders

    def _named_by_id(self) -> list[Any]:
        weights = weights_of(self._layer).values()
        with without_subclasses():
            storages = [leaf.untyped_storage() for weight in weights for leaf in leaves(weight)]
        return [*weights, *storages, vars(self._layer).get("_v"), *merged_loras(self._layer)]


class CastLender(LayerLender):
    """Lends weights as they are stored. If ComfyUI merges LoRAs into them, it lends them in the `types` asked for."""

    def __init__(self, layer: nn.Module, device: torch.device, cast: Callable[..., Any], types: Types | None) -> None:
        stored = {name: _stored_type(weight) for name, weight in weights_of(layer).items()}
        self._cast, self._merges = cast, types is not None
        self._types = types or Types(stored.get("weight"), stored.get("bias"))
        super().__init__(layer, device)

    def _bring(self) -> tuple[dict[str, Tensor], Callable[[], None]]:
        layer, types = self._layer, self._types
        with contextlib.ExitStack() as stack:
            for name in ("weight_function", "bias_function"):  # The graph has these.
                if getattr(layer, name):
                    stack.enter_context(overriding(layer, name, []))
            weight, bias, stream = self._cast(layer, device=self.device, offloadable=True, **types._asdict())
        give_back = partial(sys.modules["comfy.ops"].uncast_bias_weight, layer, weight, bias, stream)
        try:
            if self._merges:  # The form must not depend on whether the pages had to be filled.
                weight, bias = weight.to(dtype=types.dtype), bias if bias is None else bias.to(dtype=types.bias_dtype)
                weight = weight.dequantize() if is_wrapper(weight) and not types.want_requant else weight
        except BaseException:
            give_back()
            raise
        return {name: item for name, item in zip(_NAMES, (weight, bias), strict=True) if item is not None}, give_back


class CopyLender(LayerLender):
    """ComfyUI-GGUF's layers copy their own bytes to the device."""

    alone = False

    def _bring(self) -> tuple[dict[str, Tensor], Callable[[], None]]:
        weights = weights_of(self._layer)
        return {name: as_class(Tensor, weight).to(self.device) for name, weight in weights.items()}, lambda: None

    def _forms(self) -> dict[str, Rebuild]:
        """Their LoRAs are among the weights' attributes, which can change while the bytes stay."""
        return {name: _rebuilder(weight) for name, weight in weights_of(self._layer).items()}


def _rebuilder(weight: Tensor) -> Rebuild:
    return rebuilder(weight) if is_subclass(weight) else next


def _stored_type(weight: Tensor) -> torch.dtype:
    """Dynamic VRAM leaves a weight on the host in the file's type, and converts it as it fills the pages."""
    return getattr(weight, "_model_dtype", weight.dtype)
