"""Layer normalisation over the last dimension, with the modulation that follows it."""

import math

from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.epilogue import as_rows, describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, bits, threads_for, unbits, unpack
from stepfold.backends.cpu.kernels.product import finish
from stepfold.backends.cpu.kernels.simd import LANES, fma, lane_sum, load, splat, store


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    activation: str = "none",
    factor: Tensor | None = None,
    addend: Tensor | None = None,
    rounded: bool = False,
) -> Tensor:
    """The width is a multiple of LANES. A `rounded` result is bfloat16."""
    (source, spacing), out, width = as_rows(x), buffers.result(x.shape, rounded), x.shape[-1]
    scratch = buffers.empty((threads := threads_for(x), width + 2 * LANES))
    epilogue, _alive = describe(out, bias, activation, factor, addend)
    operands = (at(source), spacing, x.numel() // width, width, at(weight), bits(epsilon), at(scratch))
    _layer_norm(threads, *operands, *epilogue)
    return out


@Kernel
def _layer_norm(begin: int, end: int, context: int) -> None:
    threads, x, spacing, rows, width, weight, epsilon, scratch = unpack(context, 0, 8)
    epilogue = unpack(context, 8, 10)
    share, target = 1 / width, scratch + begin * (width + 2 * LANES)
    for row in range(rows * begin // threads, rows * end // threads):
        source = x + row * spacing
        odd, rest, squares = width // LANES % 2, splat(0), splat(0)
        total = load(source) if odd else splat(0)
        for c in range(odd * LANES, width, 2 * LANES):  # In pairs, which halves the chain of additions.
            total = total + (load(source + c) + load(source + c + LANES))
        mean = splat(lane_sum(total) * share)
        for c in range(0, width, LANES):
            centred = load(source + c) - mean
            rest, squares = rest + centred, fma(centred, centred, squares)
        # What rounding left of the mean. In a flat row it is all that there is, and the scale would magnify it.
        drift = lane_sum(rest) * share
        scale = splat(1 / math.sqrt(abs(lane_sum(squares) * share - drift * drift) + unbits(epsilon)))
        for c in range(0, width, LANES):
            value = (load(source + c) - mean - splat(drift)) * scale
            store(target + c, value * load(weight + c) if weight else value)
        finish(target, row, 1, 0, width // LANES, epilogue)
