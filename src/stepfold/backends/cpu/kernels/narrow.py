"""Linear layers in int8. The products are oneDNN's; these kernels do what comes before and after them."""

from functools import cache

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.epilogue import as_rows, describe
from stepfold.backends.cpu.kernels.launch import Kernel, at, threads_for, unpack
from stepfold.backends.cpu.kernels.product import finish
from stepfold.backends.cpu.kernels.simd import (
    LANES,
    absolute,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    read,
    splat,
    store,
    store_bytes,
    write,
)

# oneDNN has fast kernels only for unsigned activations.
_ZERO_POINT = 128
_TINY = 1e-30
# An int8 layer runs as a 1x1 convolution: with AVX2, oneDNN's matrix product packs the weights again at each call.
_POINTWISE = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups


def weight_scales(weight: Tensor, smoothing: Tensor) -> Tensor:
    """Return one scale for each output. Without VNNI, sums of two products saturate at 16 bits, so weights get 7."""
    largest = 127 if torch.cpu._is_vnni_supported() else 63
    return (weight / smoothing).abs().amax(1).clamp_min(_TINY) / largest


def pack_int8(weight: Tensor, smoothing: Tensor, scales: Tensor, rows: int) -> Tensor:
    """The weights make up for `smoothing`, which multiplies the inputs."""
    rounded = (weight / smoothing / scales[:, None]).round().to(torch.int8)
    kernels, image = rounded.contiguous()[:, :, None, None], [1, weight.shape[1], 1, rows]
    return torch.ops.onednn.qconv_prepack(kernels, scales, 1.0, _ZERO_POINT, *_POINTWISE, image)  # type: ignore[no-any-return]


def quantise(x: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x * smoothing` as bytes, and the scale of each row. The width is a multiple of LANES."""
    (source, spacing), width = as_rows(x), x.shape[-1]
    rows = x.numel() // width
    out, scales = buffers.empty((*x.shape[:-1], width // 4)), buffers.empty((rows,))
    _quantise(threads_for(x), at(source), spacing, rows, width, at(smoothing), at(out), at(scales))
    return out.view(torch.uint8), scales


def narrow_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    row_scales: Tensor,
    scales: Tensor,
    activation: str = "none",
    factor: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Multiply bytes from `quantise` by packed int8 weights. The result is fp32."""
    image, offsets = x.view(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2), _no_offsets(len(scales))
    out = torch.ops.onednn.qconv_pointwise.default(
        image, 1.0, _ZERO_POINT, weight, scales, offsets, None, *_POINTWISE, 1.0, 0, torch.float32, "none", [], ""
    )
    out = out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1).contiguous()
    epilogue, _alive = describe(out, bias, activation, factor, addend)
    _finish(threads_for(out), out.numel() // out.shape[-1], at(row_scales), *epilogue)
    return out  # type: ignore[no-any-return]


@cache
def _no_offsets(width: int) -> Tensor:
    return torch.zeros(width, dtype=torch.int64, device="cpu")


@Kernel
def _quantise(begin: int, end: int, context: int) -> None:
    threads, x, spacing, rows, width, smoothing, out, scales = unpack(context, 0, 8)
    for row in range(rows * begin // threads, rows * end // threads):
        source = x + row * spacing
        top = spoilt = splat(0)
        for c in range(0, width, LANES):
            value = load(source + c) * load(smoothing + c)
            top, spoilt = maximum(absolute(value), top), fma(value, splat(0), spoilt)
        scale = max(lane_max(top), _TINY) / 127
        write(scales + row, scale + lane_sum(spoilt))  # An infinity or a NaN must reach the result.
        inverse = splat(1 / scale)
        for c in range(0, width, LANES):
            value = fma(load(source + c) * load(smoothing + c), inverse, splat(_ZERO_POINT + 0.5))
            store_bytes(out + (row * width + c) // 4, value)


@Kernel
def _finish(begin: int, end: int, context: int) -> None:
    threads, rows, scales = unpack(context, 0, 3)
    epilogue = unpack(context, 3, 10)
    out, width = epilogue[:2]
    for row in range(rows * begin // threads, rows * end // threads):
        target, scale = out + row * width, splat(read(scales + row))
        for c in range(0, width, LANES):
            store(target + c, load(target + c) * scale)
        finish(target, row, 1, 0, width // LANES, epilogue)
