"""Make a kernel from text, and start one."""

import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
from torch import Tensor

from stepfold.backends.cuda.kernels import functions
from stepfold.base.tensors import address, text_digest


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


@cache
def define(title: str, parameters: tuple[str, ...], lines: tuple[str, ...], unspecialised: tuple[str, ...] = ()) -> Any:
    """Return a Triton function with these lines, which may call what `functions` has."""
    name = f"{title}_{text_digest(lines)[:12]}"
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"
    # Triton reads a kernel's source through `inspect`.
    linecache.cache[f"<{name}>"] = len(source), None, source.splitlines(True), f"<{name}>"
    scope = dict(vars(functions))
    exec(compile(source, f"<{name}>", "exec"), scope)
    return triton.jit(scope[name], do_not_specialize=unspecialised)


def by_rows[F: Callable[..., Tensor]](function: F) -> F:
    """Mark a graph operation that treats each row of its first argument alone, and takes any number of them."""
    function.by_rows = True  # type: ignore[attr-defined]
    return function


def aligned(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor whose rows start at multiples of 16 bytes, given that their length is one."""
    fits = tensor.stride(-1) == 1 and all(step and step % 8 == 0 for step in tensor.stride()[:-1])
    return tensor if fits and address(tensor) % 16 == 0 else tensor.new_empty(tensor.shape).copy_(tensor)
