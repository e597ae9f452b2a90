"""Elementwise arithmetic and sums along the last dimension, many operations in one pass over memory.

One kernel interprets every `Program`, so a new one costs no compilation. It takes a block of rows through all the
instructions while the values between them stay in the first-level cache.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.epilogue import aligned
from stepfold.backends.cpu.kernels.launch import Kernel, at, threads_for, unbits, unpack
from stepfold.backends.cpu.kernels.product import gelu, gelu_tanh, silu
from stepfold.backends.cpu.kernels.simd import (
    LANES,
    exp,
    helper,
    lane_sum,
    load,
    load_first,
    maximum,
    minimum,
    read,
    splat,
    square_root,
    store,
    store_first,
)
from stepfold.base.tensors import address

ADD, MUL, SUB, DIV, COPY, MAX, MIN, SQRT, SILU, MISH, GELU, GELU_TANH, SIGMOID, SUM, SPREAD, NUMBER = range(16)
_CACHED_FLOATS = 6144
_AXES = 3


class Instruction(NamedTuple):
    """Operands are places: the tensors, then the result, then the registers.

    A register of width 1 holds a whole vector of its value, and has a step of 0. SPREAD fills one from a tensor of
    width 1, and NUMBER with the `bits` in `first`.
    """

    code: int
    width: int
    target: int
    column: int
    first: int
    first_step: int = 1
    second: int = 0
    second_step: int = 0


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    registers: tuple[int, ...]  # their widths; 0 for a number, which all rows share
    width: int  # of the result
    original: Callable[..., Sequence[Tensor]] = field(compare=False, repr=False)  # the same on torch's operators

    def __hash__(self) -> int:
        return hash((len(self.instructions), self.registers, self.width))


def run_rows(program: Program, *tensors: Tensor) -> Tensor:
    """The tensors' leading dimensions broadcast. The result is contiguous."""
    tensors = tuple([x if x.stride()[-1:] in ((), (1,)) and not address(x) % 4 else aligned(x) for x in tensors])
    shape, sizes, steps, block, share, rest = _lay_out(program, tuple([(x.shape, x.stride()) for x in tensors]))
    if len(sizes) > _AXES:
        return run_rows(program, *(x.expand(*shape[:-1], *x.shape[-1:] or [1]).contiguous() for x in tensors))
    out = buffers.empty(shape)
    threads = threads_for(out)
    scratch = buffers.empty((threads * share,))
    places = [item for x, step in zip((*tensors, out), steps, strict=True) for item in (at(x), *step)]
    counts = len(steps), len(program.registers), len(program.instructions)
    _run_rows(threads, *sizes, block, at(scratch), share, *counts, *places, *rest)
    return out


