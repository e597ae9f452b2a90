"""Where each packed format keeps its bits. The torch, Numba and Triton code that widens a weight all reads this table.

A matrix is a row-major grid of blocks. With every product and sum rounded to the format's `compute` type,

    weight = (step * multiplier) * level + base * base_multiplier

`step` and `base` are fp16 numbers in the block. A format with no `step` takes it from a separate tensor of scales, or
has none. Whatever else a layout lacks is left out of the formula.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

# Each run of this many inputs shares its scales, and its levels lie in consecutive bytes.
RUN = 16


@dataclass(frozen=True)
class Bits:
    """Small integers in a block, as a strided array whose start and strides count bits. None crosses a byte."""

    width: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def position(self, index: Any) -> Any:
        """Return the lowest bit of an item, or of each in a tensor of indices. Its byte is that `>> 3`."""
        found = self.start
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            found, index = found + index % size * stride, index // size
        return found


@dataclass(frozen=True)
class Field:
    """Numbers in a block, each shared by an equal run of its weights. `parts` are their bits, lowest first."""

    parts: tuple[Bits, ...]
    zero: int = 0  # is subtracted
    stored: torch.dtype | None = None  # the type of a whole byte that is not unsigned
    table: tuple[float, ...] = ()  # The bits are an index into this.

    @property
    def count(self) -> int:
        return math.prod(self.parts[0].shape)


@dataclass(frozen=True)
class Layout:
    size: int  # inputs in a block
    nbytes: int
    level: Field
    step: int | None = None  # its first byte
    multiplier: Field | None = None
    base: int | None = None  # its first byte
    base_multiplier: Field | None = None  # With one, the base's term is subtracted.


def _planes(width: int, byte: int, count: int, run: int) -> Bits:
    """Items that fill the lowest bits of `run` bytes, then their next bits, and so on before the next `run` bytes."""
    return Bits(width, 8 * byte, (max(1, count * width // (8 * run)), 8 // width, run), (8 * run, width, 8))


def _bytes(byte: int, count: int, stored: torch.dtype) -> Field:
    return Field((Bits(8, 8 * byte, (count,), (8,)),), stored=stored)


def _field(*parts: Bits, zero: int = 0, table: tuple[float, ...] = ()) -> Field:
    return Field(parts, zero, table=table)


# Q4_K and Q5_K keep eight multipliers of each kind, six bits long, in twelve bytes.
_K_MULTIPLIER = _field(Bits(4, 32, (2, 4), (64, 8)), Bits(2, 36, (2, 4), (2, 8)))
_K_BASE = _field(Bits(4, 64, (2, 4), (36, 8)), Bits(2, 68, (2, 4), (2, 8)))
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_HIGH_FIRST = Bits(4, 4, (2,), (-4,))

LAYOUTS = {
    # GGUF
    "Q8_0": Layout(32, 34, _bytes(2, 32, torch.int8), 0),
    "Q4_0": Layout(32, 18, _field(_planes(4, 2, 32, 16), zero=8), 0),
    "Q4_1": Layout(32, 20, _field(_planes(4, 4, 32, 16)), 0, base=2),
    "Q5_0": Layout(32, 22, _field(_planes(4, 6, 32, 16), _planes(1, 2, 32, 1), zero=16), 0),
    "Q5_1": Layout(32, 24, _field(_planes(4, 8, 32, 16), _planes(1, 4, 32, 1)), 0, base=2),
    "Q2_K": Layout(
        256,
        84,
        _field(_planes(2, 16, 256, 32)),
        80,
        _field(Bits(4, 0, (16,), (8,))),
        82,
        _field(Bits(4, 4, (16,), (8,))),
    ),
    "Q3_K": Layout(
        256,
        110,
        _field(_planes(2, 32, 256, 32), _planes(1, 0, 256, 32), zero=4),
        108,
        _field(_planes(4, 96, 16, 8), _planes(2, 104, 16, 4), zero=32),
    ),
    "Q4_K": Layout(256, 144, _field(_planes(4, 16, 256, 32)), 0, _K_MULTIPLIER, 2, _K_BASE),
    "Q5_K": Layout(256, 176, _field(_planes(4, 48, 256, 32), _planes(1, 16, 256, 32)), 0, _K_MULTIPLIER, 2, _K_BASE),
    "Q6_K": Layout(
        256, 210, _field(_planes(4, 0, 256, 64), _planes(2, 128, 256, 32), zero=32), 208, _bytes(192, 16, torch.int8)
    ),
    "IQ4_NL": Layout(32, 18, _field(_planes(4, 2, 32, 16), table=_IQ4), 0),
    # One byte for each weight
    "int8": Layout(1, 1, _bytes(0, 1, torch.int8)),
    "float8_e4m3fn": Layout(1, 1, _bytes(0, 1, torch.float8_e4m3fn)),
    "float8_e5m2": Layout(1, 1, _bytes(0, 1, torch.float8_e5m2)),
    # bitsandbytes
    "nf4": Layout(2, 1, _field(_HIGH_FIRST, table=_NF4)),
    "fp4": Layout(2, 1, _field(_HIGH_FIRST, table=_FP4)),
}
