"""A linear layer, with its activation, gate and residual."""

import torch
from torch import Tensor

from stepfold.kernels import buffers
from stepfold.kernels.epilogue import as_rows, describe
from stepfold.kernels.launch import Kernel, at, unpack
from stepfold.kernels.product import expect_rows, finish, multiply, pack_panel
from stepfold.kernels.simd import LANES, PANEL, ROWS

# A slice of a panel and the next one stay in the second-level cache.
_DEPTH = 512
# Rows that share one pass over the weights. Unpacked weights are rearranged in each pass, so they get more.
BLOCK_ROWS = {True: 43 * ROWS, False: 171 * ROWS}


def pack(weight: Tensor) -> Tensor:
    """Rearrange (outputs, inputs) weights as (panels, inputs, PANEL), padded with zeros."""
    outputs, inputs = weight.shape
    whole, rest = divmod(outputs, PANEL)
    packed = buffers.permanent(whole + bool(rest), inputs, PANEL)
    packed[:whole] = weight[: whole * PANEL].reshape(whole, PANEL, inputs).transpose(1, 2)
    if rest:
        packed[whole] = torch.nn.functional.pad(weight[whole * PANEL :].t(), (0, PANEL - rest))
    return packed


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    width: int,
    activation: str = "none",
    factor: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """`weight` is packed, or is the layer's own with sides that are multiples of LANES, as `width` always is."""
    source, spacing = as_rows(x)
    depth, packed, threads = x.shape[-1], weight.ndim == 3, torch.get_num_threads()
    rows, panels = x.numel() // depth, -(-width // PANEL)
    blocks = -(-rows // BLOCK_ROWS[packed])
    while blocks * panels % threads and blocks * panels < 12 * threads and rows > 4 * ROWS * (blocks + 1):
        blocks += 1
    out = buffers.empty((*x.shape[:-1], width))
    share = (-(-rows // blocks) + (0 if packed else _DEPTH)) * PANEL
    scratch, weight = buffers.empty((threads * share,)), weight.contiguous()
    epilogue, _alive = describe(out, bias, activation, factor, addend)
    _linear(threads, rows, width, depth, at(source), spacing, at(weight), packed, blocks, at(scratch), share, *epilogue)
    return out


@Kernel
def _linear(begin: int, end: int, context: int) -> None:
    threads, rows, width, depth, x, spacing, weight, packed, blocks, scratch, share = unpack(context, 0, 11)
    epilogue = unpack(context, 11, 10)
    panels = (width + PANEL - 1) // PANEL
    sums = scratch + begin * share
    slices = (depth + _DEPTH - 1) // _DEPTH
    stride = ((depth + slices - 1) // slices + LANES - 1) // LANES * LANES
    for item in range(blocks * panels * begin // threads, blocks * panels * end // threads):
        block, column = item // panels, item % panels * PANEL
        first = rows * block // blocks
        count = rows * (block + 1) // blocks - first
        vectors = min(PANEL, width - column) // LANES
        for k in range(0, depth, stride):
            length = min(stride, depth - k)
            if packed:
                panel = weight + column * depth + k * PANEL
                ahead = panel + length * PANEL
            else:
                panel, ahead = sums + share - _DEPTH * PANEL, 0
                pack_panel(weight + column * depth + k, depth, vectors, length, panel)
            multiply(count, vectors, length, x + first * spacing + k, spacing, 1, panel, PANEL, sums, k, ahead)
        for row in range(0, count, 4):
            expect_rows(first + row + 8, min(4, count - row - 8), column, epilogue)
            finish(sums + row * PANEL, first + row, min(4, count - row), column, vectors, epilogue)
