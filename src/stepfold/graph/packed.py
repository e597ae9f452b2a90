"""Graph operations that widen a packed weight, bit for bit as the library that packed it does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepfold.graph.layouts import LAYOUTS, Field


def unpack(
    data: Tensor, scale: Tensor | None, kind: str, shape: Sequence[int], compute: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Graph operation: the (outputs, inputs) matrix that the bytes of `data` hold in the layout `LAYOUTS[kind]`.

    `scale` has one row or `outputs`, and a column for each equal run of inputs. It, and each step of the arithmetic, is
    rounded to `compute`. The result is then cast to `dtype`.
    """
    layout, (outputs, inputs) = LAYOUTS[kind], shape
    blocks = data.contiguous().view(torch.uint8).reshape(-1, layout.nbytes)

    def factor(byte: int, multiplier: Field | None) -> Tensor:
        half = blocks[:, byte : byte + 2].contiguous().view(torch.float16).to(compute)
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


def _read(blocks: Tensor, field: Field, compute: torch.dtype) -> Tensor:
    if field.stored is not None:
        first = field.parts[0].start // 8
        return blocks[:, first : first + field.count].view(field.stored).to(compute)
    index, pieces, filled = torch.arange(field.count, device=blocks.device), [], 0
    for bits in field.parts:
        position = bits.position(index)
        found = blocks.gather(1, (position >> 3).expand(len(blocks), -1)) >> (position & 7).to(torch.uint8)
        pieces.append((found & (2**bits.width - 1)) << filled)
        filled += bits.width
    whole = sum(pieces[1:], pieces[0])
    if field.table:
        return torch.tensor(field.table, dtype=torch.float32, device=blocks.device).to(compute)[whole.int()]
    return (whole.view(torch.int8) - field.zero).to(compute)


def random_blocks(kind: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Return the bytes of a random matrix with finite values, a row for each output, in the type that holds them."""
    layout = LAYOUTS[kind]
    count = shape[0] * shape[1] // layout.size
    blocks = torch.randint(256, (count, layout.nbytes), generator=generator, dtype=torch.uint8, device="cpu")
    for byte in (layout.step, layout.base):
        if byte is not None:
            half = torch.randn(count, 1, generator=generator, dtype=torch.float32, device="cpu") / 512
            blocks[:, byte : byte + 2] = half.half().view(torch.uint8)
    if layout.size == 1:
        blocks = blocks.masked_fill(~blocks.view(layout.level.stored).float().isfinite(), 0).view(layout.level.stored)
    return blocks.reshape(shape[0], -1)
