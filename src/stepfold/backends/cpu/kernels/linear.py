"""A linear layer, with its activation, gate and residual."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfold.backends.cpu.kernels import buffers, strassen
from stepfold.backends.cpu.kernels.epilogue import as_rows, describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, counters, invoke, threads_for_products, unpack
from stepfold.backends.cpu.kernels.product import LINE, expect_rows, finish, multiplier
from stepfold.backends.cpu.kernels.reader import FIELDS, Packing, locate, read_panel, slice_length
from stepfold.backends.cpu.kernels.simd import LANES, PANEL, ROWS, VECTORS, helper, next_ticket, splat, store

# A slice of a panel and the next one stay in the second-level cache.
_DEPTH = 512
# A product of no more rows than this is too brief to hide the fetching of its next weights.
_FEW_ROWS = 4 * ROWS
# Rows that share one pass over the weights. Those that are not in panels are rearranged in each pass, so they get more.
BLOCK_ROWS = {True: 43 * ROWS, False: 171 * ROWS}
# A thread that has done its share goes on with those of so many others. Cores differ, and other programs take turns.
_HELPED = 3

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


def pack_pairs(weight: Tensor) -> Tensor:
    """Rearrange bfloat16 weights as (panels, inputs / 2, PANEL) pairs."""
    return pack(weight.clone(memory_format=torch.contiguous_format).view(torch.float32))


def pack_once(matrix: Tensor) -> Tensor:
    """Pack an (..., inputs, outputs) matrix that nothing will edit, and keep the result while the matrix lives."""
    packed = _packed.get(matrix)
    if packed is None:
        packed = _packed[matrix] = pack(matrix.flatten(0, -2).t())
    return packed  # type: ignore[no-any-return]


def pack_small(matrix: Tensor) -> Tensor:
    """Pack an (..., inputs, outputs) matrix by copies that a replay can make."""
    matrix = matrix.flatten(0, -2)
    matrix = torch.constant_pad_nd(matrix, (0, spare)) if (spare := -matrix.shape[1] % PANEL) else matrix
    return matrix.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()


def suits_strassen(rows: int, depth: int, width: int, span: int = LANES) -> bool:
    """Tell whether a product is large enough in every direction for the sums to cost less than they save."""
    return (
        rows >= strassen.MIN_ROWS
        and depth >= 512
        and width >= 512
        and depth % (2 * span) == 0
        and width % (2 * PANEL) == 0
    )


def to_pairs(x: Tensor) -> Tensor:
    """Round a layer's input to bfloat16."""
    return buffers.result(x.shape, True).copy_(x)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    width: int,
    activation: str = "none",
    factor: Tensor | None = None,
    addend: Tensor | None = None,
    halve: bool = False,
    packing: Packing | None = None,
    scale: Tensor | None = None,
    rounded: bool = False,
) -> Tensor:
    """`weight` is in panels, or is read where it lies: see `reader.locate`. `width` is a multiple of LANES.

    `x` is fp32, or else it is bfloat16, as the weight's values then are, and the two are multiplied as pairs. The
    result is fp32 unless it is `rounded` to bfloat16. `halve` asks for Strassen's method, on fp32 that suits it.
    """
    pairs, (source, spacing) = x.dtype is torch.bfloat16, as_rows(x)
    depth, rows = x.shape[-1] >> pairs, x.numel() // x.shape[-1]
    threads = threads_for_products(max(rows, ROWS) * depth * width)
    place, _kept = locate(weight, packing, scale, pairs)
    blocks, share = _schedule(rows, depth, width, not place[0], halve, threads)
    out, scratch = buffers.result((*x.shape[:-1], width), rounded), buffers.empty((threads * share,))
    epilogue, _alive = describe(out, bias, activation, factor, addend)
    operands = (at(source), spacing >> pairs, multiplier(pairs).compile(), halve)
    _linear(threads, rows, width, depth, *operands, blocks, at(scratch), share, *epilogue, *place)
    return out


linear.by_rows = True  # type: ignore[attr-defined]


@lru_cache(maxsize=4096)
def _schedule(rows: int, depth: int, width: int, panels: bool, halve: bool, threads: int) -> tuple[int, int]:
    """Return the number of blocks of rows, and the scratch floats that a thread needs."""
    blocks = -(-rows // (strassen.block_rows(depth) if halve else BLOCK_ROWS[panels]))
    columns = -(-width // (PANEL << halve))
    while blocks * columns % threads and blocks * columns < 12 * threads and rows > 4 * ROWS * (blocks + 1):
        blocks += 1
    most = -(-rows // blocks) + 2
    return blocks, strassen.scratch_floats(most, depth) if halve else (most + (0 if panels else _DEPTH)) * PANEL


@helper
def _write_panel(sums: int, first: int, count: int, column: int, vectors: int, epilogue: tuple[int, ...]) -> None:
    for row in range(0, count, 4):
        expect_rows(first + row + 8, min(4, count - row - 8), column, epilogue)
        finish(sums + row * PANEL, first + row, min(4, count - row), column, vectors, epilogue)


@helper
def _claim(tickets: int, turn: int, last: int, threads: int, items: int) -> tuple[int, int]:
    """Return the next item from the shares of threads `turn` to `last`, or -1, and the turn that has been reached."""
    while turn < last:
        owner = turn % threads
        item = items * owner // threads + next_ticket(tickets + owner * LINE)
        if item < items * (owner + 1) // threads:
            return item, turn
        turn += 1
    return -1, turn


@Kernel
def _linear(begin: int, end: int, context: int) -> None:
    threads, rows, width, depth, x, spacing, product, halve, blocks, scratch, share = unpack(context, 0, 11)
    epilogue, weight = unpack(context, 11, 10), unpack(context, 21, FIELDS)
    span, stride = PANEL << halve, slice_length(weight, depth, _DEPTH)
    columns, sums = (width + span - 1) // span, scratch + begin * share
    summed, half, tickets = -1, 0, counters(context, 21 + FIELDS)
    turn, last = begin, min(end + _HELPED, begin + threads)
    while True:
        item, turn = _claim(tickets, turn, last, threads, blocks * columns)
        if item < 0:
            break
        block, start = item // columns, item % columns * span
        first = rows * block // blocks & ~1
        count = (rows if block == blocks - 1 else rows * (block + 1) // blocks & ~1) - first
        if halve and block != summed:
            half = count // 2 * strassen.sum_rows(x + first * spacing, spacing, count // 2, depth, sums, weight)
        summed, out = block, strassen.multiply_panels(product, half, depth, sums, weight, start) if half else 0
        if out:
            _write_panel(out, first, 2 * half, start, VECTORS, epilogue)
            _write_panel(out + 2 * half * PANEL, first, 2 * half, start + PANEL, VECTORS, epilogue)
            first, count = first + 2 * half, count - 2 * half
        own = sums + share - count * PANEL  # past the sums of rows, which the next two panels need
        for column in range(start, min(start + span, width) if count else start, PANEL):
            vectors = min(PANEL, width - column) // LANES
            for k in range(0, depth, stride):
                length, a = min(stride, depth - k), x + first * spacing + k
                panel, ahead = read_panel(weight, depth, column, k, length, count > _FEW_ROWS, own - _DEPTH * PANEL)
                invoke(product, count, vectors, length, a, spacing, 1, panel, PANEL, own, k, ahead)
            _write_panel(own, first, count, column, vectors, epilogue)
    for _ in range(begin, end):
        if next_ticket(tickets + threads * LINE) == threads - 1:
            for place in range(tickets, tickets + (threads + 1) * LINE, LINE):
                store(place, splat(0))
