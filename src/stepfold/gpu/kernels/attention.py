# mypy: allow-untyped-defs
"""Half-precision attention with no mask, on whichever kernel is fastest for the shape.

Libraries pad a head to a power of two or so, and are built for long sequences. The kernel here takes a head in two
pieces, such as 32 + 8 or 64 + 24, and starts quickly on a prompt's few keys. A prompt that is padded with one
repeated token has equal keys and values at its end, and the kernel can count those as one.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepfold.gpu.choice import fastest
from stepfold.gpu.kernels.launch import aligned, launch
from stepfold.graph import aten

# Queries, keys, warps, stages.
_LONG_TILES = ((128, 64, 8, 3), (64, 64, 4, 3))
_SHORT_TILES = ((64, 32, 4, 3),)
_SHORT = 128
_LONGEST_PROMPT, _PIECES = 1024, 16


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, prune: bool) -> Tensor:
    """Graph operation on (batch, heads, tokens, width), with a width that is a multiple of 8."""
    tensors = aligned(query), aligned(key), aligned(value)
    candidates = {"flash": lambda: aten._scaled_dot_product_flash_attention(*tensors, scale=scale)[0]}
    # cuDNN compiles in each process, which is not won back on a small problem.
    if key.shape[2] > _SHORT and query.shape[2] >= 1024 and torch.backends.cuda.cudnn_sdp_enabled():
        candidates["cudnn"] = lambda: aten._scaled_dot_product_cudnn_attention(*tensors, None, False, scale=scale)[0]
    for tile in _LONG_TILES if key.shape[2] > _SHORT else _SHORT_TILES:
        candidates[f"triton {tile}"] = partial(_own, *tensors, scale, False, *tile)
    if prune and _SHORT < key.shape[2] <= min(_LONGEST_PROMPT, query.shape[2] // 2):
        candidates["triton, pruned"] = partial(_own, *tensors, scale, True, *_SHORT_TILES[0])
    return fastest((query.shape, key.shape, query.dtype), query.device, candidates)


def _own(
    query: Tensor, key: Tensor, value: Tensor, scale: float, prune: bool, rows: int, keys: int, warps: int, stages: int
) -> Tensor:
    batch, heads, tokens, width = query.shape
    result = query.new_empty(batch, tokens, heads, width).transpose(1, 2)
    first = max(16, 2 ** int(math.log2(width)))
    second = max(16, triton.next_power_of_2(width - first)) if width > first else 0
    tensors = query, key, value, result
    strides = [stride // 8 for tensor in tensors for stride in tensor.stride()[:3]]
    sizes = heads, tokens, key.shape[2], scale * math.log2(math.e), width, first, second, rows, keys, _PIECES
    grid = (triton.cdiv(tokens, rows) * batch * heads,)
    ends = None
    if prune:
        ends = query.new_empty(batch * heads, _PIECES, dtype=torch.int32)
        block = _LONGEST_PROMPT // _PIECES, triton.next_power_of_2(width)
        launch(_find_ends, tuple(ends.shape), key, value, ends, *strides[3:9], heads, key.shape[2], width, *block)
    launch(_attend, grid, *tensors, ends, *strides, *sizes, num_warps=warps, num_stages=stages)
    return result


_STRIDES = [f"{tensor}_{axis}" for tensor in "qkvr" for axis in ("item", "head", "token")]


@triton.jit(do_not_specialize=[*_STRIDES[3:9], "heads", "length"])
def _find_ends(
    k, v, ends, k_item, k_head, k_token, v_item, v_head, v_token, heads, length,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each piece of each head, find where the keys and values that differ from the last ones end."""
    item, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    token = tl.program_id(1) * KEYS + tl.arange(0, KEYS)[:, None]
    differs = _differs(k + 8 * (item * k_item + head * k_head), k_token, token, length, WIDTH, BLOCK)
    differs |= _differs(v + 8 * (item * v_item + head * v_head), v_token, token, length, WIDTH, BLOCK)
    tl.store(ends + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(tl.where(differs, token + 1, 0)))


