# mypy: allow-untyped-defs
"""Data movement round cuDNN's and cuBLAS's kernels. Results are channels-last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepfold.backends.cuda.kernels import rows
from stepfold.backends.cuda.kernels.launch import launch

_COLUMNS = 1024


def patches(x: Tensor, stride: int, height: int, width: int) -> Tensor:
    """Graph operation: return each padded 3x3 window as a row, ordered as a convolution's own weight is."""
    result = x.new_empty(len(x), height, width, 9 * x.shape[1])
    grid = len(x) * height * width, triton.cdiv(result.shape[3], _COLUMNS)
    launch(_patches, grid, x, result, *x.stride(), *x.shape[2:], *result.shape[1:], stride, _COLUMNS)
    return result


@triton.jit(do_not_specialize=["x_height", "x_width", "height", "width", "stride"])
def _patches(
    x, result, item_stride, channel_stride, row_stride, column_stride,
    x_height, x_width, height, width, length, stride, COLUMNS: tl.constexpr,
):  # fmt: skip
    pixel, k = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = pixel // width % height * stride + k % 9 // 3 - 1
    column = pixel % width * stride + k % 3 - 1
    inside = (k < length) & (row >= 0) & (row < x_height) & (column >= 0) & (column < x_width)
    place = (
        pixel // (width * height) * item_stride + k // 9 * channel_stride + row * row_stride + column * column_stride
    )
    tl.store(result + pixel * length + k, tl.load(x + place, inside, 0.0), k < length)


def doubled(x: Tensor) -> Tensor:
    """Graph operation: nearest upsampling by two."""
    return _interleave(("y0 = x0",), x[:, :, :, None, :, None])


def phase_kernels(weight: Tensor) -> Tensor:
    """Graph operation: a 3x3 kernel over a doubled picture is, for each of four phases, a 2x2 one over the original."""

    def halves(taps: Tensor, axis: int) -> list[Tensor]:
        a, b, c = taps.unbind(axis)
        return [torch.stack((a, b + c), axis), torch.stack((a + b, c), axis)]

    phases = [phase.to(weight.dtype) for half in halves(weight.float(), 2) for phase in halves(half, 3)]
    return torch.cat(phases).contiguous(memory_format=torch.channels_last)


def convolve_doubled(x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    """Graph operation: convolve `doubled(x)` with 16 products for 36, given its `phase_kernels`."""
    layout = torch.channels_last
    phases = torch.conv2d(x.contiguous(memory_format=layout), kernels, padding=1)
    channels, (item, channel, row, column) = len(kernels) // 4, phases.stride()
    # Phase (a, b) of pixel (i, j) is at (i + a, j + b).
    strides = item, channel, row, row + 2 * channels * channel, column, column + channels * channel
    picked = phases.as_strided((len(x), channels, x.shape[2], 2, x.shape[3], 2), strides)
    if bias is None:
        return _interleave(("y0 = x0",), picked)
    return _interleave(("y0 = x0 + x1",), picked, bias[:, None, None, None, None])


def _interleave(body: rows.Body, *inputs: Tensor) -> Tensor:
    batch, channels, height, _, width, _ = inputs[0].shape
    result = inputs[0].new_empty(batch, height, 2, width, 2, channels).permute(0, 5, 1, 2, 3, 4)
    rows.apply(body, inputs, [result], result.shape)
    return result.view(batch, channels, 2 * height, 2 * width)
