"""How a video's convolution is divided: into clips along time, and into blocks for the threads.

A plane that only zeros or repeated frames go into can vanish, and is then left out.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stepfold.backends.cpu.kernels.simd import LANES, PANEL
from stepfold.backends.cpu.kernels.winograd import IN_SPACE, IN_TIME

Frame = tuple[int, int] | None  # a tensor's place and a frame's place in it; None for zeros


class Clip(NamedTuple):
    frames: tuple[Frame, ...]
    start: int  # the output frame at which its tile begins, which may be negative
    low: int  # The outputs of the tile that are wanted are from this
    high: int  # to before this.
    planes: int  # a bit for each that does not vanish


class Blocks(NamedTuple):
    """How the work is divided. A block is a rectangle of tiles in some clips, and a share of the output channels."""

    down: int
    across: int
    deep: int
    shares: int


@lru_cache(maxsize=4096)
def cut_clips(frames: tuple[Frame, ...], stride: int, time: int) -> tuple[Clip, ...]:
    """Cover the outputs with tiles, starting wherever that leaves the fewest planes."""
    scheme = IN_TIME[time]
    count = (len(frames) - scheme.size) // stride + 1

    def clip(start: int) -> Clip:
        read = tuple(frames[min(max(start * stride + i, 0), len(frames) - 1)] for i in range(scheme.patch))
        low, high = max(0, -start), min(scheme.tile, count - start)
        mixes = scheme.inputs @ np.array([[a == b and a is not None for b in read] for a in read])
        live = (np.abs(mixes).max(axis=1) > 1e-9) & (np.abs(scheme.outputs[low:high]).max(axis=0) > 1e-9)
        return Clip(read, start, low, high, sum(1 << int(i) for i in np.flatnonzero(live)))

    cuts = [tuple(map(clip, range(-early, count, scheme.tile))) for early in range(scheme.tile)]
    return min(cuts, key=lambda clips: (sum(item.planes.bit_count() for item in clips), len(clips)))


@lru_cache(maxsize=4096)
def schedule(clips: int, down: int, across: int, index: int, outputs: int, stored: bool, threads: int) -> Blocks:
    """Choose blocks that keep the threads busy, with many tiles for each pass over the kernels, and short edges."""
    scheme = IN_SPACE[index]
    most = min(384, (48 if stored else 96) * max(1, 32 // scheme.points)) * 64 // PANEL
    passing = 6 if stored else 24  # what a pass over the kernels costs, in tiles

    def cost(blocks: Blocks) -> float:
        rows, columns, deep = (-(-size // count) for size, count in zip((down, across, clips), blocks, strict=False))
        each = clips * down * across / math.prod(blocks[:3])
        work = (each + passing + 0.1 * deep * (rows + columns)) / blocks.shares + 20 * each / outputs
        return -(-math.prod(blocks) // threads) * work

    def counts(size: int, longest: int) -> list[int]:
        return sorted({-(-size // length) for length in range(1, longest + 1)})

    choices: list[Blocks] = []
    for rows in counts(down, most):
        for columns in counts(across, most // -(-down // rows)):
            whole = (rows, columns) == (1, 1)
            for deep in counts(clips, most // (down * across)) if whole else [clips]:
                shares = min(outputs // LANES, -(-threads // (rows * columns * deep)))
                choices += {Blocks(rows, columns, deep, 1), Blocks(rows, columns, deep, shares)}
    return min(choices, key=lambda blocks: (cost(blocks), blocks))
