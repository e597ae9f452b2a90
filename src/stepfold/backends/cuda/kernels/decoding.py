"""Write the Triton function that widens part of a packed matrix, from the format's entry in `graph.layouts`.

The function takes rows of shape (width, 1, 1) and the first inputs of runs, of shape (1, runs, 1). It gives
(width, runs, RUN) weights. Numbers are made from bits by integer operations, so no card needs fp8 instructions.
"""

import math
from functools import cache
from typing import Any

import torch

from stepfold.backends.cuda.kernels.launch import define
from stepfold.graph.layouts import LAYOUTS, RUN, Bits, Field, Layout

_PARAMETERS = ("data", "scale", "table", "row", "first", "k", "row_step", "run_step", "run")
_AS_HALF = ".to(tl.uint16).to(tl.float16, bitcast=True)"
_ROUNDED = {
    torch.float16: "({}).to(tl.float16)",
    torch.bfloat16: "({}).to(tl.bfloat16).to(tl.float32)",
    torch.float32: "({}).to(tl.float32)",
}


@cache
def decoder(kind: str, compute: torch.dtype) -> Any:
    layout, rounded = LAYOUTS[kind], _ROUNDED[compute].format
    lines = [
        f"block = (row * (k // {layout.size}) + first // {layout.size}) * {layout.nbytes}",
        f"item = first % {layout.size}",
        f"bits = {_joined(layout.level, [_run(layout, bits) for bits in layout.level.parts])}",
        f"value = {rounded(_number(layout.level))}",
    ]

    def add_factor(name: str, byte: int, multiplier: Field | None) -> None:
        lines.append(f"{name} = " + rounded(f"tl.load((data + block + {byte}).to(tl.pointer_type(tl.float16)))"))
        if multiplier:
            places = [_position(bits, f"item // {layout.size // multiplier.count}") for bits in multiplier.parts]
            pieces = [f"tl.load(data + block + {place} // 8).to(tl.int32) >> {place} % 8" for place in places]
            lines.append(f"bits = {_joined(multiplier, pieces)}")
            lines.append(f"{name} = " + rounded(f"{name} * {rounded(_number(multiplier))}"))

    if layout.step is None:
        lines.append("if scale is not None:")
        lines.append(
            "    step = " + rounded("tl.load(scale + row * row_step + first // run * run_step).to(tl.float32)")
        )
        lines.append("    value = " + rounded("value * step"))
    else:
        add_factor("step", layout.step, layout.multiplier)
        lines.append("value = " + rounded("value * step"))
    if layout.base is not None:
        add_factor("base", layout.base, layout.base_multiplier)
        lines.append("value = " + rounded(f"value {'-' if layout.base_multiplier else '+'} base"))
    return define("decode", _PARAMETERS, (*lines, "return value"))


def _position(bits: Bits, index: str) -> str:
    """Spell `bits.position`."""
    axes = enumerate(zip(bits.shape, bits.strides, strict=True))
    terms = [f"{index} // {math.prod(bits.shape[i + 1 :])} % {size} * {step}" for i, (size, step) in axes if size > 1]
    return f"({' + '.join([str(bits.start), *terms])})"


def _run(layout: Layout, bits: Bits) -> str:
    """Spell a load of one part of each run's levels, shifted down. The bytes lie together, so it can load vectors."""
    period = max(layout.size, RUN)
    places = [i // layout.size * 8 * layout.nbytes + bits.position(i % layout.size) for i in range(period + 1)]
    count = places[RUN - 1] // 8 - places[0] // 8 + 1
    unit = math.gcd(RUN, *(place // 8 for place in places[::RUN]))  # Triton cannot see this alignment for itself.
    place = _position(bits, "item")
    start = f"(block + {place} // 8) // {unit} * {unit}"
    loaded = f"tl.load(data + {start} + tl.arange(0, {count})[None, None, :]).to(tl.int32)"
    if count == RUN:
        return f"{loaded} >> {place} % 8"
    shifts = f"({places[0] % 8} + {places[1] - places[0]} * tl.arange(0, {RUN // count}))[None, None, None, :]"
    return f"tl.reshape({loaded}[:, :, :, None] >> {shifts}, (row.shape[0], first.shape[1], {RUN}))"


def _joined(field: Field, pieces: list[str]) -> str:
    terms, filled = [], 0
    for bits, piece in zip(field.parts, pieces, strict=True):
        terms.append(f"(({piece}) & {2**bits.width - 1}) << {filled}")
        filled += bits.width
    return " | ".join(terms)


def _number(field: Field) -> str:
    """Spell the number that `bits` stands for. All but a table's are exact in fp16."""
    if field.table:
        return "tl.load(table + bits)"
    if field.stored is torch.float8_e5m2:
        return f"(bits << 8){_AS_HALF}"
    if field.stored is torch.float8_e4m3fn:  # Its exponent's bias is 8 less, and it has NaN but no infinity.
        return f"tl.where(bits & 127 == 127, 0x7E00, (bits & 128) << 8 | (bits & 127) << 7){_AS_HALF} * 256.0"
    # From 1024 on, fp16 counts in ones. That is several times as fast as a conversion.
    sign = 128 * (field.stored is torch.int8)
    return f"(bits ^ {0x6400 + sign}){_AS_HALF} - {1024.0 + sign + field.zero}"
