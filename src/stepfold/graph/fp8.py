"""Graph operations for linear layers in fp8, on torch's scaled product."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max


def fp8_scale(values: Tensor) -> Tensor:
    return values.abs().amax().float().clamp_min(1e-12) / _LARGEST


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    return (values.float() / scale).clamp(-_LARGEST, _LARGEST).to(FP8).contiguous()


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor, scale: Tensor, dtype: torch.dtype
) -> Tensor:
    inside = None if dtype is torch.float32 else bias  # The product takes a bias only in the half types.
    out = torch._scaled_mm(x.reshape(-1, x.shape[-1]), weight.t(), x_scale, scale, inside, out_dtype=dtype)
    return (out if bias is inside else out + bias).reshape(*x.shape[:-1], -1)  # type: ignore[operator]
