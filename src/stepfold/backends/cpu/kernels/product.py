"""The matrix product inside every kernel, and the elementwise work that can follow it for free."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import types
from numba.core import cgutils

from stepfold.backends.cpu.kernels.launch import Routine
from stepfold.backends.cpu.kernels.simd import (
    INT,
    LANES,
    PANEL,
    ROWS,
    VECTOR,
    VECTORS,
    Emitter,
    absolute,
    exp,
    fma,
    helper,
    instruction,
    load,
    maximum,
    prefetch,
    splat,
    store,
    store_pairs,
)

ACTIVATIONS = ("none", "silu", "gelu_tanh", "gelu", "relu")
AS_PAIRS = 8  # is added to an activation's index, for a result in bfloat16
LINE = 16  # floats in a cache line
# Weights in fp16 are kept this much larger, since transformed kernels would be among its subnormal numbers.
HALF_SCALE = 2.0**10


def _write_tiles(
    step: Callable[..., Any], halves: bool, emit: Emitter, rows: Any, vectors: Any, *operands: Any
) -> None:
    """Branch to the loop that is written out for this many rows and vectors."""
    builder = emit.builder
    builder.function.attributes.add("noinline")
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(rows, INT(VECTORS + 1)), vectors), done)
    for height in range(1, ROWS + 1):
        for width in range(1, VECTORS + 1):
            block = builder.append_basic_block()
            switch.add_case(height * (VECTORS + 1) + width, block)
            builder.position_at_end(block)
            _write_tile(step, halves, emit, height, width, *operands)
            builder.branch(done)
    builder.position_at_end(done)


def _write_tile(step: Callable[..., Any], halves: bool, emit: Emitter, height: int, width: int, *operands: Any) -> None:
    builder = emit.builder
    depth, a, a_row, a_step, b, b_step, c, accumulate, ahead, ahead_step = operands
    a, b, c, ahead = map(emit.pointer, (a, b, c, ahead))
    cells = [(i, j) for i in range(height) for j in range(width)]
    sums = {cell: cgutils.alloca_once_value(builder, VECTOR(None)) for cell in cells}
    rows = [emit.offset(a, a_row, i) for i in range(height)]
    read = emit.load_halves if halves else emit.load
    with emit.loop(depth) as index:
        line = builder.gep(b, [builder.mul(index, b_step)])
        columns = [read(emit.offset(line, LANES >> halves, j)) for j in range(width)]
        upcoming = builder.gep(ahead, [builder.mul(index, ahead_step)])
        for j in range(VECTORS // 2):
            emit.prefetch(emit.offset(upcoming, LINE, j))
        along = builder.mul(index, a_step)
        # The rows below are next: each step asks for a piece of one of them. With AVX2 that gains nothing, and where
        # rows are 4 KiB apart it drives the present ones out of the cache and halves the speed.
        if LANES > 8:
            below = builder.mul(builder.add(builder.and_(index, INT(7)), INT(height)), a_row)
            emit.prefetch(builder.gep(a, [builder.add(below, along)]))
        for i, row in enumerate(rows):
            value = emit.splat(builder.load(builder.gep(row, [along])))
            for j, column in enumerate(columns):
                builder.store(step(emit, value, column, builder.load(sums[i, j])), sums[i, j])
    places = {(i, j): emit.offset(c, i * PANEL + j * LANES) for i, j in cells}
    for cell in cells if halves else ():
        builder.store(builder.fmul(builder.load(sums[cell]), emit.splat(1 / HALF_SCALE)), sums[cell])
    with builder.if_then(builder.icmp_signed("!=", accumulate, INT(0))):
        for cell in cells:
            builder.store(builder.fadd(builder.load(sums[cell]), emit.load(places[cell])), sums[cell])
    for cell in cells:
        emit.store(places[cell], builder.load(sums[cell]))


def _multiplier(step: Callable[..., Any], halves: bool = False) -> Any:
    tile, row = instruction(types.void, *[types.int64] * 12)(partial(_write_tiles, step, halves)), PANEL >> halves

    def multiply(
        rows: int,
        vectors: int,
        depth: int,
        a: int,
        a_row: int,
        a_step: int,
        b: int,
        b_step: int,
        c: int,
        add: int,
        ahead: int,
    ) -> None:
        """Compute c[rows, PANEL] = a[rows, depth] @ b[depth, vectors * LANES], plus c itself if `add`.

        Meanwhile the `depth * PANEL` floats at `ahead`, the next b, are fetched from memory at an even pace.
        """
        blocks = (rows + ROWS - 1) // ROWS
        base, extra = rows // blocks, rows % blocks
        pace = min(PANEL // 2, (row + blocks - 1) // blocks) if ahead else 0
        ahead = ahead if ahead else b
        for block in range(blocks):
            height = base + (block < extra)
            tile(height, vectors, depth, a, a_row, a_step, b, b_step, c, add, ahead, pace)
            a += height * a_row
            c += height * PANEL
            ahead += depth * pace

    multiply.__qualname__ = f"multiply_by_{step.__name__}_{row}"  # Cached kernels share code that has the same name.
    return helper(multiply)


multiply, _multiply_pairs = _multiplier(Emitter.fma), _multiplier(Emitter.fma_pairs)
_multiply_halves = _multiplier(Emitter.fma, halves=True)


@Routine
def product_with_halves(
    m: int, n: int, depth: int, a: int, a_row: int, a_step: int, b: int, b_step: int, c: int, add: int, ahead: int
) -> None:
    """`multiply`, with b in fp16 and HALF_SCALE times too large."""
    _multiply_halves(m, n, depth, a, a_row, a_step, b, b_step, c, add, ahead)


@cache
def multiplier(pairs: bool) -> Routine:
    """Return `multiply` for kernels to `invoke`: on floats, or with a and b as pairs along their depth."""

    def product(
        m: int, n: int, depth: int, a: int, a_row: int, a_step: int, b: int, b_step: int, c: int, add: int, ahead: int
    ) -> None:
        if pairs:
            _multiply_pairs(m, n, depth, a, a_row, a_step, b, b_step, c, add, ahead)
        else:
            multiply(m, n, depth, a, a_row, a_step, b, b_step, c, add, ahead)

    product.__qualname__ = "product_of_pairs" if pairs else "product"
    return Routine(product)


@helper
def silu(x: Any) -> Any:
    return x / (splat(1) + exp(splat(0) - x))


@helper
def gelu_tanh(x: Any) -> Any:
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (splat(1) + exp(x * fma(x * x, splat(0.044715 * scale), splat(scale))))


@helper
def gelu(x: Any) -> Any:
    """Abramowitz and Stegun's 7.1.26 gives erfc to 1.5e-7."""
    size = absolute(x)
    t = splat(1) / fma(size, splat(0.3275911 / math.sqrt(2)), splat(1))
    series = fma(fma(splat(1.061405429), t, splat(-1.453152027)), t, splat(1.421413741))
    series = fma(fma(series, t, splat(-0.284496736)), t, splat(0.254829592)) * t
    return fma(size * splat(-0.5), series * exp(x * x * splat(-0.5)), maximum(splat(0), x))


