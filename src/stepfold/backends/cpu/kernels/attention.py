"""Attention in memory that grows linearly with the tokens, over the keys that matter.

Scores are held transposed, a panel of queries across, so that the softmax needs no sum along a vector. Before that,
keys that the mask excludes are dropped, and a run of equal keys (padding) becomes one, counted as often as it occurs.
As in ATen, a NaN or an infinity reaches the result even from behind the mask, so a head that has one keeps every key.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.epilogue import aligned
from stepfold.backends.cpu.kernels.launch import Kernel, at, bits, invoke, threads_for_products, unbits, unpack
from stepfold.backends.cpu.kernels.product import LINE, multiplier
from stepfold.backends.cpu.kernels.simd import (
    LANES,
    PANEL,
    ROWS,
    exp,
    fma,
    helper,
    lane_sum,
    load,
    maximum,
    pair_across,
    pair_along,
    prefetch,
    read,
    read_byte,
    rough_exp,
    splat,
    store,
    transpose,
    unless_nan,
    write,
)
from stepfold.base.tensors import address

_KEYS = 16 * ROWS  # scored at a time
# A score this far below the best has a weight of exactly zero in single precision.
_UNDERFLOW = 110
# Peaks start here, so that a score of minus infinity gets a weight of zero even when it is the best so far.
_LOWEST = torch.finfo(torch.float32).min
with torch.inference_mode(False):
    _ZERO, _HIDDEN, _NAN = torch.tensor([0, -math.inf, math.nan], dtype=torch.float32, device="cpu")


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    prune: bool,
    pairs: bool = False,
    replaces: bool = False,
    undefined: bool = False,
) -> Tensor:
    """Tensors are (batch, heads, tokens, width). Heads of keys may be shared.

    A mask of floats is added to the scores, or else `replaces` those where it is not NaN. A query that sees no key
    gives zeros, as in torch's operator, or if that is `undefined` NaN, as after a softmax.

    With `pairs`, both products round their operands to bfloat16. Keys then have an even width, and values LANES or
    more.
    """
    query, key, value = (item if item.stride(3) == 1 else item.contiguous() for item in (query, key, value))
    (batch, heads, queries, depth), (_, key_heads, keys, width) = query.shape, value.shape
    bias = table = (0, 0, 0, 0)
    reach, by_query = math.inf, mask is not None and (replaces or mask.shape[-2:-1] not in ((), (1,)))
    prune = prune and not by_query
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = _choose(mask, _ZERO, _HIDDEN)
        elif prune:  # A finite mask, such as -10000, excludes a key only if no score can make up for it.
            reach = _UNDERFLOW + 2 * abs(scale) * depth * float(query.abs().amax() * key.abs().amax())
        if by_query:
            mask = mask if mask.stride()[-1:] == (1,) and mask.shape[-1] == keys else _along_keys(mask, keys)
            mask = mask.expand(batch, heads, queries, keys)
            table = (at(mask), mask.stride(0), mask.stride(1), mask.stride(2))
        else:
            mask = mask.expand(batch, heads, 1, keys)
            bias = (at(mask), mask.stride(0), mask.stride(1), mask.stride(3))
    threads = threads_for_products(batch * heads * queries * keys * (depth + width + 32))
    # The second product reads down the values' columns. Rows a power of two apart would share a few sets of the cache.
    spacing = width + LINE * (width % 64 == 0 and not pairs)
    size = -(-(keys * (depth + spacing + 2) + (depth + width + 2 * _KEYS + 4) * PANEL + spacing) // LANES) * LANES
    out, scratch = buffers.empty((batch, queries, heads, width)), buffers.empty((threads * size,))
    _attend(
        threads,
        *(batch, heads, heads // key_heads, queries, bits(scale), at(out), at(scratch), size),
        *(number for item in (query, key, value) for number in (at(item), *item.stride()[:3])),
        *bias,
        *(keys, depth, width, prune, bits(reach)),
        *(pairs, multiplier(pairs).compile()),
        *(*table, replaces, undefined, spacing),
    )
    return out.transpose(1, 2)


def replacing(mask: Tensor, fill: Tensor | float) -> Tensor:
    """Return the mask that `replaces` scores as `where(mask, scores, tensor)` or `masked_fill(mask, number)` does."""
    if not isinstance(fill, Tensor):
        chosen = _choose(mask, _NAN.new_full((), fill), _NAN)
    else:
        chosen = torch.where(mask, _NAN, fill) if fill.ndim else _choose(mask, _NAN, aligned(fill))
    return chosen[(None,) * (4 - chosen.ndim)]


def _choose(mask: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where` for two single floats. On a small mask that takes as long as the attention."""
    mask, out = mask.contiguous(), buffers.empty(mask.shape)
    _write_choices(1, address(mask), mask.numel(), at(then), at(otherwise), at(out))
    return out


@Kernel
def _write_choices(begin: int, end: int, context: int) -> None:
    _, mask, count, then, otherwise, out = unpack(context, 0, 6)
    first, second = read(then), read(otherwise)
    for i in range(count):
        write(out + i, first if read_byte(mask + i) else second)


