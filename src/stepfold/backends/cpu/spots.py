"""Spot checks: compare a sample of what each kernel gives with ATen's, once for each set of shapes.

A sample reaches along the dimensions that a new size changes: all of a product's rows, the whole width of an image's
first, middle and last rows, all of attention's keys.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stepfold.backends.cpu.kernels import group_norm, layout
from stepfold.backends.cpu.kernels.attention import attend
from stepfold.backends.cpu.kernels.convolution import convolve
from stepfold.backends.cpu.kernels.layer_norm import layer_norm
from stepfold.backends.cpu.kernels.linear import linear
from stepfold.backends.cpu.kernels.pixel_norm import normalise, normalise_directly
from stepfold.backends.cpu.kernels.rows import Program, run_rows
from stepfold.backends.cpu.kernels.simd import PANEL
from stepfold.backends.cpu.kernels.tiles import sample_kernels
from stepfold.backends.cpu.kernels.video import convolve_frames
from stepfold.backends.cpu.kernels.video_direct import convolve_directly
from stepfold.backends.cpu.kernels.winograd import IN_SPACE
from stepfold.backends.cpu.lowering.sharing import attend_shared, convolve_shared
from stepfold.base.accuracy import LIMITS, check
from stepfold.graph.packed import unpack

Pair = tuple[Tensor, Tensor]  # a sample of a kernel's result, and what it should be

_seen: ContextVar[set[object] | None] = ContextVar("stepfold_spots", default=None)
_ACTIVATIONS: dict[str, Any] = {"gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "silu": F.silu}


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Have the engines that run in this block raise MismatchError for a wrong sample."""
    token = _seen.set(set())
    try:
        yield
    finally:
        _seen.reset(token)


def are_wanted() -> bool:
    return _seen.get() is not None


def checked(kernel: Any) -> Any:
    """Return a graph's function, with its check if it is a kernel."""
    if (sample := _SAMPLES.get(kernel)) is None:
        return kernel

    def run(*args: Any, **kwargs: Any) -> Tensor:
        result, seen = kernel(*args, **kwargs), _seen.get()
        key = kernel, *kwargs, *map(_outline, (*args, *kwargs.values()))
        if seen is not None and key not in seen:
            seen.add(key)
            actual, expected = sample(result, *args, **kwargs)
            check([actual.float()], [expected], LIMITS[torch.bfloat16 if kwargs.get("pairs") else actual.dtype])
        return result

    return run


def _outline(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_outline, value))
    return value.shape if isinstance(value, Tensor) else value if isinstance(value, Program) else repr(value)


