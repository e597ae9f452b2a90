"""Give a 3-D convolution its input in one channels-last copy, which is the layout that cuDNN works in.

A causal convolution's input is made by a `cat` with cached or repeated frames, and then a pad. Each copies the whole
video, and a `repeat` or a replicating pad also puts it back in the standard layout. Here the frames are copied once,
from where they were computed, and padding with zeros in space is left to the convolution.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.graph import arguments, aten, emit, spec
from stepfold.passes.frames import Frame, cut, per_axis, reading

# Each run of frames is a kernel launch.
_MAX_RUNS = 6


def join_inputs(graph: Graph) -> int:
    count = 0
    for node in graph.find_nodes(op="call_function", target=aten.conv3d.default):
        given = arguments(node)
        read = reading(node, doubling=False) if spec(given["input"]).static and given["groups"] == 1 else None
        # The convolution can pad time itself.
        own = per_axis(given["padding"], 3)[0]
        if not read or len(runs := _runs(read.frames[own : len(read.frames) - own])) > _MAX_RUNS:
            continue
        left, right, top, bottom = read.padding
        absorbs = read.edges == "zeros" and (left, top) == (right, bottom)
        parts: Any = [
            cut(node, run[0].source, run[0].place, run[0].place + len(run)) if run[0] else len(run) for run in runs
        ]
        if absorbs and len(parts) == 1:
            (x,) = parts
        else:
            padding, shape = (0,) * 4 if absorbs else read.padding, spec(next(filter(None, read.frames)).source).shape
            sizes = sum(map(len, runs)), shape[-2] + sum(padding[2:]), shape[-1] + sum(padding[:2])
            like = spec(given["input"]).reshaped(*shape[:2], *sizes)
            x = emit(node, join_frames, parts, like.shape, padding, read.edges, like=like)
        given |= {"input": x, "padding": (own, top, left) if absorbs else (own, 0, 0)}
        node.args, node.kwargs = tuple(given.values()), {}
        count += 1
    return count


def join_frames(parts: Sequence[Tensor | int], shape: Sequence[int], padding: Sequence[int], edges: str) -> Tensor:
    """Graph operation: join videos along time, and pad them. A number stands for so many frames of zeros."""
    first = next(part for part in parts if isinstance(part, Tensor))
    out = torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=torch.channels_last_3d)
    (left, _, top, _), (height, width) = padding, first.shape[3:]
    lengths = [part if isinstance(part, int) else part.shape[2] for part in parts]
    for place, part in zip(out[..., top : top + height, left : left + width].split(lengths, 2), parts, strict=True):
        place.zero_() if isinstance(part, int) else place.copy_(part)
    # Whole rows go last, and so fill the corners.
    for dim, start, size in ((4, left, width), (3, top, height)):
        for i in (*range(start), *range(start + size, shape[dim])):
            nearest = min(max(i, start), start + size - 1)
            source = out.select(dim, nearest if edges == "replicate" else 2 * nearest - i) if edges != "zeros" else None
            out.select(dim, i).zero_() if source is None else out.select(dim, i).copy_(source)
    return out


def _runs(frames: Sequence[Frame | None]) -> list[list[Any]]:
    """Group frames that follow each other in one tensor, and zeros."""
    runs: list[list[Frame | None]] = []
    for frame in frames:
        if runs and frame == ((last := runs[-1][-1]) and Frame(last.source, last.place + 1)):
            runs[-1].append(frame)
        else:
            runs.append([frame])
    return runs