def _along_keys(mask: Tensor, keys: int) -> Tensor:
    return mask.expand(*mask.shape[:-1], keys).contiguous()


@helper
def _copy(source: int, target: int, count: int) -> None:
    if count < LANES:
        for i in range(count):
            write(target + i, read(source + i))
        return
    for i in range(0, count, LANES):
        start = min(i, count - LANES)  # The last vector overlaps the one before.
        store(target + start, load(source + start))


@helper
def _copy_transposed(source: int, source_step: int, target: int, target_step: int, rows: int, columns: int) -> None:
    if rows < LANES or columns < LANES:
        for i in range(rows):
            for j in range(columns):
                write(target + j * target_step + i, read(source + i * source_step + j))
        return
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            row, column = min(i, rows - LANES), min(j, columns - LANES)
            transpose(
                source + row * source_step + column, source_step, target + column * target_step + row, target_step
            )


@helper
def _squares(source: int, count: int) -> Any:
    """Return a vector whose sum is finite unless some value is not, or is large enough to overflow in a product."""
    total = splat(0)
    if count < LANES:
        for i in range(count):
            total = fma(splat(read(source + i)), splat(read(source + i)), total)
        return total
    last = load(source + count - LANES)
    for i in range((count - 1) // LANES):
        value = load(source + i * LANES)
        total = fma(value, value, total)
    return fma(last, last, total)


@helper
def _gather(sources: tuple[int, ...], sizes: tuple[int, ...], targets: tuple[int, ...], drop: bool) -> int:
    """Copy one head's keys, values and biases side by side, with their multiplicities. Return how many remain.

    With `drop`, leave out what the mask excludes, and return 0 if that is everything or is not all finite.
    """
    key, key_step, value, value_step, mask, mask_step = sources
    keys, depth, width, prune, reach = sizes
    kept_keys, kept_values, spacing, biases, counts = targets
    best = -math.inf
    for j in range(keys if mask and unbits(reach) < math.inf else 0):
        best = max(best, read(mask + j * mask_step))
    kept, dropped = 0, splat(0)
    for j in range(keys):
        source, values = key + j * key_step, value + j * value_step
        bias = read(mask + j * mask_step) if mask else 0.0
        if drop and (bias == -math.inf or bias < best - unbits(reach)):
            dropped = dropped + (_squares(source, depth) + _squares(values, width))
            continue
        for d in range(0, max(depth, width), LINE):  # Rows are too far apart for the processor to foresee.
            prefetch(source + 8 * key_step + d)
            prefetch(values + 8 * value_step + d)
        same = 0
        if prune and kept and bias == read(biases + kept - 1):
            while same < depth and read(source + same) == read(kept_keys + (kept - 1) * depth + same):
                same += 1
        if same < depth or not lane_sum(_squares(values, width)) < math.inf:
            _copy(source, kept_keys + kept * depth, depth)
            _copy(values, kept_values + kept * spacing, width)
            write(biases + kept, bias)
            write(counts + kept, 1)
            kept += 1
        else:
            total = kept_values + (kept - 1) * spacing
            for d in range(0, width - LANES + 1, LANES):
                store(total + d, load(total + d) + load(values + d))
            for d in range(width - width % LANES, width):
                write(total + d, read(total + d) + read(values + d))
            write(counts + kept - 1, read(counts + kept - 1) + 1)
    return kept if lane_sum(dropped) < math.inf else 0


@helper
def _pair_rows(rows: int, count: int, width: int) -> None:
    """Make pairs of each two rows, in place. An odd one is paired with zeros. It may spoil a row and a vector more."""
    for d in range(0, width * (count % 2), LANES):
        store(rows + count * width + d, splat(0))
    for j in range((count + 1) // 2):
        source, target = rows + 2 * j * width, rows + j * width
        for d in range(0, width, LANES):
            store(target + d, pair_across(load(source + d), load(source + width + d)))


@helper
def _apply_masks(masks: int, scores: int, count: int, vectors: int, replaces: int) -> None:
    for row in range(0, count * PANEL, PANEL):
        for j in range(row, row + vectors * LANES, LANES):
            mask, score = load(masks + j), load(scores + j)
            store(scores + j, unless_nan(mask, score) if replaces else mask + score)


@helper
def _soften(scores: int, count: int, biases: int, counts: int, peak: int, sums: int, width: int, pairs: int) -> None:
    """Turn one vector of queries' scores into weights, and rescale what has been summed so far to the new peak."""
    old = even = odd = load(peak)
    for j in range(count):
        even, odd = odd, maximum(load(scores + j * PANEL) + splat(read(biases + j)), even)
    new = maximum(even, odd)
    shrink, total = exp(old - new), peak + PANEL
    running = load(total) * shrink
    if pairs:
        other = splat(0)
        for j in range(0, count, 2):
            first, second = rough_exp(load(scores + j * PANEL) + splat(read(biases + j)) - new), splat(0)
            running = fma(first, splat(read(counts + j)), running)
            if j + 1 < count:
                second = rough_exp(load(scores + (j + 1) * PANEL) + splat(read(biases + j + 1)) - new)
                other = fma(second, splat(read(counts + j + 1)), other)
            store(scores + j * (PANEL // 2), pair_across(first, second))
        running = running + other
    else:
        for j in range(count):
            weight = exp(load(scores + j * PANEL) + splat(read(biases + j)) - new)
            running = fma(weight, splat(read(counts + j)), running)
            store(scores + j * PANEL, weight)
    store(peak, new)
    store(total, running)
    for d in range(width):
        store(sums + d * PANEL, load(sums + d * PANEL) * shrink)


@Kernel
def _attend(begin: int, end: int, context: int) -> None:
    threads, batch, heads, sharing, queries, scale, out, scratch, size = unpack(context, 0, 9)
    q, k, v, m = unpack(context, 9, 4), unpack(context, 13, 4), unpack(context, 17, 4), unpack(context, 21, 4)
    sizes, (pairs, product) = unpack(context, 25, 5), unpack(context, 30, 2)
    table, (replaces, undefined, spacing) = unpack(context, 32, 4), unpack(context, 36, 3)
    keys, depth, width = sizes[0], sizes[1], sizes[2]
    panel = scratch + begin * size
    sums = panel + depth * PANEL
    scores = sums + width * PANEL
    masks = scores + _KEYS * PANEL
    peaks = masks + _KEYS * PANEL
    totals = peaks + PANEL
    kept_keys = totals + PANEL
    kept_values = kept_keys + keys * depth + (-keys * depth & LANES - 1)
    biases = kept_values + (keys + 1) * spacing + LANES
    counts = biases + keys

    blocks, gathered, kept = (queries + PANEL - 1) // PANEL, -1, 0
    for item in range(batch * heads * blocks * begin // threads, batch * heads * blocks * end // threads):
        n, head, first = item // (blocks * heads), item // blocks % heads, item % blocks * PANEL
        group = item // blocks // (1 if m[2] else sharing)  # of heads with the same keys, values and mask
        if group != gathered:
            gathered, shared = group, head // sharing
            key, value = k[0] + n * k[1] + shared * k[2], v[0] + n * v[1] + shared * v[2]
            sources = (key, k[3], value, v[3], m[0] + n * m[1] + head * m[2], m[3])
            targets = (kept_keys, kept_values, spacing, biases, counts)
            kept = _gather(sources, sizes, targets, True) or _gather(sources, sizes, targets, False)
            if pairs:
                for j in range(0, kept * depth // 2, LANES):
                    store(kept_keys + j, pair_along(load(kept_keys + 2 * j), load(kept_keys + 2 * j + LANES)))
                _pair_rows(kept_values, kept, width)
        count = min(PANEL, queries - first)
        vectors = (count + LANES - 1) // LANES
        for j in range(0, depth * PANEL if count < PANEL else 0, LANES):
            store(panel + j, splat(0))
        source = q[0] + n * q[1] + head * q[2] + first * q[3]
        target = out + ((n * queries + first) * heads + head) * width
        _copy_transposed(source, q[3], panel, PANEL, count, depth)
        for j in range(0, depth * PANEL, LANES):
            store(panel + j, load(panel + j) * splat(unbits(scale)))
        if pairs:
            _pair_rows(panel, depth, PANEL)
        for j in range(0, PANEL, LANES):
            store(peaks + j, splat(_LOWEST))
            store(totals + j, splat(0))

        for start in range(0, kept, _KEYS):
            length = min(_KEYS, kept - start)
            row, summed = depth >> pairs, width if start else 0
            invoke(product, length, vectors, row, kept_keys + start * row, row, 1, panel, PANEL, scores, 0, 0)
            if table[0]:
                rows = table[0] + n * table[1] + head * table[2] + first * table[3]
                _copy_transposed(rows + start, table[3], masks, PANEL, count, length)
                _apply_masks(masks, scores, length, vectors, replaces)
            for j in range(0, vectors * LANES, LANES):
                _soften(scores + j, length, biases + start, counts + start, peaks + j, sums + j, summed, pairs)
                # Meanwhile fetch a share of the next queries, and of the rows that the results will go to.
                for i in range(j + LANES * start // kept, j + LANES * (start + length) // kept):
                    for d in range(0, max(depth, width), LINE):
                        prefetch(source + (PANEL + i) * q[3] + d)
                        prefetch(target + i * heads * width + d)
            values = kept_values + (start >> pairs) * spacing
            invoke(product, width, vectors, length + pairs >> pairs, values, 1, spacing, scores, PANEL, sums, start, 0)

        for j in range(0, vectors * LANES, LANES):
            # The best key has a weight of 1, unless none has any.
            inverse = splat(1) / maximum(splat(0 if undefined else 0.5), load(totals + j))
            for place in range(sums + j, sums + width * PANEL, PANEL):
                store(place, load(place) * inverse)
        _copy_transposed(sums, PANEL, target, heads * width, width, count)
