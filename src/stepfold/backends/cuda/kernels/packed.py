# mypy: allow-untyped-defs
"""Linear layers on packed weights: widened tile by tile inside the product, or one layer at a time for cuBLAS."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepfold.backends.cuda.choice import fastest
from stepfold.backends.cuda.kernels.decoding import decoder
from stepfold.backends.cuda.kernels.functions import finish
from stepfold.backends.cuda.kernels.launch import aligned, by_rows, launch
from stepfold.backends.cuda.kernels.linear import activated_linear, summed
from stepfold.base.tensors import address
from stepfold.graph import layouts
from stepfold.graph.packed import constant

_Weight = tuple[Tensor, Tensor | None, str, Sequence[int], torch.dtype]

RUN = tl.constexpr(layouts.RUN)
# By the most rows that they suit: rows, outputs and inputs of a tile, warps, and pieces that each sum is cut into.
_TILES = {
    16: ((16, 32, 256, 4, 1), (16, 64, 128, 4, 4)),
    256: ((64, 64, 64, 4, 1), (64, 64, 64, 4, 4)),
    2**63: ((128, 128, 64, 8, 1),),
}
# A product and a sum that became one instruction would round once, where the libraries round twice.
_EXACT = {"enable_fp_fusion": False}


def widened(
    data: Tensor, scale: Tensor | None, kind: str, shape: Sequence[int], compute: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Graph operation: `graph.packed.unpack` as one kernel."""
    result, width, depth = data.new_empty(tuple(shape), dtype=dtype), 8, 256
    grid = (triton.cdiv(shape[0], width) * triton.cdiv(shape[1], depth),)
    launch(_widen, grid, result, shape[0], *_source(data, scale, kind, shape, compute), width, depth, **_EXACT)
    return result


@by_rows
def packed_linear(
    x: Tensor, data: Tensor, scale: Tensor | None, kind: str, shape: Sequence[int], compute: torch.dtype,
    bias: Tensor | None, activation: str | None, gate: int | None,
) -> Tensor:  # fmt: skip
    """Graph operation: `activated_linear` on a packed weight, or with no activation."""
    flat, weight = x.reshape(-1, x.shape[-1]), (data, scale, kind, shape, compute)
    layer = aligned(flat), weight, bias if bias is None else bias.contiguous(), activation, gate
    candidates = {"whole layer": partial(_apart, *layer)}
    for tile in next(tiles for most, tiles in _TILES.items() if len(flat) <= most):
        if tile[-1] == 1 or activation is None:
            candidates[f"triton {tile}"] = partial(_together, *layer, *tile)
    scales = None if scale is None else (scale.shape, scale.dtype)
    problem = flat.shape, x.dtype, scales, kind, tuple(shape), compute, bias is None, activation, gate
    return fastest(problem, x.device, candidates).reshape(*x.shape[:-1], -1)


def _apart(x: Tensor, weight: _Weight, bias: Tensor | None, activation: str | None, gate: int | None) -> Tensor:
    layer = x, widened(*weight, x.dtype), bias
    return torch.nn.functional.linear(*layer) if activation is None else activated_linear(*layer, activation, gate)


def _together(
    x: Tensor, weight: _Weight, bias: Tensor | None, activation: str | None, gate: int | None,
    height: int, width: int, depth: int, warps: int, pieces: int,
) -> Tensor:  # fmt: skip
    halves, whole = 1 if gate is None else 2, pieces == 1
    outputs, width = weight[3][0] // halves, width // halves
    result = x.new_empty(pieces, len(x), outputs, dtype=x.dtype if whole else torch.float32)
    grid = triton.cdiv(len(x), height), triton.cdiv(outputs, width), pieces
    given = x, bias if whole else None, result, len(x), outputs, x.stride(0), *_source(*weight)
    stages = 1 if layouts.LAYOUTS[weight[2]].level.table else 2  # Each look-up in a table would be fetched ahead.
    launch(_product, grid, *given, activation, gate, height, width, depth, num_warps=warps, num_stages=stages, **_EXACT)
    return result[0] if whole else summed(result, bias, x.dtype)


def _source(data: Tensor, scale: Tensor | None, kind: str, shape: Sequence[int], compute: torch.dtype) -> Any:
    """Return the arguments through which a kernel reads a packed matrix."""
    data = data.contiguous().view(torch.uint8)
    data = data.clone() if address(data) % 2 else data  # Blocks hold fp16 numbers.
    steps = (0, 0, 0) if scale is None else (*scale.expand(shape[0], -1).stride(), shape[1] // scale.shape[1])
    levels = layouts.LAYOUTS[kind].level.table
    return (
        data,
        scale,
        constant(levels, torch.float32, data) if levels else None,
        shape[1],
        *steps,
        decoder(kind, compute),
    )


@triton.jit
def _tile(row, start, data, scale, table, k, row_step, run_step, run, DECODE: tl.constexpr, DEPTH: tl.constexpr):
    """Widen DEPTH inputs of some rows. Past the last input, its run comes again."""
    first = tl.minimum(tl.arange(0, DEPTH // RUN) * RUN + start, k - RUN)
    values = DECODE(data, scale, table, row[:, None, None], first[None, :, None], k, row_step, run_step, run)
    return tl.reshape(values, (row.shape[0], DEPTH))


@triton.jit
def _widen(
    result, n, data, scale, table, k, row_step, run_step, run,
    DECODE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(k, DEPTH)
    row, start = tl.program_id(0) // across * WIDTH + tl.arange(0, WIDTH), tl.program_id(0) % across * DEPTH
    values = _tile(tl.minimum(row, n - 1), start, data, scale, table, k, row_step, run_step, run, DECODE, DEPTH)
    column = start + tl.arange(0, DEPTH)[None, :]
    tl.store(result + row[:, None] * k + column, values, (row[:, None] < n) & (column < k))


@triton.jit(do_not_specialize=["m"])
def _product(
    x, bias, result, m, n, x_step, data, scale, table, k, row_step, run_step, run, DECODE: tl.constexpr,
    KIND: tl.constexpr, GATE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # The weight is the left operand, which tensor cores can take from registers. So tiles are transposed.
    token = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[None, :]
    output = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    row, piece = tl.minimum(output, n - 1), tl.program_id(2)
    first, second = tl.zeros((WIDTH, HEIGHT), tl.float32), tl.zeros((WIDTH, HEIGHT), tl.float32)
    for step in range(piece, tl.cdiv(k, DEPTH), tl.num_programs(2)):
        column = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(x + token * x_step + column, (token < m) & (column < k), 0.0)
        weights = _tile(row, step * DEPTH, data, scale, table, k, row_step, run_step, run, DECODE, DEPTH)
        first = tl.dot(weights.to(inputs.dtype), inputs, first)
        if GATE is not None:
            weights = _tile(n + row, step * DEPTH, data, scale, table, k, row_step, run_step, run, DECODE, DEPTH)
            second = tl.dot(weights.to(inputs.dtype), inputs, second)
    value = finish(first, second, bias, output[:, None], n, KIND, GATE)
    tl.store(result + (piece * m + token) * n + output[:, None], value, (token < m) & (output[:, None] < n))
