"""Ways to compute a tile of a 3x3 convolution, and their transforms as straight-line vector code.

Each computes `A [(G g G') * (B d B')] A'` for a kernel g and an input patch d (Lavin and Gray, "Fast Algorithms for
Convolutional Neural Networks"). The product in the middle, summed over channels, is one matrix product for each point.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from stepfold.backends.cpu.kernels.simd import LANES, Emitter, instruction


@dataclass(frozen=True, eq=False)
class Scheme:
    name: str
    inputs: np.ndarray  # B: (points, patch)
    weights: np.ndarray  # G: (points, 3)
    outputs: np.ndarray  # A: (tile, points)
    upsamples: bool = False

    @property
    def points(self) -> int:
        return len(self.inputs) ** 2

    @property
    def patch(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def tile(self) -> int:
        return len(self.outputs)

    @property
    def size(self) -> int:
        """The kernel's taps along one axis."""
        return int(self.weights.shape[1])

    @property
    def windows(self) -> np.ndarray:
        """(tile, patch): how many of an output's taps read each pixel of the patch."""
        pixels = np.arange(self.tile)[:, None] + np.arange(self.size)
        return np.eye(self.patch)[(pixels + 1) // 2 if self.upsamples else pixels].sum(axis=1)  # type: ignore[no-any-return]

    @property
    def taps(self) -> np.ndarray:
        """(size, points): undoes G, from its first two rows and its last."""
        inverse, chosen = np.zeros(self.weights.T.shape), [0, 1, -1][: self.size]
        inverse[:, chosen] = np.linalg.inv(self.weights[chosen])
        return inverse


def toom_cook(*roots: float, taps: int = 3) -> Scheme:
    """Interpolate at the roots and at infinity."""
    points, tile = np.array(roots, float), len(roots) + 2 - taps
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]])
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, taps, increasing=True) / scales[:, None], np.eye(taps)[-1]])
    outputs = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    return Scheme(f"{tile}x{tile}", inputs, weights, outputs)


