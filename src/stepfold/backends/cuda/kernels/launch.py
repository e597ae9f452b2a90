"""Start a kernel."""

from typing import Any

from torch import Tensor

from stepfold.base.tensors import address


class _Pointer:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.dtype = tensor, tensor.dtype

    def data_ptr(self) -> int:
        return address(self._tensor)


def pointer(value: Any) -> Any:
    """Wrap a tensor for Triton. Its own `data_ptr` would count as a write to a weight."""
    return _Pointer(value) if isinstance(value, Tensor) and value.is_cuda else value


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
    kernel[grid](*map(pointer, args), **settings)


def aligned(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor whose rows start at multiples of 16 bytes, given that their length is one."""
    fits = tensor.stride(-1) == 1 and all(step and step % 8 == 0 for step in tensor.stride()[:-1])
    return tensor if fits and address(tensor) % 16 == 0 else tensor.new_empty(tensor.shape).copy_(tensor)