@helper
def finish(source: int, row: int, count: int, column: int, vectors: int, epilogue: tuple[int, ...]) -> None:
    """Write `count` rows of a panel out as `activation(source + bias) * factor + addend`. A ReLU comes last instead.

    A factor or addend has one row for every `group` rows of the result. An address of 0 stands for none.
    """
    out, out_row, bias, activation, factor, factor_row, factor_group, addend, addend_row, addend_group = epilogue
    pairs, activation = activation // AS_PAIRS, activation % AS_PAIRS
    for i in range(row, row + count):
        factors = factor + (i if factor_group == 1 else i // factor_group) * factor_row + column
        addends = addend + (i if addend_group == 1 else i // addend_group) * addend_row + column
        target = out + (i * out_row + column >> pairs)
        for j in range(0, vectors * LANES, LANES):
            value = load(source + j)
            if bias:
                value = value + load(bias + column + j)
            if activation == 1:
                value = silu(value)
            elif activation == 2:
                value = gelu_tanh(value)
            elif activation == 3:
                value = gelu(value)
            if factor:
                value = value * load(factors + j)
            if addend:
                value = value + load(addends + j)
            if activation == 4:
                value = maximum(splat(0), value)
            if pairs:
                store_pairs(target + (j >> 1), value)
            else:
                store(target + j, value)
        source += PANEL


@helper
def expect_rows(row: int, count: int, column: int, epilogue: tuple[int, ...]) -> None:
    """Start fetching what `finish` will touch. Its rows are too far apart for the processor to foresee."""
    out, out_row, _, activation, factor, factor_row, factor_group, addend, addend_row, addend_group = epilogue
    for i in range(row, row + count):
        for j in range(column, column + PANEL, LINE):
            prefetch(out + (i * out_row + j >> activation // AS_PAIRS))
            if factor and factor_group == 1:
                prefetch(factor + i * factor_row + j)
            if addend and addend_group == 1:
                prefetch(addend + i * addend_row + j)
