# mypy: allow-untyped-defs
"""Half-precision attention with no mask, on whichever kernel is fastest for the shape.

The libraries are built for long sequences. The kernel here starts quickly on a prompt's few keys. A prompt that is
padded with one repeated token has equal keys and values at its end, and the kernel can count those as one.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepfold.backends.cuda.choice import fastest
from stepfold.backends.cuda.kernels.launch import aligned, launch
from stepfold.graph import aten

# Queries, keys, warps, stages.
_LONG_TILE, _SHORT_TILE = (64, 64, 4, 3), (64, 32, 4, 3)
_SHORT, _LONG = 128, 1024
_WIDTHS = (64, 128)
_PIECES = 32


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, prune: bool) -> Tensor:
    """Graph operation on (batch, heads, tokens, width), with a width that is a multiple of 8."""
    tensors = aligned(query), aligned(key), aligned(value)
    (_, _, tokens, width), keys = query.shape, key.shape[2]
    candidates = {"flash": lambda: aten._scaled_dot_product_flash_attention(*tensors, scale=scale)[0]}
    # cuDNN compiles in each process, which is not won back on a small problem.
    if (width > max(_WIDTHS) or (keys > _SHORT and tokens >= _LONG)) and torch.backends.cuda.cudnn_sdp_enabled():
        candidates["cudnn"] = lambda: aten._scaled_dot_product_cudnn_attention(*tensors, None, False, scale=scale)[0]
    # Triton 3.6 has miscompiled attention over a partly masked head, to the point of an illegal access.
    if width in _WIDTHS and keys <= _LONG:
        candidates["triton"] = partial(_own, *tensors, scale, False, *(_LONG_TILE if keys > _SHORT else _SHORT_TILE))
        if prune and _SHORT < keys <= tokens // 2:
            candidates["triton, pruned"] = partial(_own, *tensors, scale, True, *_SHORT_TILE)
    return fastest((query.shape, key.shape, query.dtype), query.device, candidates)


def _own(
    query: Tensor, key: Tensor, value: Tensor, scale: float, prune: bool, rows: int, keys: int, warps: int, stages: int
) -> Tensor:
    batch, heads, tokens, width = query.shape
    result = query.new_empty(batch, tokens, heads, width).transpose(1, 2)
    tensors = query, key, value, result
    strides = [stride // 8 for tensor in tensors for stride in tensor.stride()[:3]]
    sizes = heads, key.shape[2], width
    ends = None
    if prune:
        ends = query.new_empty(batch * heads, _PIECES, dtype=torch.int32)
        launch(_find_ends, tuple(ends.shape), key, value, ends, *strides[3:9], *sizes, _LONG // _PIECES)
    grid = (triton.cdiv(tokens, rows) * batch * heads,)
    settings = tokens, scale * math.log2(math.e), *sizes, rows, keys, _PIECES
    launch(_attend, grid, *tensors, ends, *strides, *settings, num_warps=warps, num_stages=stages)
    return result


_STRIDES = [f"{tensor}_{axis}" for tensor in "qkvr" for axis in ("item", "head", "token")]


@triton.jit(do_not_specialize=[*_STRIDES[3:9], "heads", "length"])
def _find_ends(
    k, v, ends, k_item, k_head, k_token, v_item, v_head, v_token, heads, length,
    WIDTH: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """For each piece of each head, find where the keys and values that differ from the last ones end."""
    item, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    token = tl.program_id(1) * KEYS + tl.arange(0, KEYS)[:, None]
    differs = _differs(k + 8 * (item * k_item + head * k_head), k_token, token, length, WIDTH)
    differs |= _differs(v + 8 * (item * v_item + head * v_head), v_token, token, length, WIDTH)
    tl.store(ends + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(tl.where(differs, token + 1, 0)))


@triton.jit
def _differs(start, stride, token, length, WIDTH: tl.constexpr):
    last = tl.load(start + 8 * ((length - 1) * stride) + tl.arange(0, WIDTH)[None, :])
    return (_rows(start + 8 * (token * stride), token < length, WIDTH) != last) & (token < length)


@triton.jit(do_not_specialize=[*_STRIDES, "tokens", "heads", "length"])
def _attend(
    q, k, v, r, ends, q_item, q_head, q_token, k_item, k_head, k_token, v_item, v_head, v_token,
    r_item, r_head, r_token, tokens, scale, heads, length,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PIECES: tl.constexpr,
):  # fmt: skip
    """Strides come divided by 8, which tells Triton that it may load vectors."""
    blocks = tl.cdiv(tokens, ROWS)
    item, head = (tl.program_id(0) // blocks // heads).to(tl.int64), (tl.program_id(0) // blocks % heads).to(tl.int64)
    row = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    q += 8 * (item * q_item + head * q_head + row.to(tl.int64) * q_token)
    k += 8 * (item * k_item + head * k_head)
    v += 8 * (item * v_item + head * v_head)
    r += 8 * (item * r_item + head * r_head + row.to(tl.int64) * r_token)
    bonus = 0.0
    if ends is not None:  # The first of the equal keys stands for them all.
        distinct = tl.max(tl.load(ends + tl.program_id(0) // blocks * PIECES + tl.arange(0, PIECES)))
        bonus, length = tl.log2((length - distinct).to(tl.float32)), distinct + 1

    queries, mixed = _rows(q, row < tokens, WIDTH), tl.zeros((ROWS, WIDTH), tl.float32)
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, length, KEYS):
        token = start + tl.arange(0, KEYS)
        keys = _rows(k + 8 * (token[:, None] * k_token), token[:, None] < length, WIDTH)
        values = _rows(v + 8 * (token[:, None] * v_token), token[:, None] < length, WIDTH)
        offsets = tl.where(token < length - 1, 0.0, tl.where(token < length, bonus, float("-inf")))
        scores = tl.dot(queries, keys.T) * scale + offsets[None, :]
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
    column = tl.arange(0, WIDTH)[None, :]
    tl.store(r + column, mixed * (1.0 / total[:, None]), row < tokens)


@triton.jit
def _rows(starts, present, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts + column, present, 0.0)
