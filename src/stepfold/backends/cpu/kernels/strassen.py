"""One level of Strassen's product: seven half-size products in place of eight.

The halves are a block's upper and lower rows, the first and second half of the inputs, and two neighbouring panels.
Sums of weights are formed a slice at a time in cache, so they take no memory.

The method mixes rows with rows and columns with columns, so that one takes on another's rounding, or its NaN. Rows are
compared beforehand and columns afterwards, and where either differ too much the caller uses the plain product.
"""

import math

from stepfold.backends.cpu.kernels.launch import invoke
from stepfold.backends.cpu.kernels.reader import read_panel, slice_length
from stepfold.backends.cpu.kernels.simd import (
    LANES,
    PANEL,
    absolute,
    fma,
    helper,
    lane_max,
    lane_sum,
    load,
    maximum,
    minimum,
    splat,
    store,
)

_DEPTH = 256 if LANES > 8 else 512
# With fewer, the sums of weights cost what the method saves.
MIN_ROWS = 192 if LANES > 8 else 96
# The operands of a thread's block of rows should stay in its share of the last-level cache, or the speed halves.
_BLOCK_FLOATS = 5 * 2**18
# A row takes on the rounding of the row that it is paired with, so the two must be within this factor in size.
_BALANCE = 16
# A column takes on the rounding of the seven products, so they may be at most this factor larger than it is.
_CANCELLATION = 256


def block_rows(depth: int) -> int:
    return min(516, max(132, _BLOCK_FLOATS * 4 // (7 * depth)))


def scratch_floats(rows: int, depth: int) -> int:
    return 7 * (depth // 2 + PANEL) * (rows // 2) + 5 * _DEPTH * PANEL


@helper
def _stride(weight: tuple[int, ...], middle: int) -> int:
    return slice_length(weight, middle, _DEPTH) + LANES - 1 & -LANES  # type: ignore[no-any-return]


@helper
def sum_rows(x: int, spacing: int, half: int, depth: int, sums: int, weight: tuple[int, ...]) -> bool:
    """Form the input's seven operands, in the order of their use. Return False if the rows are too unequal."""
    middle = depth // 2
    stride = _stride(weight, middle)
    for i in range(half):
        above = below = splat(0)
        for start in range(0, middle, stride):
            upper, lower, n = x + i * spacing + start, x + (half + i) * spacing + start, min(stride, middle - start)
            target, step = sums + 7 * half * start + i * n, half * n
            for k in range(0, n, LANES):
                a11, a12 = load(upper + k), load(upper + middle + k)
                a21, a22 = load(lower + k), load(lower + middle + k)
                above = maximum(above, maximum(absolute(a11), absolute(a12)))
                below = maximum(below, maximum(absolute(a21), absolute(a22)))
                store(target + k, a21 + a22)
                store(target + step + k, a22)
                store(target + 2 * step + k, a21 - a11)
                store(target + 3 * step + k, a11 + a22)
                store(target + 4 * step + k, a12 - a22)
                store(target + 5 * step + k, a11)
                store(target + 6 * step + k, a11 + a12)
        first, second = lane_max(above), lane_max(below)
        if not (first <= _BALANCE * second and second <= _BALANCE * first):
            return False
    return True


@helper
def _add(first: int, sign: float, second: int, count: int, target: int) -> int:
    for i in range(0, count, LANES):
        store(target + i, fma(load(second + i), splat(sign), load(first + i)))
    return target


@helper
def _multiply(product: int, rows: int, depth: int, a: int, b: int, c: int, add: int, ahead: int) -> None:
    invoke(product, rows, PANEL // LANES, depth, a, depth, 1, b, PANEL, c, add, ahead)


@helper
def multiply_panels(product: int, half: int, depth: int, sums: int, weight: tuple[int, ...], column: int) -> int:
    """Multiply by the two panels from `column`. Return the address of the results, one panel's rows after the other's.

    Return 0 if they cannot be trusted.
    """
    middle, beside = depth // 2, column + PANEL
    size, room, out = half * PANEL, _DEPTH * PANEL, sums + 7 * middle * half
    mixed, stride = out + 7 * size, _stride(weight, middle)
    for k in range(0, middle, stride):
        n = min(stride, middle - k)
        b11, next11 = read_panel(weight, depth, column, k, n, 2, mixed + room)
        b21, next21 = read_panel(weight, depth, column, middle + k, n, 2, mixed + 2 * room)
        b12, next12 = read_panel(weight, depth, beside, k, n, 2, mixed + 3 * room)
        b22, next22 = read_panel(weight, depth, beside, middle + k, n, 2, mixed + 4 * room)
        count, a, step = n * PANEL, sums + 7 * half * k, half * n
        _multiply(product, half, n, a, b11, out + size, k, 0)
        _multiply(product, half, n, a + step, _add(b21, -1.0, b11, count, mixed), out + 3 * size, k, 0)
        _multiply(product, half, n, a + 2 * step, _add(b11, 1.0, b12, count, mixed), out + 5 * size, k, 0)
        _multiply(product, half, n, a + 3 * step, _add(b11, 1.0, b22, count, mixed), out, k, next11)
        _multiply(product, half, n, a + 4 * step, _add(b21, 1.0, b22, count, mixed), out + 6 * size, k, next21)
        _multiply(product, half, n, a + 5 * step, _add(b12, -1.0, b22, count, mixed), out + 2 * size, k, next12)
        _multiply(product, half, n, a + 6 * step, b22, out + 4 * size, k, next22)
    return out if _combine(out, size) else 0


@helper
def _combine(out: int, size: int) -> bool:
    """Turn the seven products into the four quarters. Tell whether all is finite and no column is lost in rounding."""
    for start in range(out, out + PANEL, LANES):
        products = left = right = splat(0)
        for i in range(start, start + size, PANEL):
            m1, m2, m3, m4 = load(i), load(i + size), load(i + 2 * size), load(i + 3 * size)
            m5, m6, m7 = load(i + 4 * size), load(i + 5 * size), load(i + 6 * size)
            c11, c21, c12, c22 = m1 + m4 - m5 + m7, m2 + m4, m3 + m5, m1 - m2 + m3 + m6
            store(i, c11)
            store(i + size, c21)
            store(i + 2 * size, c12)
            store(i + 3 * size, c22)
            # Every input and every weight goes into one of these three.
            products = products + fma(m1, m1, fma(m6, m6, m7 * m7))
            left, right = fma(c11, c11, fma(c21, c21, left)), fma(c12, c12, fma(c22, c22, right))
        excess = products - splat(_CANCELLATION**2) * minimum(left, right)
        if not (lane_sum(products) < math.inf and lane_max(excess) <= 0):
            return False
    return True
