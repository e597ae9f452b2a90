"""Elementwise work, with any reductions along rows, as a single kernel.

A body is lines of Triton that compute `y0`, `y1`, ... from `x0`, `x1`, ... on single-precision tiles. It may call
what `functions` has. The loads and stores round it are written here, for the layout that the tensors turn out to have.
A row lies along `axes`: none, one, or two neighbours such as heads and their width.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from stepfold.backends.cuda.kernels.launch import define, launch

Sizes = tuple[int, ...]
Body = tuple[str, ...]

_TILE = 2048
# Sizes and strides that are multiples of this are passed divided by it, which tells Triton that it may load vectors.
_VECTOR = 8


def fused(
    body: Body, shape: Sizes, axes: Sizes, results: Sequence[tuple[Sizes, torch.dtype]], *inputs: Tensor,
    places: Mapping[int, Callable[[Sequence[int]], Tensor]] | None = None,
) -> list[Tensor]:  # fmt: skip
    """Graph operation: run a body over `shape`. Results are laid out like the largest input, with `axes` innermost.

    A result that has a place goes into the tensor that this gives, when told that order of dimensions.
    """
    lead = max(inputs, key=Tensor.numel).expand(shape).stride()
    order = sorted(range(len(shape)), key=lambda i: -lead[i]) if _is_spread(shape, lead) else range(len(shape))
    order, device = [*(i for i in order if i not in axes), *axes], inputs[0].device
    outputs = [
        places[i](order) if places and i in places else torch.empty_permuted(size, order, dtype=dtype, device=device)
        for i, (size, dtype) in enumerate(results)
    ]
    apply(body, inputs, outputs, shape, axes)
    return outputs


def apply(body: Body, inputs: Sequence[Tensor], outputs: Sequence[Tensor], shape: Sizes, axes: Sizes = ()) -> None:
    """Fill the outputs. Each has the whole shape, or a size of 1 along `axes`."""
    tensors = [*inputs, *outputs]
    strides = tuple(tensor.expand(shape).stride() for tensor in tensors)
    kernel, programs, numbers, warps = _prepare(tuple(body), len(inputs), tuple(shape), strides, tuple(axes))
    launch(kernel, (programs,), *tensors, *numbers, num_warps=warps)


def _is_spread(shape: Sizes, strides: Sizes) -> bool:
    return all(stride or size == 1 for size, stride in zip(shape, strides, strict=True))


@dataclass
class _Dimension:
    size: int
    strides: Sizes  # one for each tensor


def _dimensions(shape: Sizes, strides: Sequence[Sizes], order: Sequence[int]) -> list[_Dimension]:
    """Join the neighbours that every tensor walks as one."""
    joined: list[_Dimension] = []
    for i in (i for i in order if shape[i] > 1):
        inner = _Dimension(shape[i], tuple(item[i] for item in strides))
        if joined and joined[-1].strides == tuple(stride * inner.size for stride in inner.strides):
            inner.size *= joined.pop().size
        joined.append(inner)
    return joined


@lru_cache(4096)
def _prepare(
    body: Body, inputs: int, shape: Sizes, strides: tuple[Sizes, ...], axes: Sizes
) -> tuple[Any, int, Sizes, int]:
    """Return the kernel, its number of programs, its integer arguments and its number of warps."""
    # Programs go through the last output as it lies in memory.
    order = sorted((i for i in range(len(shape)) if i not in axes), key=lambda i: -strides[-1][i])
    outer = _dimensions(shape, strides, order)
    along = _dimensions(shape, strides, axes) or [outer.pop() if outer else _Dimension(1, (1,) * len(strides))]
    inner = along[-1]
    height, width = (math.prod(dimension.size for dimension in group) for group in (outer, along))
    columns = triton.next_power_of_2(width)
    if not axes:
        columns = min(columns, 64) if outer else _TILE
    rows = max(1, _TILE // columns)
    reach = max(sum(map(math.prod, zip(shape, item, strict=True))) for item in strides)
    wide = ".to(tl.int64)" if reach > 2**30 else ""
    numbers: dict[str, int] = {}

    def number(value: int, vector: bool = False) -> str:
        name, unit = f"n{len(numbers)}", _VECTOR if vector and value % _VECTOR == 0 else 1
        numbers[name] = value // unit
        return name if unit == 1 else f"({name}{wide} * {unit})"

    lines = [
        f"ROWS: tl.constexpr = {rows}",
        f"COLUMNS: tl.constexpr = {columns}",
        f"width = {number(width, vector=True)}",
        f"program = tl.program_id(0){wide}",
        f"across = {1 if axes else 'tl.cdiv(width, COLUMNS)'}",
        "row = program // across * ROWS + tl.arange(0, ROWS)[:, None]",
        f"column = {'program % across * COLUMNS + ' * (not axes)}tl.arange(0, COLUMNS)[None, :]{wide}",
        f"present = row < {number(height)}",
        "inside = column < width",
        "i0 = row",
    ]
    for i in reversed(range(1, len(outer))):
        size = number(outer[i].size)
        lines += [f"i{i} = i0 % {size}", f"i0 = i0 // {size}"]

    stores = []
    for k, step in enumerate(inner.strides):
        terms = [f"i{i} * {number(item.strides[k], step == 1)}" for i, item in enumerate(outer) if item.strides[k]]
        within = {"column": step}
        if len(along) > 1 and along[0].strides[k] != step * inner.size:
            within = {f"column // {inner.size}": along[0].strides[k], f"column % {inner.size}": step}
        within = {index: stride for index, stride in within.items() if stride}
        if not terms and (k >= inputs or not within):
            terms = ["0 * row"]
        mask = " & ".join(["present"] * bool(terms) + ["inside"] * bool(within))
        terms += [
            index if stride == 1 else f"{index} * {number(stride, step == 1)}" for index, stride in within.items()
        ]
        place = " + ".join([f"p{k}", *terms])
        if k < inputs:
            lines.append(f"x{k} = tl.load({place}, {mask}).to(tl.float32)")
        else:
            stores.append(f"tl.store({place}, y{k - inputs}, {mask})")
    kernel = define(
        "rows", (*(f"p{k}" for k in range(len(strides))), *numbers), (*lines, *body, *stores), tuple(numbers)
    )
    programs = triton.cdiv(height, rows) * triton.cdiv(width, columns)
    return kernel, programs, tuple(numbers.values()), min(16, max(4, columns // 512))
