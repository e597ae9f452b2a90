# mypy: allow-untyped-defs
"""Half-precision linear layers, where cuBLAS alone may not be the fastest."""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stepfold.backends.cuda.choice import fastest
from stepfold.backends.cuda.kernels import rows
from stepfold.backends.cuda.kernels.functions import finish
from stepfold.backends.cuda.kernels.launch import aligned, by_rows, launch, pointer
from stepfold.backends.cuda.kernels.places import Place

# Rows, columns, warps, stages, and whether a program stays on its multiprocessor from tile to tile. Two programs of the
# second kind share a multiprocessor, so that one's activation overlaps the other's products.
_LARGE_TILES = ((128, 256, 8, 3, True), (128, 128, 4, 3, False))
_SMALL_TILES = ((64, 64, 4, 5, False),)
_DEPTH = 64


@by_rows
def activated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, gate: int | None, place: Place | None = None
) -> Tensor:
    """Graph operation: a layer and its activation. If `gate` is 0 or 1, that half is activated and gates the other."""
    flat, bias = x.reshape(-1, x.shape[-1]), bias if bias is None else bias.contiguous()
    out = place.matrix(len(weight) // (1 if gate is None else 2), gaps=True) if place else None
    layer = aligned(flat), aligned(weight), bias, kind, gate, out
    candidates = {"cublas": partial(_apart, *layer)}
    if kind in ("gelu_tanh", "relu") and gate is None and bias is not None and (out is None or out.is_contiguous()):
        candidates["cublas epilogue"] = partial(
            torch._addmm_activation, bias, flat, weight.t(), use_gelu=kind != "relu", out=out
        )
    for tile in _LARGE_TILES if len(flat) > 256 else _SMALL_TILES:
        if _bytes_staged(*tile) <= _shared_bytes(x.device):
            candidates[f"triton {tile}"] = partial(_together, *layer, *tile)
    problem = flat.shape, weight.shape, x.dtype, bias is None, kind, gate
    return fastest(problem, x.device, candidates).unflatten(0, x.shape[:-1])


def placed_linear(x: Tensor, weight: Tensor, bias: Tensor | None, place: Place) -> Tensor:
    """Graph operation: a plain layer. cuBLAS adds a bias in the same kernel only if the result has no gaps."""
    flat, out = x.reshape(-1, x.shape[-1]), place.matrix(len(weight), gaps=False)
    product = torch.mm if bias is None else partial(torch.addmm, bias)
    return product(flat, weight.t(), out=out).unflatten(0, x.shape[:-1])


@by_rows
def deep_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Graph operation: a layer with few rows and many inputs. Cutting its sums into pieces can fill the GPU."""
    flat = x.flatten(0, -2)
    candidates = {"whole": partial(torch.nn.functional.linear, flat, weight, bias)}
    for pieces in (3, 6, 12):
        if x.shape[-1] % (8 * pieces) == 0:
            candidates[f"{pieces} pieces"] = partial(_in_pieces, flat, weight, bias, pieces)
    return fastest((flat.shape, weight.shape, x.dtype), x.device, candidates).unflatten(0, x.shape[:-1])


def _bytes_staged(height: int, width: int, warps: int, stages: int, stays: bool) -> int:
    """A program that stays writes one tile's result from shared memory while it fetches the next one's operands."""
    return 2 * (stages * _DEPTH * (height + width) + stays * height * width)


def _shared_bytes(device: torch.device) -> float:
    """Triton's interpreter, on the CPU, has no limit."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin if device.type == "cuda" else math.inf


def _in_pieces(x: Tensor, weight: Tensor, bias: Tensor | None, pieces: int) -> Tensor:
    left, right = (item.unflatten(1, (pieces, -1)).transpose(0, 1) for item in (x, weight))
    return summed(torch.bmm(left, right.mT, out_dtype=torch.float32), bias, x.dtype)


def summed(pieces: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    terms = [*pieces, *([] if bias is None else [bias])]
    line = "y0 = " + " + ".join(f"x{i}" for i in range(len(terms)))
    return rows.fused((line,), terms[0].shape, (), [(terms[0].shape, dtype)], *terms)[0]


def _apart(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, gate: int | None, out: Tensor | None) -> Tensor:
    pieces = torch.nn.functional.linear(x, weight, bias).chunk(1 if gate is None else 2, 1)
    line = f"y0 = activate(x{gate or 0}, {kind!r})" + ("" if gate is None else f" * x{1 - gate}")
    result = x.new_empty(pieces[0].shape) if out is None else out
    rows.apply((line,), pieces, [result], result.shape)
    return result


def _together(
    x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, gate: int | None, out: Tensor | None,
    height: int, width: int, warps: int, stages: int, stays: bool,
) -> Tensor:  # fmt: skip
    halves = 1 if gate is None else 2
    result, width = x.new_empty(len(x), len(weight) // halves) if out is None else out, width // halves
    blocks = (x, [height, _DEPTH]), (weight, [width, _DEPTH]), (result, [height, width])
    tensors = [TensorDescriptor(pointer(item), list(item.shape), list(item.stride()), block) for item, block in blocks]
    programs = triton.cdiv(len(x), height) * triton.cdiv(result.shape[1], width)
    if stays and x.is_cuda:
        programs = min(programs, torch.cuda.get_device_properties(x.device).multi_processor_count)
    sizes = *result.shape, x.shape[1]
    settings = kind, gate, height, width, _DEPTH, stays
    launch(_linear, (programs,), *tensors, bias, *sizes, *settings, num_warps=warps, num_stages=stages)
    return result


@triton.jit(do_not_specialize=["m"])
def _linear(
    x, weight, result, bias, m, n, k, KIND: tl.constexpr, GATE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, STAYS: tl.constexpr,
):  # fmt: skip
    if STAYS:
        tiles = tl.cdiv(m, HEIGHT) * tl.cdiv(n, WIDTH)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _tile(tile, x, weight, result, bias, m, n, k, KIND, GATE, HEIGHT, WIDTH, DEPTH)
    else:
        _tile(tl.program_id(0), x, weight, result, bias, m, n, k, KIND, GATE, HEIGHT, WIDTH, DEPTH)


@triton.jit
def _tile(
    tile, x, weight, result, bias, m, n, k, KIND: tl.constexpr, GATE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Tiles go in bands of eight rows, whose inputs stay in the cache.
    band = 8 * tl.cdiv(n, WIDTH)
    rows = tl.minimum(tl.cdiv(m, HEIGHT) - tile // band * 8, 8)
    top, left = (tile // band * 8 + tile % band % rows) * HEIGHT, tile % band // rows * WIDTH
    first, second = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        inputs = x.load([top, step * DEPTH])
        first = tl.dot(inputs, weight.load([left, step * DEPTH]).T, first)
        if GATE is not None:
            second = tl.dot(inputs, weight.load([n + left, step * DEPTH]).T, second)
    value = finish(first, second, bias, left + tl.arange(0, WIDTH)[None, :], n, KIND, GATE)
    result.store([top, left], value.to(result.dtype))
