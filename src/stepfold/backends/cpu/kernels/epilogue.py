"""Describe a kernel's result, and the elementwise operands that go into it, as `product.finish` wants them."""

import torch
from torch import Tensor

from stepfold.backends.cpu.kernels.launch import at
from stepfold.backends.cpu.kernels.product import ACTIVATIONS, AS_PAIRS
from stepfold.base.tensors import address


def aligned(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor that `at` can address. A weight in a mapped file may start between two floats."""
    return tensor.clone(memory_format=torch.contiguous_format) if address(tensor) % 4 else tensor.contiguous()


def as_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Return a tensor whose rows are dense and evenly spaced, and their spacing. It is a copy only if need be."""
    if not tensor.is_contiguous():
        rows = tensor.reshape(-1, tensor.shape[-1])
        if rows.stride(1) == 1 and not (address(rows) | rows.stride(0) * rows.itemsize) % 4:
            return rows, rows.stride(0)
        tensor = rows
    return aligned(tensor), tensor.shape[-1]


def describe(
    out: Tensor, bias: Tensor | None, activation: str, factor: Tensor | None, addend: Tensor | None
) -> tuple[list[int], list[Tensor]]:
    """Return the arguments, and the tensors that must stay alive during the launch. `out` is contiguous."""
    code = ACTIVATIONS.index(activation) + AS_PAIRS * (out.dtype is torch.bfloat16)
    arguments, alive = [at(out), out.shape[-1], at(bias), code], []
    for operand in (factor, addend):
        if operand is None:
            arguments += (0, 0, 1)
        else:
            rows, spacing = as_rows(operand)
            arguments += (at(rows), spacing, out.numel() // operand.numel())
            alive.append(rows)
    return arguments, alive
