"""Read a layer's weight where it lies, a slice of a panel at a time: fp32, a half type, or any packed layout.

Each encoding has its own small routine, which is compiled when a model first uses it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from stepfold.backends.cpu.kernels.decoding import Encoding, write_decoder
from stepfold.backends.cpu.kernels.launch import Routine, at, invoke
from stepfold.backends.cpu.kernels.simd import (
    CONVERTS_FP16,
    LANES,
    PANEL,
    Emitter,
    helper,
)
from stepfold.base.tensors import address, text_digest

Packing = tuple[str, Sequence[int], torch.dtype, torch.dtype]  # the last four arguments of `graph.packed.unpack`

FLOATS = (torch.float32, torch.bfloat16, torch.float16) if CONVERTS_FP16 else ()
FIELDS = 10  # the integers that `locate` gives


_encoding = cache(Encoding)


def locate(
    weight: Tensor, packing: Packing | None = None, scale: Tensor | None = None, pairs: bool = False
) -> tuple[tuple[int, ...], list[Any]]:
    """Describe a weight for `read_panel`. Also return the tensors that must stay alive during the launch.

    It is (panels, inputs, PANEL), or a matrix of one of the FLOATS, or with `packing`, the data of `unpack`.
    """
    if packing:
        kind, (outputs, inputs), compute, dtype = packing
        weight, way = weight.contiguous(), _encoding(kind, compute, dtype, scale is not None, pairs)
        row = weight.nbytes // outputs
    elif weight.ndim == 2:
        weight, (outputs, inputs) = weight if weight.stride(1) == 1 else weight.contiguous(), weight.shape
        way, row = _encoding(None, weight.dtype, weight.dtype, False, pairs), weight.stride(0) * weight.itemsize
    else:
        weight = weight.contiguous()
        return (0, 1, 0, at(weight), *[0] * (FIELDS - 4)), [weight]
    scales: tuple[int, ...] = (0, 0, 0, 1)
    if scale is not None:
        scale = scale.to(way.compute).float().expand(outputs, -1)
        scales = (address(scale), *scale.stride(), inputs // scale.shape[1])
    as_large = row == inputs * (2 if pairs else 4)
    place = (_routine(way).compile(), way.span >> pairs, as_large, address(weight), row, outputs, *scales)
    return place, [weight, scale]


@helper
def slice_length(weight: tuple[int, ...], depth: int, most: int) -> int:
    """Cut a depth into nearly equal slices of whole spans, no longer than `most` unless a span is."""
    slices, span = (depth + most - 1) // most, weight[1]
    return ((depth + slices - 1) // slices + span - 1) // span * span


@helper
def read_panel(
    weight: tuple[int, ...], depth: int, column: int, k: int, length: int, lead: int, target: int
) -> tuple[int, int]:
    """Return a slice of a panel as the b of `multiply`, made at `target` if need be, and as its `ahead`, what to fetch.

    Depths count floats or pairs. `lead` is the number of panels that are multiplied together, or 0 if the product is
    too brief to hide any fetching.
    """
    routine, _, as_large, data, row, outputs, scale, scale_row, scale_step, run = weight
    start = column * depth + k * PANEL
    if not routine:
        return data + start, data + start + (depth * lead if lead > 1 else length) * PANEL
    leaves = as_large and lead
    distance = 0 if leaves else max(int(lead), 1) * PANEL * row
    for first in range(column, min(column + PANEL, outputs + LANES - 1 & -LANES), LANES):
        place = target + first - column
        invoke(routine, data, row, outputs, scale, scale_row, scale_step, run, distance, first, k, length, place)
    return target, (data >> 2) + start + lead * depth * PANEL if leaves else 0


_named: dict[str, Encoding] = {}


@cache
def _routine(way: Encoding) -> Routine:
    # Numba's cache recognises a closure over a string, and no richer one.
    name = f"{way.kind or 'dense'}_{text_digest(way, way.layout)[:12]}"
    _named[name] = way

    def read(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int, k: int, m: int) -> None:
        _read(name, (a, b, c, d, e, f, g, h, i, j, k, m))

    read.__qualname__ = f"read_{name}"
    return Routine(read)


@intrinsic(prefer_literal=True)
def _read(_: Any, name: Any, operands: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        write_decoder(Emitter(builder), _named[name.literal_value], *cgutils.unpack_tuple(builder, values[1]))

    return types.void(name, operands), generate
