"""Carry GGUF and fp8 weights through the libraries' converters and loaders, into layers that keep them packed."""

import functools
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map, tree_map_only
from transformers import PreTrainedModel

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default, aten.clone.default)
_CUTS = {aten.slice.Tensor: 1, aten.split.Tensor: 2, aten.split_with_sizes.default: 2}  # where each has its axis


class Packed(Tensor):
    """A matrix that shows its real shape and type. Cutting and joining rows keep it packed, and all else widens it."""

    rows: Tensor  # bytes
    form: Any  # an fp8 dtype, or a GGML type
    scale: Tensor | None  # for each row, and each block of columns
    block: int

    def __new__(
        cls, rows: Tensor, form: Any, columns: int, dtype: torch.dtype, scale: Tensor | None = None, block: int = 1
    ) -> "Packed":
        self = Tensor._make_wrapper_subclass(cls, (len(rows), columns), dtype=dtype, device=rows.device)
        self.rows, self.form, self.scale, self.block = rows, form, scale, block
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({self.form!r}, {tuple(self.shape)})"

    def widened(self, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(self.form, torch.dtype):
            return _widen_fp8(self.rows, self.form, self.scale, self.block, dtype or self.dtype)
        return _widen_gguf(_gguf().GGUFParameter(self.rows, quant_type=self.form), dtype or self.dtype)

    def _with(self, rows: Tensor, scale: Tensor | None = None) -> "Packed":
        return Packed(rows, self.form, self.shape[1], self.dtype, scale, self.block)

    def _layout(self) -> object:
        return self.form, self.block, None if self.scale is None else self.scale.shape[1]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, rest = kwargs or {}, args[0], args[1:]
        if func in _ALIASES:
            return first._with(first.rows, first.scale)
        if func in _CUTS and args[_CUTS[func] :][:1] in ((), (0,)):
            held = [first.rows] if first.scale is None else [first.rows, first.scale]
            return tree_map(first._with, *(func(tensor, *rest) for tensor in held))
        is_join = func is aten.cat.default and rest in ((), (0,))
        if is_join and all(isinstance(item, cls) and item._layout() == first[0]._layout() for item in first):
            scale = None if first[0].scale is None else torch.cat([item.scale for item in first])
            return first[0]._with(torch.cat([item.rows for item in first]), scale)
        if isinstance(first, cls) and func._schema.is_mutable:
            raise TypeError(f"{func} cannot change a packed weight")
        dtype = kwargs.get("dtype") if func is aten._to_copy.default else None
        args, kwargs = tree_map_only(cls, lambda item: item.widened(dtype), (args, kwargs))
        return func(*args, **kwargs)


class Fp8Linear(nn.Linear):
    """Its weight is typed as int8, so that `to`, peft and models that ask a weight for its type leave it alone."""

    form: torch.dtype
    compute_dtype: torch.dtype
    scale: Tensor | None
    block: int

    def widened(self) -> Tensor:
        return _widen_fp8(self.weight, self.form, self.scale, self.block, self.compute_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.widened(), self.bias)


def _widen_fp8(rows: Tensor, form: torch.dtype, scale: Tensor | None, block: int, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return rows.view(form).to(dtype)
    if block > 1:
        scale = scale.repeat_interleave(block, 1)[:, : rows.shape[1]]
    return (rows.view(form).float() * scale).to(dtype)


def _widen_gguf(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return _gguf().dequantize_gguf_tensor(weight).to(dtype)


def _gguf() -> Any:
    """It cannot be imported without the gguf package, which only GGUF files need."""
    from diffusers.quantizers.gguf import utils

    return utils


def is_gguf(layer: nn.Module) -> bool:
    return type(layer).__name__ == "GGUFLinear"


def settle(model: Any, keep_packed: bool) -> None:
    """Give each `Packed` that a loader has put into a model a layer that can run it, or widen it."""
    is_encoder, modules = isinstance(model, PreTrainedModel), [*model.named_modules()]
    read = tuple(
        f"{path}.{name}.".lstrip(".") for path, item in modules for name in _read_by(item.__class__, is_encoder)
    )
    precise, wide = {*(model._keep_in_fp32_modules or ())}, dict[int, tuple[Tensor, nn.Parameter]]()
    for path, module in modules:
        for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not isinstance(weight, Packed):
                continue
            is_plain = not f"{path}.".startswith(read) and (is_encoder or precise.isdisjoint(path.split(".")))
            if keep_packed and type(module) is nn.Linear and is_plain:
                _pack(module, weight, is_encoder)
                continue
            if id(weight) not in wide:  # Tied weights stay tied.
                wide[id(weight)] = weight, nn.Parameter(weight.widened(), requires_grad=False)
            value = wide[id(weight)][1]
            setattr(module, name, value if name in module._parameters else value.data)


@functools.cache
def _read_by(kind: Any, is_encoder: bool) -> list[str]:
    """Return the layers whose weights a module looks at itself, unless it shows that it expects quantised ones."""
    source = inspect.getsource(kind.forward)
    if "is_floating_point" in source or (is_encoder and "torch.int8" in source):
        return []
    paths = re.findall(r"self\.([\w.\[\]]+)\.(?:weight\b|parameters\()", source)
    return [path.replace("[", ".").replace("]", "") for path in paths]


def _pack(layer: Any, weight: Packed, is_encoder: bool) -> None:
    layer.compute_dtype, rows = weight.dtype, weight.rows.contiguous()
    if not isinstance(weight.form, torch.dtype):
        # T5 gives its activations the type of any weight but an int8 one.
        layer.weight = _gguf().GGUFParameter(rows.view(torch.int8) if is_encoder else rows, quant_type=weight.form)
        layer.__class__ = _gguf().GGUFLinear
        return
    if (scale := weight.scale) is not None:
        scale = (scale[:1] if (scale == scale[0]).all() else scale).clone(memory_format=torch.contiguous_format)
    layer.weight = nn.Parameter(rows.view(torch.int8), requires_grad=False)
    layer.register_buffer("scale", scale)
    layer.__class__, layer.form, layer.block = Fp8Linear, weight.form, weight.block


def unpack(layer: Any) -> bool:
    """Make a packed layer an ordinary one, in place. Tell whether it was packed."""
    if isinstance(layer, Fp8Linear):
        weight = layer.widened()
        del layer.scale
    elif is_gguf(layer):
        weight = _widen_gguf(layer.weight, layer.compute_dtype)
    else:
        return False
    layer.__class__, layer.weight = nn.Linear, nn.Parameter(weight, requires_grad=False)
    return True
