"""While a network is traced, put standard operations in place of ComfyUI's own forms of them.

Its attention on the CPU is cut into slices by the memory that is free at that moment, and its fused kernels are opaque
to passes and exporters. The check still compares each engine with ComfyUI's own code.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.adapters.comfyui.overriding import overriding

# Module, its form of attention on torch's operator, and the other exact forms. Quantised attention is left alone.
_ATTENTION = (
    (
        "comfy.ldm.modules.attention",
        "attention_pytorch",
        ("attention_sub_quad", "attention_split", "attention_basic", "attention_xformers"),
    ),
    ("comfy.ldm.modules.diffusionmodules.model", "pytorch_attention", ("normal_attention", "xformers_attention")),
)
_FUSED = ("rope", "adaln")


@contextlib.contextmanager
def standard_operations(network: nn.Module) -> Iterator[None]:
    substitutes = _substitutes()
    # Models import these functions by name, or keep them as attributes.
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("comfy") and module]
    with contextlib.ExitStack() as stack:
        for owner in (*modules, *network.modules()):
            for name, value in list(vars(owner).items()):
                if id(value) in substitutes:
                    stack.enter_context(overriding(owner, name, substitutes[id(value)]))
        # Python's `max` would tie an Anima graph to pictures no wider than they are tall, or to the others.
        if rotary := sys.modules.get("comfy.ldm.cosmos.position_embedding"):
            stack.enter_context(overriding(rotary, "max", lambda *sizes: reduce(torch.sym_max, sizes)))
        yield


def _substitutes() -> dict[int, Any]:
    found: dict[int, Any] = {}
    for module, standard, others in _ATTENTION:
        functions = _members(module)
        if standard in functions:
            found |= {id(functions[name]): functions[standard] for name in others if name in functions}
    if pad := _members("comfy.ldm.common_dit").get("pad_to_patch_size"):
        found[id(pad)] = partial(_pad_if_needed, pad)
    fused, plain = _members("comfy_kitchen"), _members("comfy_kitchen.backends.eager")
    names = [name for name in fused.keys() & plain.keys() if any(word in name for word in _FUSED)]
    return found | {id(fused[name]): plain[name] for name in names if callable(fused[name])}


def _pad_if_needed(pad: Any, img: Tensor, patch_size: Sequence[int] = (2, 2), *args: Any, **kwargs: Any) -> Tensor:
    """Padding by an amount that is zero, but symbolic, makes a trace with free sizes many times slower."""
    whole = all(size % patch == 0 for size, patch in zip(img.shape[2:], patch_size, strict=False))
    return img.clone() if whole else pad(img, patch_size, *args, **kwargs)


def _members(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})
