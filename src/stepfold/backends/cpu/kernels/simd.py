"""A vector of floats for Numba, as wide as the processor's registers.

Kernels address memory by float: an address is the byte address divided by four, so that strides need no scaling.
A *pair* is two bfloat16 numbers in the place of one float.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_WIDE = "+avx512f" in _FEATURES
MULTIPLIES_PAIRS = "+avx512bf16" in _FEATURES
CONVERTS_FP16 = "+f16c" in _FEATURES
LANES = 16 if _WIDE else 8
# A product keeps ROWS x VECTORS accumulators in registers: 24 of 32, or 12 of 16.
ROWS = 6
VECTORS = 4 if _WIDE else 2
PANEL = VECTORS * LANES

FLOAT, INT, INT32 = ir.FloatType(), ir.IntType(64), ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, LANES)
WORDS = ir.VectorType(INT32, LANES)
INTERLEAVED = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function for kernels to call, once, whatever literals they pass it."""

    @overload(function, jit_options={"error_model": "numpy"}, strict=False, prefer_literal=False)
    def implementation(*_: Any) -> Any:
        return function

    return function


class _VectorType(types.Type):
    pass


vector = _VectorType("vector")


@register_model(_VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


class Emitter:
    """Writes vector instructions."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def pointer(self, address: Any) -> Any:
        return self.builder.inttoptr(self.builder.shl(address, INT(2)), FLOAT.as_pointer())

    def offset(self, pointer: Any, step: Any, count: int = 1) -> Any:
        return self.builder.gep(pointer, [self.builder.mul(INT(step) if isinstance(step, int) else step, INT(count))])

    def load(self, pointer: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, VECTOR.as_pointer()), align=4)

    def load_halves(self, pointer: Any) -> Any:
        """Widen the fp16 numbers that take the place of half a vector."""
        kind = ir.VectorType(ir.HalfType(), LANES)
        return self.builder.fpext(self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=2), VECTOR)

    def store(self, pointer: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, VECTOR.as_pointer()), align=4)

    def splat(self, value: Any) -> Any:
        if isinstance(value, (int, float)):
            return VECTOR([float(value)] * LANES)
        first = self.builder.insert_element(VECTOR(None), value, INT32(0))
        return self.builder.shuffle_vector(first, first, WORDS(None))

    def call(self, name: str, *values: Any) -> Any:
        return self.intrinsic(f"{name}.v{LANES}f32", VECTOR, *values)

    def series(self, coefficients: np.ndarray, x: Any) -> Any:
        total = self.splat(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.fma(total, x, self.splat(coefficient))
        return total

    def intrinsic(self, name: str, result: Any, *values: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}"), values)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call("fmuladd", a, b, c)

    def prefetch(self, pointer: Any) -> None:
        self.intrinsic("prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(2), INT32(1))  # for reading, into L2

    def fma_pairs(self, a: Any, b: Any, c: Any) -> Any:
        """Add both products of each lane's pairs."""
        words = (self.builder.bitcast(item, WORDS) for item in (a, b))
        return self.intrinsic("x86.avx512bf16.dpbf16ps.512", VECTOR, c, *words)

    def pairs(self, first: Any, second: Any, order: Sequence[int]) -> Any:
        """Round two vectors to bfloat16, and lay their values out in one in this order."""
        halves = ir.VectorType(ir.IntType(16), 2 * LANES)
        both = self.intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", halves, second, first)
        both = self.builder.shuffle_vector(both, both, ir.VectorType(INT32, 2 * LANES)(list(order)))
        return self.builder.bitcast(both, VECTOR)

    def transposed(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Transpose a square of LANES vectors, by interleaving its halves log2(LANES) times."""
        half = LANES // 2
        if not _WIDE:  # AVX2 interleaves only within each half of a vector, so those halves are exchanged first.
            stages = (([0, 1, 2, 3, 8, 9, 10, 11], 4), ([0, 8, 1, 9, 4, 12, 5, 13], 2))
            across, within = ([WORDS([i + shift for i in mask]) for shift in (0, step)] for mask, step in stages)
            rows = [self.builder.shuffle_vector(rows[i], rows[i + 4], mask) for mask in across for i in range(4)]
            for _ in range(2):
                rows = [
                    self.builder.shuffle_vector(rows[i], rows[i + 2], mask) for i in (0, 1, 4, 5) for mask in within
                ]
            return rows
        masks = [WORDS([start + i // 2 + LANES * (i % 2) for i in range(LANES)]) for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [self.builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
        return rows

    @contextlib.contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        """Count from zero in a loop that stays rolled. Unrolled, a product spills registers and halves its speed."""
        builder, module = self.builder, self.builder.module
        with cgutils.for_range(builder, count) as loop:
            yield loop.index
            last = builder.block
        hints = ir.MDValue(module, [], name=str(len(module.metadata)))
        hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
        last.terminator.set_metadata("llvm.loop", hints)

    def choose(self, relation: str, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(relation, a, b), then, otherwise)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function of an Emitter and LLVM values callable from Numba code."""

    def wrap(write: Callable[..., Any]) -> Any:
        @intrinsic
        def typed(_: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                items = zip(cgutils.unpack_tuple(builder, values[0]), given, parameters, strict=True)
                return write(Emitter(builder), *(context.cast(builder, *item) for item in items))

            return result(types.StarArgTuple.from_types(given)), generate

        return typed

    return wrap


@instruction(vector, types.int64)
def load(emit: Emitter, address: Any) -> Any:
    return emit.load(emit.pointer(address))


@instruction(types.void, types.int64, vector)
def store(emit: Emitter, address: Any, value: Any) -> None:
    emit.store(emit.pointer(address), value)


def _first(emit: Emitter, address: Any, count: Any) -> tuple[Any, Any, Any]:
    """Return the pointer, alignment and mask for a vector's first `count` lanes."""
    builder = emit.builder
    counts = builder.insert_element(WORDS(None), builder.trunc(count, INT32), INT32(0))
    mask = builder.icmp_signed("<", WORDS(list(range(LANES))), builder.shuffle_vector(counts, counts, WORDS(None)))
    return builder.bitcast(emit.pointer(address), VECTOR.as_pointer()), INT32(4), mask


@instruction(vector, types.int64, types.int64)
def load_first(emit: Emitter, address: Any, count: Any) -> Any:
    """Read no more than `count` floats. The other lanes are zero."""
    return emit.intrinsic(f"masked.load.v{LANES}f32.p0", VECTOR, *_first(emit, address, count), VECTOR(None))


@instruction(types.void, types.int64, vector, types.int64)
def store_first(emit: Emitter, address: Any, value: Any, count: Any) -> None:
    emit.intrinsic(f"masked.store.v{LANES}f32.p0", ir.VoidType(), value, *_first(emit, address, count))


@instruction(types.int64, types.int64)
def read_integer(emit: Emitter, address: Any) -> Any:
    return emit.builder.load(emit.builder.bitcast(emit.pointer(address), INT.as_pointer()))


@instruction(types.uint8, types.int64)
def read_byte(emit: Emitter, address: Any) -> Any:
    """This address counts bytes."""
    return emit.builder.load(emit.builder.inttoptr(address, ir.IntType(8).as_pointer()))


@instruction(types.void, types.int64, vector)
def store_bytes(emit: Emitter, address: Any, value: Any) -> None:
    """Round values between 0 and 256 down, and store each as one byte."""
    builder, kind = emit.builder, ir.VectorType(ir.IntType(8), LANES)
    narrow = builder.trunc(builder.fptosi(value, WORDS), kind)
    builder.store(narrow, builder.bitcast(emit.pointer(address), kind.as_pointer()), align=1)


@instruction(types.float32, types.int64)
def read(emit: Emitter, address: Any) -> Any:
    return emit.builder.load(emit.pointer(address))


@instruction(types.void, types.int64, types.float32)
def write(emit: Emitter, address: Any, value: Any) -> None:
    emit.builder.store(value, emit.pointer(address))


@instruction(types.int64, types.int64)
def next_ticket(emit: Emitter, address: Any) -> Any:
    """Count from zero, giving each number to one thread."""
    counter = emit.builder.bitcast(emit.pointer(address), INT.as_pointer())
    return emit.builder.atomic_rmw("add", counter, INT(1), "monotonic")


@instruction(types.void, types.int64)
def prefetch(emit: Emitter, address: Any) -> None:
    emit.prefetch(emit.pointer(address))


@instruction(vector, types.float32)
def splat(emit: Emitter, value: Any) -> Any:
    return emit.splat(value)


@instruction(vector, vector, vector, vector)
def fma(emit: Emitter, a: Any, b: Any, c: Any) -> Any:
    return emit.fma(a, b, c)


@instruction(vector, vector, vector)
def maximum(emit: Emitter, a: Any, b: Any) -> Any:
    """The second operand wins if either is NaN."""
    return emit.choose(">", a, b, a, b)


@instruction(vector, vector, vector)
def minimum(emit: Emitter, a: Any, b: Any) -> Any:
    """The second operand wins if either is NaN."""
    return emit.choose("<", a, b, a, b)


@instruction(vector, vector, vector)
def zero_below(emit: Emitter, a: Any, size: Any) -> Any:
    return emit.choose("<", emit.call("fabs", a), size, emit.splat(0), a)


@instruction(vector, vector)
def absolute(emit: Emitter, a: Any) -> Any:
    return emit.call("fabs", a)


@instruction(vector, vector)
def square_root(emit: Emitter, a: Any) -> Any:
    return emit.call("sqrt", a)


@instruction(vector, vector, vector)
def unless_nan(emit: Emitter, a: Any, otherwise: Any) -> Any:
    return emit.choose("==", a, a, a, otherwise)


def _across(combine: Callable[[Emitter, Any, Any], Any]) -> Any:
    @instruction(types.float32, vector)
    def reduce(emit: Emitter, value: Any) -> Any:
        for shift in (LANES >> i for i in range(1, LANES.bit_length())):
            turned = emit.builder.shuffle_vector(value, value, WORDS([i ^ shift for i in range(LANES)]))
            value = combine(emit, value, turned)
        return emit.builder.extract_element(value, INT32(0))

    return reduce


lane_sum = _across(lambda emit, a, b: emit.builder.fadd(a, b))
lane_max = _across(lambda emit, a, b: emit.choose(">", a, b, a, b))

# Below this, results are flushed to zero, which keeps slow subnormal numbers out of the products.
_EXP_LOWEST = -80
# Arguments are held at this, which gives infinity: SiLU divides by the result, and must reach zero for any input.
_EXP_HIGHEST = 128 * math.log(2)
_LN2_HIGH = 355 / 512
# A Chebyshev fit of degree five on the reduced range, good to 1e-7.
_EXP_SERIES = Chebyshev.interpolate(np.exp, 5, [-math.log(2) / 2, math.log(2) / 2]).convert(kind=Polynomial).coef


@instruction(vector, vector)
def exp(emit: Emitter, x: Any) -> Any:
    builder, top = emit.builder, emit.splat(_EXP_HIGHEST)
    held = emit.choose("<", top, x, top, x)
    # Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    magic = emit.splat(1.5 * 2**23 + 127)
    shifted = emit.fma(held, emit.splat(1 / math.log(2)), magic)
    power = builder.fsub(shifted, magic)
    rest = emit.fma(power, emit.splat(-_LN2_HIGH), held)
    rest = emit.fma(power, emit.splat(_LN2_HIGH - math.log(2)), rest)
    series = emit.series(_EXP_SERIES, rest)
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS([23] * LANES)), VECTOR)
    return emit.choose("<", x, emit.splat(_EXP_LOWEST), emit.splat(0), builder.fmul(series, scale))


@instruction(types.void, types.int64, types.int64, types.int64, types.int64)
def transpose(emit: Emitter, source: Any, source_step: Any, target: Any, target_step: Any) -> None:
    """Transpose a square of LANES floats a side."""
    source, target = emit.pointer(source), emit.pointer(target)
    for i, row in enumerate(emit.transposed([emit.load(emit.offset(source, source_step, i)) for i in range(LANES)])):
        emit.store(emit.offset(target, target_step, i), row)


# Without MULTIPLIES_PAIRS, the next four compile but mean nothing.
@instruction(vector, vector, vector)
def pair_across(emit: Emitter, first: Any, second: Any) -> Any:
    """Make a pair of each lane's two values."""
    return emit.pairs(first, second, INTERLEAVED) if MULTIPLIES_PAIRS else first


@instruction(vector, vector, vector)
def pair_along(emit: Emitter, first: Any, second: Any) -> Any:
    """Make pairs of the neighbouring values in two consecutive vectors."""
    return emit.pairs(first, second, range(2 * LANES)) if MULTIPLIES_PAIRS else first


@instruction(types.void, types.int64, vector)
def store_pairs(emit: Emitter, address: Any, value: Any) -> None:
    """Round a vector to bfloat16, and store it in the place of half as many floats."""
    if MULTIPLIES_PAIRS:
        builder, kind = emit.builder, ir.VectorType(FLOAT, LANES // 2)
        pairs = emit.pairs(value, value, range(2 * LANES))
        half = builder.shuffle_vector(pairs, pairs, ir.VectorType(INT32, LANES // 2)(list(range(LANES // 2))))
        builder.store(half, builder.bitcast(emit.pointer(address), kind.as_pointer()), align=4)


_ROUGH_SERIES = Chebyshev.interpolate(np.exp2, 3, [0, 1]).convert(kind=Polynomial).coef


@instruction(vector, vector)
def rough_exp(emit: Emitter, x: Any) -> Any:
    """It is good to 1e-4, for a value that is about to become half of a pair."""
    if not MULTIPLIES_PAIRS:
        return x
    power, unmasked = emit.builder.fmul(x, emit.splat(1 / math.log(2))), (VECTOR(None), ir.IntType(16)(-1), INT32(4))
    fraction = emit.intrinsic("x86.avx512.mask.reduce.ps.512", VECTOR, power, INT32(9), *unmasked)  # above the floor
    return emit.intrinsic(
        "x86.avx512.mask.scalef.ps.512", VECTOR, emit.series(_ROUGH_SERIES, fraction), power, *unmasked
    )


def _define(function: Any, name: str) -> None:
    type_callable(function)(lambda _: lambda a, b: vector if a == b == vector else None)
    lower_builtin(function, vector, vector)(lambda _, builder, __, values: getattr(builder, name)(*values))


for _function, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define(_function, _name)