def _ends(count: int) -> list[int]:
    return [0, count // 2, count - 1]


def _finish(value: Tensor, pick: Callable[[Tensor], Tensor], activation: str = "none", **operands: Any) -> Tensor:
    value = _ACTIVATIONS[activation](value) if activation in _ACTIVATIONS else value
    for name, combine in (("factor", torch.mul), ("addend", torch.add)):
        value = value if operands.get(name) is None else combine(value, pick(operands[name]))
    return value.relu() if activation == "relu" else value


def _linear(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, width: int, **rest: Any) -> Pair:
    columns = _ends(width)
    if packing := rest.get("packing"):
        kind, (outputs, inputs), *types = packing
        columns, scale = _ends(outputs), rest["scale"]
        data = weight.contiguous().view(torch.uint8).view(outputs, -1)[columns]
        rows = unpack(data, scale if scale is None else scale.expand(outputs, -1)[columns], kind, (3, inputs), *types)
    elif weight.ndim == 3:
        rows = torch.stack([weight[i // PANEL, :, i % PANEL] for i in columns]).view(x.dtype)
    else:
        rows = weight[columns := _ends(len(weight))]
    expected = F.linear(x.float(), rows.float(), None if bias is None else bias[columns])
    return result[..., columns], _finish(expected, lambda operand: operand[..., columns], **rest)


def _convolve(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Any, **rest: Any) -> Pair:
    (top, left), stride, zoom = rest["padding"], rest["stride"], 1 + IN_SPACE[rest["index"]].upsamples
    channels, kernels = sample_kernels(weight, rest["stored"])
    rows = torch.tensor(_ends(shape[2]))
    read = (rows[:, None] * stride - top + torch.arange(3)).flatten()
    inside = (read >= 0) & (read < zoom * x.shape[2])
    band = x[:, :, read * inside // zoom]
    if (norm := rest.get("norm")) is not None:
        band = band * norm[:, 0, :, None, None] + norm[:, 1, :, None, None]
    band = torch.where(inside[:, None], F.silu(band) if rest.get("activate") else band, 0).repeat_interleave(zoom, 3)
    band = F.pad(band, (left, (shape[3] - 1) * stride + 3 - left - band.shape[3]))
    expected = F.conv2d(band, kernels, None if bias is None else bias[channels], (3, stride))

    def pick(image: Tensor) -> Tensor:
        return image.expand(shape)[:, :, rows][:, channels]

    return pick(result), _finish(expected, pick, **rest)


def _convolve_frames(
    result: Tensor, pieces: Any, weight: Tensor, bias: Any, shape: Any, *given: Any, **rest: Any
) -> Pair:
    (channels, kernels), rows = sample_kernels(weight, rest["stored"]), _ends(shape[3])
    operands: Any = pieces, kernels, None if bias is None else bias[channels], *given, IN_SPACE[rest["index"]].upsamples
    bands = [convolve_directly(*operands, range(shape[2]), range(row, row + 1), range(shape[4])) for row in rows]

    def pick(video: Tensor) -> Tensor:
        return video.expand(shape)[:, :, :, rows][:, channels]

    return pick(result), _finish(torch.cat(bands, 3), pick, **rest)


def _normalise(result: Tensor, x: Tensor, axis: int, *given: Any, **rest: Any) -> Pair:
    along = x.ndim - 2 - (axis == x.ndim - 1)

    def pick(video: Tensor) -> Tensor:
        return video.movedim(along, 0)[_ends(x.shape[along])].movedim(0, along)

    rest |= {name: pick(rest[name]) for name in ("factor", "addend") if name in rest}
    return pick(result), normalise_directly(pick(x), axis, *given, **rest)


def _same(result: Tensor, x: Tensor, _: int) -> Pair:
    return result[..., _ends(x.shape[-2]), :], x[..., _ends(x.shape[-2]), :]


def _attend(
    result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float, *_: Any, **rest: Any
) -> Pair:
    rows = _ends(query.shape[2])
    mask = mask if mask is None else mask[(None,) * (4 - mask.ndim)]
    mask = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
    if rest.get("undefined"):
        key, value = (item.repeat_interleave(query.shape[1] // item.shape[1], 1) for item in (key, value))
        scores = query[:, :, rows] @ key.mT * scale
        if mask is not None:
            scores = torch.where(mask.isnan(), scores, mask) if rest["replaces"] else scores + mask
        return result[:, :, rows], scores.softmax(-1) @ value
    expected = F.scaled_dot_product_attention(query[:, :, rows], key, value, mask, scale=scale, enable_gqa=True)
    return result[:, :, rows], expected


def _layer_norm(result: Tensor, x: Tensor, weight: Any, bias: Any, epsilon: float, **rest: Any) -> Pair:
    return result, _finish(F.layer_norm(x, x.shape[-1:], weight, bias, epsilon), lambda operand: operand, **rest)


def _rows(result: Tensor, program: Program, *tensors: Tensor) -> Pair:
    def pick(x: Tensor) -> Tensor:
        return x if x.ndim < 2 or x.shape[-2] == 1 else x[..., _ends(x.shape[-2]), :]

    return pick(result), program.original(*map(pick, tensors))[0]


def _measure(result: Tensor, x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float) -> Pair:
    last = slice(-x.shape[1] // groups, None)
    weight, bias = (None if item is None else item[last] for item in (weight, bias))
    scale, shift = result[-1, :, last, None, None]
    return x[-1:, last] * scale + shift, F.group_norm(x[-1:, last].contiguous(), 1, weight, bias, epsilon)


_SAMPLES: dict[Any, Callable[..., Pair]] = {
    linear: _linear,
    convolve: _convolve,
    convolve_shared: _convolve,
    convolve_frames: _convolve_frames,
    normalise: _normalise,
    layout.copy: _same,
    layout.innermost: _same,
    attend: _attend,
    attend_shared: _attend,
    run_rows: _rows,
    layer_norm: _layer_norm,
    group_norm.measure: _measure,
}
