"""A linear layer, with its activation, gate and residual."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfold.backends.cpu.kernels import buffers, strassen
from stepfold.backends.cpu.kernels.epilogue import as_rows, describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, unpack
from stepfold.backends.cpu.kernels.product import expect_rows, finish, multiply, pack_panel
from stepfold.backends.cpu.kernels.simd import LANES, PANEL, ROWS, VECTORS, helper

# A slice of a panel and the next one stay in the second-level cache.
_DEPTH = 512
# Rows that share one pass over the weights. Unpacked weights are rearranged in each pass, so they get more.
BLOCK_ROWS = {True: 43 * ROWS, False: 171 * ROWS}

_packed = WeakIdKeyDictionary()


def pack(weight: Tensor) -> Tensor:
    """Rearrange (outputs, inputs) weights as (panels, inputs, PANEL), padded with zeros."""
    outputs, inputs = weight.shape
    whole, rest = divmod(outputs, PANEL)
    packed = buffers.permanent(whole + bool(rest), inputs, PANEL)
    packed[:whole] = weight[: whole * PANEL].reshape(whole, PANEL, inputs).transpose(1, 2)
    if rest:
        packed[whole] = torch.nn.functional.pad(weight[whole * PANEL :].t(), (0, PANEL - rest))
    return packed


def pack_once(matrix: Tensor) -> Tensor:
    """Pack an (..., inputs, outputs) matrix that nothing will edit, and keep the result while the matrix lives."""
    packed = _packed.get(matrix)
    if packed is None:
        packed = _packed[matrix] = pack(matrix.flatten(0, -2).t())
    return packed  # type: ignore[no-any-return]


def suits_strassen(rows: int, depth: int, width: int) -> bool:
    """Tell whether a product is large enough in every direction for the sums to cost less than they save."""
    return rows >= 192 and depth >= 512 and width >= 512 and depth % (2 * LANES) == 0 and width % (2 * PANEL) == 0


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    width: int,
    activation: str = "none",
    factor: Tensor | None = None,
    addend: Tensor | None = None,
    halve: bool = False,
) -> Tensor:
    """`weight` is packed, or is the layer's own with sides that are multiples of LANES, as `width` always is.

    `halve` asks for Strassen's method, on packed weights that suit it.
    """
    source, spacing = as_rows(x)
    depth, packed, threads = x.shape[-1], weight.ndim == 3, torch.get_num_threads()
    rows = x.numel() // depth
    blocks, share = _schedule(rows, depth, width, packed, halve, threads)
    out, scratch = buffers.empty((*x.shape[:-1], width)), buffers.empty((threads * share,))
    epilogue, _alive = describe(out, bias, activation, factor, addend)
    weight = weight.contiguous()
    operands = (at(source), spacing, at(weight), packed, halve)
    _linear(threads, rows, width, depth, *operands, blocks, at(scratch), share, *epilogue)
    return out


@lru_cache(maxsize=4096)
def _schedule(rows: int, depth: int, width: int, packed: bool, halve: bool, threads: int) -> tuple[int, int]:
    """Return the number of blocks of rows, and the scratch floats that a thread needs."""
    blocks, columns = -(-rows // (BLOCK_ROWS[packed] * (1 + halve))), -(-width // (PANEL << halve))
    while blocks * columns % threads and blocks * columns < 12 * threads and rows > 4 * ROWS * (blocks + 1):
        blocks += 1
    most = -(-rows // blocks) + 2
    return blocks, strassen.scratch_floats(most, depth) if halve else (most + (0 if packed else _DEPTH)) * PANEL


@helper
def _write_panel(sums: int, first: int, count: int, column: int, vectors: int, epilogue: tuple[int, ...]) -> None:
    for row in range(0, count, 4):
        expect_rows(first + row + 8, min(4, count - row - 8), column, epilogue)
        finish(sums + row * PANEL, first + row, min(4, count - row), column, vectors, epilogue)


@Kernel
def _linear(begin: int, end: int, context: int) -> None:
    threads, rows, width, depth, x, spacing, weight, packed, halve, blocks, scratch, share = unpack(context, 0, 12)
    epilogue = unpack(context, 12, 10)
    span = PANEL << halve
    columns, sums = (width + span - 1) // span, scratch + begin * share
    slices = (depth + _DEPTH - 1) // _DEPTH
    stride = ((depth + slices - 1) // slices + LANES - 1) // LANES * LANES
    summed, half = -1, 0
    for item in range(blocks * columns * begin // threads, blocks * columns * end // threads):
        block, start = item // columns, item % columns * span
        first = rows * block // blocks & ~1
        count = (rows if block == blocks - 1 else rows * (block + 1) // blocks & ~1) - first
        if halve and block != summed:
            summed, half = block, count // 2 * strassen.sum_rows(x + first * spacing, spacing, count // 2, depth, sums)
        out = 0
        if half:
            out = strassen.multiply_pair(x + first * spacing, spacing, half, depth, sums, weight + start * depth)
            half = half if out else 0  # The block's other panels would probably be done twice too.
        if out:
            _write_panel(out, first, 2 * half, start, VECTORS, epilogue)
            _write_panel(out + 2 * half * PANEL, first, 2 * half, start + PANEL, VECTORS, epilogue)
            first, count = first + 2 * half, count - 2 * half
        own = sums + share - count * PANEL  # past the sums of rows, which the next pair needs
        for column in range(start, min(start + span, width) if count else start, PANEL):
            vectors = min(PANEL, width - column) // LANES
            for k in range(0, depth, stride):
                length = min(stride, depth - k)
                if packed:
                    panel = weight + column * depth + k * PANEL
                    ahead = panel + length * PANEL
                else:
                    panel, ahead = sums, 0
                    pack_panel(weight + column * depth + k, depth, vectors, length, panel)
                multiply(count, vectors, length, x + first * spacing + k, spacing, 1, panel, PANEL, own, k, ahead)
            _write_panel(own, first, count, column, vectors, epilogue)
