"""Copy a small tensor of any type and layout. It is for replays, where a call of torch's costs more than the copy."""

from typing import Any

from numba import types
from numba.core import cgutils
from torch import Tensor

from stepfold.backends.cpu.kernels.launch import Kernel, Launch, unpack
from stepfold.backends.cpu.kernels.simd import Emitter, instruction
from stepfold.base.tensors import address

_AXES = 4
# Beyond so many separate runs of bytes, torch's copy is the faster.
_MAX_RUNS = 2048


def prepare(target: Tensor, source: Tensor) -> Launch | None:
    """Return a launch that copies, if the kernel suits these tensors. They must not overlap."""
    if (target.dtype, target.shape) != (source.dtype, source.shape) or target.is_complex() or source.is_neg():
        return None
    run, runs, axes = target.itemsize, 1, list[tuple[int, int, int]]()
    for to, along, size in sorted(zip(target.stride(), source.stride(), target.shape, strict=True)):
        to, along = to * target.itemsize, along * target.itemsize
        if size == 1 or to == along == run:
            run *= size
        elif axes and (to, along) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1], runs = (axes[-1][0] * size, *axes[-1][1:]), runs * size
        else:
            axes, runs = [*axes, (size, to, along)], runs * size
    if len(axes) > _AXES or runs > _MAX_RUNS:
        return None
    axes += [(1, 0, 0)] * (_AXES - len(axes))
    return _copy.prepare(1, address(target), address(source), run, *(number for axis in axes for number in axis))


@instruction(types.void, types.int64, types.int64, types.int64)
def _move(emit: Emitter, target: Any, source: Any, count: Any) -> None:
    pointers = (emit.builder.inttoptr(item, cgutils.voidptr_t) for item in (target, source))
    cgutils.raw_memmove(emit.builder, *pointers, count, 1)


@Kernel
def _copy(begin: int, end: int, context: int) -> None:
    _, target, source, run = unpack(context, 0, 4)
    a, b, c, d = unpack(context, 4, 3), unpack(context, 7, 3), unpack(context, 10, 3), unpack(context, 13, 3)
    for i in range(d[0]):
        for j in range(c[0]):
            for k in range(b[0]):
                to, start = target + i * d[1] + j * c[1] + k * b[1], source + i * d[2] + j * c[2] + k * b[2]
                for m in range(a[0]):
                    _move(to + m * a[1], start + m * a[2], run)