@triton.jit
def _differs(start, stride, token, length, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    last = _piece(start + 8 * ((length - 1 + 0 * token) * stride), token < length, 0, BLOCK, WIDTH)
    return _piece(start + 8 * (token * stride), token < length, 0, BLOCK, WIDTH) != last


@triton.jit(do_not_specialize=[*_STRIDES, "heads", "tokens", "length"])
def _attend(
    q, k, v, r, ends, q_item, q_head, q_token, k_item, k_head, k_token, v_item, v_head, v_token,
    r_item, r_head, r_token, heads, tokens, length, scale,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    PIECES: tl.constexpr,
):  # fmt: skip
    """Strides come divided by 8, which tells Triton that it may load vectors."""
    blocks = tl.cdiv(tokens, ROWS)
    item, head = (tl.program_id(0) // blocks // heads).to(tl.int64), (tl.program_id(0) // blocks % heads).to(tl.int64)
    row = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    q += 8 * (item * q_item + head * q_head + row.to(tl.int64) * q_token)
    k += 8 * (item * k_item + head * k_head)
    v += 8 * (item * v_item + head * v_head)
    r += 8 * (item * r_item + head * r_head + row.to(tl.int64) * r_token)

    q1, sum1 = _piece(q, row < tokens, 0, FIRST, WIDTH), tl.zeros((ROWS, FIRST), tl.float32)
    q2, sum2 = q1, tl.zeros((ROWS, SECOND if SECOND else 1), tl.float32)
    if SECOND:
        q2 = _piece(q, row < tokens, FIRST, SECOND, WIDTH)
    state = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32), sum1, sum2
    whole, bonus = length // KEYS * KEYS, 0.0
    if ends is not None:  # The first of the equal keys stands for them all.
        distinct = tl.max(tl.load(ends + tl.program_id(0) // blocks * PIECES + tl.arange(0, PIECES)))
        whole, bonus = distinct // KEYS * KEYS, tl.log2((length - distinct).to(tl.float32)) / scale
        length = distinct + 1
    for start in range(0, whole, KEYS):
        state = _fold(state, q1, q2, k, v, k_token, v_token, start, None, 0.0, scale, WIDTH, FIRST, SECOND, KEYS)
    if whole < length:
        state = _fold(state, q1, q2, k, v, k_token, v_token, whole, length, bonus, scale, WIDTH, FIRST, SECOND, KEYS)

    _, total, sum1, sum2 = state
    inverse = 1.0 / total[:, None]
    column = tl.arange(0, FIRST)[None, :]
    tl.store(r + column, sum1 * inverse, (row < tokens) & (column < WIDTH))
    if SECOND:
        rest = FIRST + tl.arange(0, SECOND)[None, :]
        tl.store(r + rest, sum2 * inverse, (row < tokens) & (rest < WIDTH))


@triton.jit
def _piece(rows, present, START: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    column = START + tl.arange(0, SIZE)[None, :]
    return tl.load(rows + column, present & (column < WIDTH), 0.0)


@triton.jit
def _fold(
    state, q1, q2, k, v, k_token, v_token, start, length, bonus, scale,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Add a block of keys to the running softmax. `length` is None if the block is whole; the last key gets `bonus`."""
    peak, total, sum1, sum2 = state
    token = start + tl.arange(0, KEYS)
    present = tl.full((KEYS, 1), True, tl.int1) if length is None else token[:, None] < length
    keys, values = k + 8 * (token[:, None] * k_token), v + 8 * (token[:, None] * v_token)
    scores = tl.dot(q1, _piece(keys, present, 0, FIRST, WIDTH).T)
    if SECOND:
        scores = tl.dot(q2, _piece(keys, present, FIRST, SECOND, WIDTH).T, scores)
    if length is not None:
        scores += tl.where(token < length - 1, 0.0, tl.where(token < length, bonus, float("-inf")))[None, :]
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    total = total * decay + tl.sum(weights, 1)
    weights = weights.to(q1.dtype)
    sum1 = tl.dot(weights, _piece(values, present, 0, FIRST, WIDTH), sum1 * decay[:, None])
    if SECOND:
        sum2 = tl.dot(weights, _piece(values, present, FIRST, SECOND, WIDTH), sum2 * decay[:, None])
    return higher, total, sum1, sum2
