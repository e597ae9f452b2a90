"""Graph operations that widen a packed weight, bit for bit as the library that packed it does."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepfold.graph.layouts import LAYOUTS, Bits, Field


def unpack(
    data: Tensor, scale: Tensor | None, kind: str, shape: Sequence[int], compute: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Graph operation: the (outputs, inputs) matrix that the bytes of `data` hold in the layout `LAYOUTS[kind]`.

    `scale` has one row or `outputs`, and a column for each equal run of inputs. It, and each step of the arithmetic, is
    rounded to `compute`. The result is then cast to `dtype`.
    """
    layout, (outputs, inputs) = LAYOUTS[kind], shape
    stored = layout.level.stored if layout.size == 1 else torch.uint8
    blocks = _viewed(data.contiguous(), stored).reshape(-1, layout.nbytes)

    def factor(byte: int, multiplier: Field | None) -> Tensor:
        half = _viewed(blocks[:, byte : byte + 2].contiguous(), torch.float16).to(compute)
        return (half if multiplier is None else half * _read(blocks, multiplier, compute))[..., None]

    values = _read(blocks, layout.level, compute)
    if layout.step is not None:
        step = factor(layout.step, layout.multiplier)
        values = values.reshape(*step.shape[:2], -1) * step
    if layout.base is not None:
        base = factor(layout.base, layout.base_multiplier)
        values = values + base if layout.base_multiplier is None else values - base
    if scale is not None:
        values = values.reshape(outputs, scale.shape[1], -1) * scale.to(compute)[..., None]
    return values.reshape(outputs, inputs).to(dtype)


def _viewed(data: Tensor, dtype: Any) -> Tensor:
    return data if data.dtype is dtype else data.view(dtype)


def _read(blocks: Tensor, field: Field, compute: torch.dtype) -> Tensor:
    if field.stored is not None:
        first = field.parts[0].start // 8
        return _viewed(blocks[:, first : first + field.count], field.stored).to(compute)
    whole, filled = _read_bits(blocks, field.parts[0]), field.parts[0].width
    for bits in field.parts[1:]:
        whole, filled = whole | _read_bits(blocks, bits) << filled, filled + bits.width
    if field.table:
        return constant(field.table, compute, blocks)[whole.int()]
    return (whole.view(torch.int8) - field.zero if field.zero else whole).to(compute)


def _read_bits(blocks: Tensor, bits: Bits) -> Tensor:
    steps, shifts = _bytes_and_shifts(bits)
    held = blocks[:, bits.start // 8 :].as_strided((len(blocks), *bits.shape), (blocks.stride(0), *steps))
    return ((held >> constant(shifts, torch.uint8, blocks).reshape(bits.shape)) & (2**bits.width - 1)).flatten(1)


@cache
def _bytes_and_shifts(bits: Bits) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the strides of the items' bytes, and each item's place in its byte."""
    shifts = tuple(bits.position(i) % 8 for i in range(math.prod(bits.shape)))
    return tuple(max(stride, 0) // 8 for stride in bits.strides), shifts


def constant(values: tuple[float, ...], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """Return a small tensor. It is made once, since a CUDA graph cannot hold a copy from the host; unless traced."""
    return (_constant if type(beside) is Tensor else _constant.__wrapped__)(values, dtype, beside.device)


@cache
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device).to(dtype)


def random_blocks(kind: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Return the bytes of a random matrix with finite values, a row for each output, in the type that holds them."""
    layout = LAYOUTS[kind]
    count = shape[0] * shape[1] // layout.size
    blocks = torch.randint(256, (count, layout.nbytes), generator=generator, dtype=torch.uint8, device="cpu")
    for byte in (layout.step, layout.base):
        if byte is not None:
            half = torch.randn(count, 1, generator=generator, dtype=torch.float32, device="cpu") / 512
            blocks[:, byte : byte + 2] = half.half().view(torch.uint8)
    if layout.size == 1 and (stored := layout.level.stored):
        blocks = blocks.masked_fill(~blocks.view(stored).float().isfinite(), 0).view(stored)
    return blocks.reshape(shape[0], -1)