@lru_cache(maxsize=4096)
def _lay_out(program: Program, layouts: tuple[tuple[Sequence[int], Sequence[int]], ...]) -> tuple[Any, ...]:
    """Return the result's shape, its leading sizes merged into few, and each tensor's steps along those.

    Then come the rows in a block, a thread's scratch floats, and the kernel's last arguments.
    """
    rank = max(len(shape) for shape, _ in layouts)
    padded = [([1] * (rank - len(shape)) + [*shape], [0] * (rank - len(shape)) + [*steps]) for shape, steps in layouts]
    result = (*(max(shape[axis] for shape, _ in padded) for axis in range(rank - 1)), program.width)
    padded.append(([*result], [math.prod(result[axis + 1 :]) for axis in range(rank)]))
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(result[:-1]):
        steps = [strides[axis] * (shape[axis] > 1) for shape, strides in padded]
        if axes and axes[-1][1] == [size * step for step in steps]:
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    axes[:0] = [(1, [0] * len(padded))] * (_AXES - len(axes))
    sizes, tables = zip(*axes, strict=True)

    widths = [-(-width // LANES) * LANES for width in program.registers]
    block, share = max(1, min(sizes[-1], _CACHED_FLOATS // (sum(widths) + program.width))), 0
    rest: list[int] = []
    for width in widths:
        rest += (share, 0, 0, width)
        share += block * width or LANES
    rest += [item for instruction in program.instructions for item in instruction]
    return result, sizes, list(zip(*tables, strict=True)), block, share, rest


@helper
def _find(context: int, index: int, tensors: int, registers: int, i: int, j: int, row: int) -> tuple[int, int]:
    """Return the address of a place's first row in this block, and the distance to its next."""
    start, i_step, j_step, row_step = unpack(context, 10 + 4 * index, 4)
    return (start + i * i_step + j * j_step + row * row_step if index < tensors else registers + start), row_step


@helper
def _sum(source: int, width: int) -> float:
    even, odd, whole = splat(0), splat(0), width - width % LANES
    for c in range(0, whole, LANES):
        even, odd = odd, even + load(source + c)
    return lane_sum(even + odd + load_first(source + whole, width - whole))  # type: ignore[no-any-return]


@helper
def _map_simply(code: int, count: int, out: int, left: int, left_step: int, right: int, right_step: int) -> int:
    """Do whole vectors of an operation so cheap that choosing it for each would take longer. Return the floats done."""
    if code == ADD:
        for c in range(count):
            store(out + c * LANES, load(left + c * left_step) + load(right + c * right_step))
    elif code == MUL:
        for c in range(count):
            store(out + c * LANES, load(left + c * left_step) * load(right + c * right_step))
    elif code == SUB:
        for c in range(count):
            store(out + c * LANES, load(left + c * left_step) - load(right + c * right_step))
    elif code == COPY:
        for c in range(count):
            store(out + c * LANES, load(left + c * left_step))
    elif code == SILU:
        for c in range(count):
            store(out + c * LANES, silu(load(left + c * left_step)))
    else:
        return 0
    return count * LANES


@helper
def _map(code: int, width: int, rows: int, target: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]) -> None:
    for row in range(rows):
        out, left, right = target[0] + row * target[1], a[0] + row * a[1], b[0] + row * b[1]
        for c in range(_map_simply(code, width // LANES, out, left, a[2] * LANES, right, b[2] * LANES), width, LANES):
            x = load_first(left + c * a[2], width - c)
            if code == ADD:
                x = x + load_first(right + c * b[2], width - c)
            elif code == MUL:
                x = x * load_first(right + c * b[2], width - c)
            elif code == SUB:
                x = x - load_first(right + c * b[2], width - c)
            elif code == DIV:
                x = x / load_first(right + c * b[2], width - c)
            elif code == MAX:
                x = maximum(load(right), x)
            elif code == MIN:
                x = minimum(load(right), x)
            elif code == SQRT:
                x = square_root(x)
            elif code == SILU:
                x = silu(x)
            elif code == MISH:  # tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2). From 20 on it is 1.
                power = exp(minimum(splat(20), x))
                power = power * (power + splat(2))
                x = x * (power / (power + splat(2)))
            elif code == GELU:
                x = gelu(x)
            elif code == GELU_TANH:
                x = gelu_tanh(x)
            elif code == SIGMOID:
                x = splat(1) / (splat(1) + exp(splat(0) - x))
            if width - c >= LANES:
                store(out + c, x)
            else:
                store_first(out + c, x, width - c)


@Kernel
def _run_rows(begin: int, end: int, context: int) -> None:
    threads, outer, middle, rows, block, scratch, share, tensors, registers, length = unpack(context, 0, 10)
    own, total = scratch + begin * share, outer * middle * rows
    item, stop = total * begin // threads, total * end // threads
    while item < stop:
        i, j, row = item // rows // middle, item // rows % middle, item % rows
        count = min(block, rows - row, stop - item)
        for index in range(length):
            instruction = unpack(context, 10 + 4 * (tensors + registers) + 8 * index, 8)
            code, width, place, column, first, first_step, second, second_step = instruction
            target, target_row = _find(context, place, tensors, own, i, j, row)
            if code == NUMBER:
                store(target, splat(unbits(first)))
                continue
            a, a_row = _find(context, first, tensors, own, i, j, row)
            if code >= SUM:
                for r in range(count):
                    value = _sum(a + r * a_row, width) if code == SUM else read(a + r * a_row)
                    store(target + r * target_row, splat(value))
            else:
                b, b_row = _find(context, second, tensors, own, i, j, row)
                _map(code, width, count, (target + column, target_row), (a, a_row, first_step), (b, b_row, second_step))
        item += count
