"""Keep a model that ComfyUI prepares anew for every request from looking like another model.

Each time, a streamed or partly loaded one gets new objects for its small weights and its lists of weight functions.
Engines are bound to the old ones, so every request would pay for a check. Where they are equal, the old one goes back.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.adapters.comfyui.lenders import is_away
from stepfold.base.torch_private import is_alias
from stepfold.weights.packed import is_subclass, is_wrapper, leaves

_LISTS = ("weight_function", "bias_function", "patches")


class Reloads:
    def __init__(self, network: nn.Module) -> None:
        self._known: list[list[Any]] = [[layer, table, name, table[name]] for layer, table, name in _entries(network)]

    def undo(self) -> None:
        for entry in [entry for entry in self._known if entry[1].get(entry[2]) is not entry[3]]:
            layer, table, name, old = entry
            new = table.get(name)
            # ComfyUI pins the memory of an unloaded weight, and later unpins whatever is in its place.
            if not (name in ("weight", "bias") and is_away(layer)) and _is_equal(old, new):
                table[name] = old
            entry[3] = table.get(name)


@contextlib.contextmanager
def keeping_patch_lists(network: nn.Module) -> Iterator[None]:
    """ComfyUI-GGUF replaces a weight's list of LoRAs by a copy at every call, which guards would take for state."""
    lists = [(state, state["patches"]) for state in map(vars, network.parameters()) if "patches" in state]
    yield
    for state, old in lists:
        if _is_equal(old, state.get("patches")):
            state["patches"] = old


def _entries(network: nn.Module) -> Iterator[tuple[nn.Module, dict[str, Any], str]]:
    for layer in network.modules():
        yield from ((layer, table, name) for table in (layer._parameters, layer._buffers) for name in table)
        for table in map(vars, (layer, *layer.parameters(recurse=False))):
            yield from ((layer, table, name) for name in _LISTS if name in table)


def _is_equal(old: Any, new: Any) -> bool:
    if type(old) is not type(new) or not isinstance(old, (list, Tensor)):
        return False
    if isinstance(old, list):
        return list(map(id, old)) == list(map(id, new))
    if is_wrapper(old):
        same = old.__tensor_flatten__() == new.__tensor_flatten__()  # type: ignore[attr-defined]
        return same and all(map(_is_equal, leaves(old), leaves(new)))
    kinds = [(item.shape, item.stride(), item.dtype, item.device, item.requires_grad) for item in (old, new)]
    if is_subclass(old) or old.is_meta or kinds[0] != kinds[1]:
        return False
    if is_alias(old, new) and old.storage_offset() == new.storage_offset():
        return True
    return torch.equal(*(item.detach().contiguous().view(-1).view(torch.uint8) for item in (old, new)))
