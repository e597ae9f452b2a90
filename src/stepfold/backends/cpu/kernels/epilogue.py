"""Describe a kernel's result, and the elementwise operands that go into it, as `product.finish` wants them."""

from torch import Tensor

from stepfold.backends.cpu.kernels.launch import at
from stepfold.backends.cpu.kernels.product import ACTIVATIONS


def as_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Return a tensor whose rows are dense and evenly spaced, and their spacing. It is a copy only if need be."""
    if tensor.is_contiguous():
        return tensor, tensor.shape[-1]
    rows = tensor.reshape(-1, tensor.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)


def describe(
    out: Tensor, bias: Tensor | None, activation: str, factor: Tensor | None, addend: Tensor | None
) -> tuple[list[int], list[Tensor]]:
    """Return the arguments, and the tensors that must stay alive during the launch. `out` is contiguous."""
    arguments, alive = [at(out), out.shape[-1], at(bias), ACTIVATIONS.index(activation)], []
    for operand in (factor, addend):
        if operand is None:
            arguments += (0, 0, 1)
        else:
            rows, spacing = as_rows(operand)
            arguments += (at(rows), spacing, out.numel() // operand.numel())
            alive.append(rows)
    return arguments, alive