def _after_upsampling(scheme: Scheme) -> Scheme:
    """Read the low-resolution image instead of its twofold nearest upsampling.

    A row of the upsampled patch is a, b, b, c, c, d. If the roots come in opposite pairs, that makes the transform
    at -1 vanish, so it is dropped.
    """
    inputs = scheme.inputs @ np.eye(scheme.tile // 2 + 2)[(np.arange(scheme.patch) + 1) // 2]
    kept = np.abs(inputs).max(axis=1) > 1e-9
    return Scheme(f"upsampled {scheme.name}", inputs[kept], scheme.weights[kept], scheme.outputs[:, kept], True)


_POINT = Scheme("point", np.eye(1), np.eye(1), np.eye(1))
_DIRECT = Scheme("direct", np.eye(3), np.eye(3), np.ones((1, 3)))
_SMALLEST, _LARGEST = toom_cook(0, 1, -1), toom_cook(0, 1, -1, 2, -2, 1 / 2, -1 / 2)
_FOR_DOUBLED = toom_cook(0, 1, -1, 2, -2)
SCHEMES = (
    _DIRECT,
    _SMALLEST,
    toom_cook(0, 3 / 4, -3 / 4, 3 / 2, -3 / 2),  # These roots round less than 1 and 2 do.
    _LARGEST,
    _after_upsampling(_FOR_DOUBLED),
    _after_upsampling(_LARGEST),
)
# A video's kernels may be 1x1 in space. Along time a scheme is applied once, not twice.
# With 1 among the roots, a frame that is repeated throughout a tile leaves a single point.
IN_SPACE = (*SCHEMES, _POINT)
IN_TIME = (_POINT, _DIRECT, _SMALLEST, toom_cook(0, 1, -1, 2), toom_cook(0, 1, -1, 2, -1 / 2), _FOR_DOUBLED)
MAX_FRAMES = max(scheme.patch for scheme in IN_TIME)


def combine[T](
    matrix: np.ndarray, values: Sequence[T], scale: Callable[[T, float], T], add: Callable[[T, float, T], T]
) -> list[T]:
    """Multiply values by a constant matrix. `add(x, k, y)` is `x k + y`. Rows for opposite roots share their halves."""

    @cache
    def half(terms: tuple[tuple[float, int], ...]) -> T:
        (factor, index), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = values[index] if factor == 1 else scale(values[index], factor)
        for factor, index in rest:
            total = add(values[index], factor, total)
        return total

    results = []
    for row in matrix.round(12).tolist():
        even, odd = (tuple((x, i) for i, x in enumerate(row) if x and i % 2 == parity) for parity in (0, 1))
        if not (even and odd):
            results.append(half(even or odd))
        else:
            sign, total = -1 if odd[0][0] < 0 else 1, half(even)
            results.append(add(half(tuple((sign * x, i) for x, i in odd)), sign, total))
    return results


def _apply(emit: Emitter, matrix: np.ndarray, values: list[Any]) -> list[Any]:
    def add(x: Any, factor: float, total: Any) -> Any:
        if abs(factor) != 1:
            return emit.fma(x, emit.splat(factor), total)
        return (emit.builder.fadd if factor == 1 else emit.builder.fsub)(total, x)

    return combine(matrix, values, lambda x, factor: emit.builder.fmul(x, emit.splat(factor)), add)


def _cases(emit: Emitter, index: Any, schemes: Sequence[Scheme], field: str) -> Iterator[np.ndarray]:
    """Yield each scheme's matrix, while the code for that value of `index` is written."""
    builder = emit.builder
    builder.function.attributes.add("noinline")
    done = builder.append_basic_block()
    switch = builder.switch(index, done)
    for case, scheme in enumerate(schemes):
        switch.add_case(case, block := builder.append_basic_block())
        builder.position_at_end(block)
        yield getattr(scheme, field)
        builder.branch(done)
    builder.position_at_end(done)


def _in_space(field: str, reads_rows: bool = False, writes_rows: bool = False) -> Any:
    """Make `transform(scheme, source, source_step, target, target_step)`, from one square of vectors to another.

    If either square lies in a wider picture, a last argument gives the floats from one of its rows to the next.
    """

    @instruction(types.void, *[types.int64] * (5 + (reads_rows or writes_rows)))
    def transform(emit: Emitter, index: Any, source: Any, step: Any, target: Any, target_step: Any, *row: Any) -> None:
        source, target = emit.pointer(source), emit.pointer(target)
        for matrix in _cases(emit, index, IN_SPACE, field):
            reading, half = source, []
            for i in range(matrix.shape[1]):
                reading, line = emit.offset(source, row[0], i) if reads_rows else reading, []
                for _ in range(matrix.shape[1]):
                    line.append(emit.load(reading))
                    reading = emit.offset(reading, step)
                half.append(_apply(emit, matrix, line))
            # Each column is stored as soon as it is ready, which keeps the fewest vectors alive.
            for j, column in enumerate(zip(*half, strict=True)):
                for i, value in enumerate(_apply(emit, matrix, list(column))):
                    start, along = (emit.offset(target, row[0], i), j) if writes_rows else (target, i * len(matrix) + j)
                    emit.store(emit.offset(start, target_step, along), value)

    return transform


def _in_time(field: str) -> Any:
    """Make `transform(scheme, sources, vectors, target, target_step)`, from some runs of vectors to others."""

    @instruction(types.void, types.int64, types.UniTuple(types.int64, MAX_FRAMES), *[types.int64] * 3)
    def transform(emit: Emitter, index: Any, sources: Any, vectors: Any, target: Any, target_step: Any) -> None:
        sources, target = [*map(emit.pointer, cgutils.unpack_tuple(emit.builder, sources))], emit.pointer(target)
        for matrix in _cases(emit, index, IN_TIME, field):
            with emit.loop(vectors) as vector:
                line = [emit.load(emit.offset(source, vector, LANES)) for source in sources[: matrix.shape[1]]]
                for i, value in enumerate(_apply(emit, matrix, line)):
                    emit.store(emit.offset(emit.offset(target, vector, LANES), target_step, i), value)

    return transform


transform_input, transform_weights, transform_output = map(_in_space, ("inputs", "weights", "outputs"))
sum_windows, restore_weights = map(_in_space, ("windows", "taps"))
transform_from_picture, sum_picture_windows = _in_space("inputs", True), _in_space("windows", True)
transform_to_picture = _in_space("outputs", writes_rows=True)
mix_frames, unmix_frames = map(_in_time, ("inputs", "outputs"))
