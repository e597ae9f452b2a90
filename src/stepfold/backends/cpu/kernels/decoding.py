"""Write the code that turns a weight's bytes into a panel's floats or pairs, from its `Layout`.

The bytes of LANES rows are transposed first, a word at a time. Each lane is then one output, so that a layout's bits
and scales are picked out for all of them at once, and every vector that comes out is already in its place in the panel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from stepfold.backends.cpu.kernels.simd import (
    FLOAT,
    INT,
    INT32,
    INTERLEAVED,
    LANES,
    PANEL,
    VECTOR,
    WORDS,
    Emitter,
)
from stepfold.graph.layouts import LAYOUTS, Bits, Field, Layout

_BYTE, _SHORT = ir.IntType(8), ir.IntType(16)
_SHORTS, _HALVES = ir.VectorType(_SHORT, LANES), ir.VectorType(ir.HalfType(), LANES)
_WINDOW, _LINE = 4 * LANES, 64  # bytes


@dataclass(frozen=True)
class Encoding:
    """How a weight is stored and rounded, and whether it is wanted as pairs."""

    kind: str | None  # of the LAYOUTS, or None for a dense weight
    compute: torch.dtype
    dtype: torch.dtype
    scaled: bool
    pairs: bool

    @cached_property
    def layout(self) -> Layout:
        if self.kind:
            return LAYOUTS[self.kind]
        size = self.dtype.itemsize
        return Layout(1, size, Field((Bits(8 * size, 0, (1,), (0,)),), stored=self.dtype))

    @cached_property
    def span(self) -> int:
        """The inputs that are read at a time. A row, and a run that shares a scale, must be a multiple of it."""
        return max(self.layout.size, 2 * LANES if self.kind or self.pairs else LANES)


def write_decoder(emit: Emitter, way: Encoding, *operands: Any) -> None:
    """Write the loop over the spans of LANES rows. Rows past the last one repeat it."""
    data, row, outputs, scale, scale_row, scale_step, run, distance, column, k, length, target = operands
    builder, layout, depth = emit.builder, way.layout, way.span >> way.pairs
    nbytes = way.span // layout.size * layout.nbytes
    last, data = builder.sub(outputs, INT(1)), builder.inttoptr(data, _BYTE.as_pointer())
    scale = builder.inttoptr(scale, FLOAT.as_pointer())
    rows = [emit.intrinsic("smin.i64", INT, builder.add(column, INT(i)), last) for i in range(LANES)]
    starts = [builder.gep(data, [builder.mul(index, row)]) for index in rows]
    upcoming, first = builder.gep(data, [builder.add(builder.mul(column, row), distance)]), builder.sdiv(k, INT(depth))
    with emit.loop(builder.sdiv(length, INT(depth))) as index:
        number = builder.add(first, index)
        with builder.if_then(builder.icmp_signed("!=", distance, INT(0))):
            # The same rows of a later panel lie side by side. Each span asks for its share of them.
            share = LANES * nbytes
            for offset in range(0, share, _LINE):
                line = builder.gep(upcoming, [builder.add(builder.mul(number, INT(share)), INT(offset))])
                emit.prefetch(builder.bitcast(line, FLOAT.as_pointer()))
        pointers = [emit.offset(start, number, nbytes) for start in starts]
        word = _transposed(emit, pointers, nbytes)
        factor = None
        if way.scaled:
            group = builder.mul(builder.sdiv(builder.mul(number, INT(way.span)), run), scale_step)
            factor = VECTOR(None)
            for lane, output in enumerate(rows):
                found = builder.gep(scale, [builder.add(builder.mul(output, scale_row), group)])
                factor = builder.insert_element(factor, builder.load(found, align=1), INT32(lane))
        span, place = _Span(emit, way, word, factor), emit.offset(emit.pointer(target), index, depth * PANEL)
        for i in range(depth):
            emit.store(emit.offset(place, PANEL, i), span.pair(i) if way.pairs else span.value(i))


Word = Callable[[int], tuple[Any, int]]  # Gives the words that hold a bit of each row, and its place in them.


def _transposed(emit: Emitter, pointers: list[Any], nbytes: int) -> Word:
    builder = emit.builder

    @cache
    def window(start: int) -> Sequence[Any]:
        count = min(_WINDOW, nbytes - start)  # Nothing past the span is touched: it may be the end of a mapped file.
        kind, order = ir.VectorType(_SHORT, count // 2), [min(i, count // 2) for i in range(2 * LANES)]
        mask, rows = ir.VectorType(INT32, 2 * LANES)(order), []
        for pointer in pointers:
            row = builder.load(builder.bitcast(emit.offset(pointer, start), kind.as_pointer()), align=1)
            rows.append(builder.bitcast(builder.shuffle_vector(row, kind(ir.Undefined), mask), WORDS))
        return emit.transposed(rows)

    return lambda bit: (window(bit // 8 // _WINDOW * _WINDOW)[bit // 32 % LANES], bit % 32)


class _Span:
    """Writes the arithmetic of `graph.packed.unpack`, with its rounding, for one span of LANES rows."""

    def __init__(self, emit: Emitter, way: Encoding, word: Word, scale: Any) -> None:
        self._emit, self._builder, self._way, self._word, self._scale = emit, emit.builder, way, word, scale
        self._factors: dict[tuple[int, int], Any] = {}

    def value(self, index: int) -> Any:
        value, way = self._computed(index), self._way
        return value if way.compute is way.dtype else self._round(value, way.dtype)

    def pair(self, index: int) -> Any:
        if not self._way.kind:
            return self._builder.bitcast(self._word(32 * index)[0], VECTOR)
        last = self._way.compute is torch.bfloat16  # Making the pairs is then the formula's last rounding.
        first, second = (self._computed(2 * index + i, not last) for i in range(2))
        return self._emit.pairs(first, second, INTERLEAVED)

    def _computed(self, index: int, rounded: bool = True) -> Any:
        builder, layout, compute = self._builder, self._way.layout, self._way.compute
        block, index = index // layout.size * layout.nbytes, index % layout.size
        value = self._number(layout.level, block, index)
        if layout.step is not None:
            value = self._times_integer(self._factor(layout.step, layout.multiplier, index), value)
        if layout.base is not None:
            combine = builder.fadd if layout.base_multiplier is None else builder.fsub
            value = combine(value, self._factor(layout.base, layout.base_multiplier, index))
        elif self._scale is not None:
            value = builder.fmul(value, self._scale)
        else:
            return value
        return self._round(value, compute) if rounded else value

    def _times_integer(self, factor: Any, integer: Any) -> Any:
        value, emit = self._builder.fmul(factor, integer), self._emit
        if self._way.compute is not torch.float16:
            return self._round(value, self._way.compute)
        # Veltkamp's split is quicker than two conversions. It keeps 11 bits, and a subnormal multiple has no more.
        return emit.fma(value, emit.splat(-(2**13)), emit.fma(value, emit.splat(2**13), value))

    def _factor(self, byte: int, multiplier: Field | None, index: int) -> Any:
        item, compute = index * multiplier.count // self._way.layout.size if multiplier else 0, self._way.compute
        if (byte, item) not in self._factors:
            value = self._from_fp16(self._bits(8 * byte, 16))
            value = value if compute is torch.float16 else self._round(value, compute)
            if multiplier:
                value = self._times_integer(value, self._number(multiplier, 0, item))
            self._factors[byte, item] = value
        return self._factors[byte, item]

    def _number(self, field: Field, block: int, index: int) -> Any:
        builder, whole, filled = self._builder, WORDS(None), 0
        for part in field.parts:
            found = self._bits(8 * block + part.position(index), part.width)
            whole, filled = builder.or_(whole, builder.shl(found, _all(filled))), filled + part.width
        if field.table:
            return self._look_up(torch.tensor(field.table, dtype=torch.float32, device="cpu"), whole)
        if field.stored is None:
            return builder.sitofp(builder.sub(whole, _all(field.zero)), VECTOR)
        top = builder.shl(whole, _all(32 - filled))
        if field.stored is torch.int8:
            return builder.sitofp(builder.ashr(top, _all(24)), VECTOR)
        if field.stored in (torch.float16, torch.float8_e5m2):
            return self._from_fp16(builder.lshr(top, _all(16)))
        if field.stored is torch.float8_e4m3fn:  # As fp16 with one more bit of exponent, it is 256 times too small.
            value = self._from_fp16(builder.and_(builder.ashr(top, _all(17)), _all(0xBF80)))
            value, emit = builder.fmul(value, self._emit.splat(256)), self._emit
            return emit.choose(">", emit.call("fabs", value), emit.splat(448), emit.splat(float("nan")), value)
        return builder.bitcast(top, VECTOR)

    def _bits(self, position: int, width: int) -> Any:
        words, shift = self._word(position)
        return self._builder.and_(self._builder.lshr(words, _all(shift)), _all(2**width - 1))

    def _look_up(self, table: Tensor, indices: Any) -> Any:
        values, builder = table.to(self._way.compute).tolist(), self._builder
        if LANES == 16:
            return self._emit.intrinsic("x86.avx512.permvar.sf.512", VECTOR, VECTOR(values), indices)
        low, high = (
            self._emit.intrinsic("x86.avx2.permps", VECTOR, VECTOR(values[i : i + 8]), indices) for i in (0, 8)
        )
        return builder.select(builder.icmp_signed("<", indices, _all(8)), low, high)

    def _from_fp16(self, words: Any) -> Any:
        return self._builder.fpext(self._builder.bitcast(self._builder.trunc(words, _SHORTS), _HALVES), VECTOR)

    def _round(self, value: Any, dtype: torch.dtype) -> Any:
        builder = self._builder
        if dtype is not torch.bfloat16:
            return builder.fpext(builder.fptrunc(value, _HALVES), VECTOR) if dtype is torch.float16 else value
        words = builder.bitcast(value, WORDS)
        half = builder.add(builder.and_(builder.lshr(words, _all(16)), _all(1)), _all(0x7FFF))  # Ties go to even.
        rounded = builder.bitcast(builder.and_(builder.add(words, half), _all(-(2**16))), VECTOR)
        return self._emit.choose("==", value, value, rounded, value)


def _all(number: int) -> Any:
    return WORDS([number] * LANES)
