"""Repeat a call of an ONNX file on the CPU, on new tensors of the same shapes, with the least work around the run.

A run empties the processor's caches, so each function that is first reached afterwards costs microseconds. Hence one
guard for all the inputs, a closure in place of attributes, and the runtime's compiled classes without their wrappers.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.onnx_file import TYPE_NUMBERS
from stepfold.backends.ort.bindings import library
from stepfold.backends.ports import Shortcut
from stepfold.base.machine import fork_safe_lock
from stepfold.base.torch_private import from_dlpack, tensor_guard
from stepfold.errors import summarise

# Results of known shape, up to this size, are allocated this many calls at a time.
_SMALL_BYTES, _STOCK = 256 * 2**10, 16


def make_shortcut(session: Any, feeds: Mapping[str, Tensor], results: Sequence[Tensor]) -> Shortcut | None:
    """`results` are what `feeds` have just given. Return None if either cannot be bound by address."""
    names = [item.name for item in session.get_outputs()]
    dense = all(type(x) is Tensor and x.numel() and x.is_contiguous() and not x.is_neg() for x in feeds.values())
    # A result that is also an input would be the caller's own tensor. Booleans may come back as bytes.
    if not dense or len({*names} - feeds.keys()) < len(names) or any(x.dtype is torch.bool for x in results):
        return None
    devices = library().capi._pybind_state.OrtDevice
    cpu, binding = devices(devices.cpu(), devices.default_memory(), 0), session.io_binding()._iobinding
    run, bind_input, bind_output = session._sess.run_with_iobinding, binding.bind_input, binding.bind_output
    get_outputs, to_torch = binding.get_outputs, from_dlpack
    matches, address, lock = tensor_guard(feeds.values()), Tensor.data_ptr, fork_safe_lock(awaited=True)
    inputs = [(name, cpu, TYPE_NUMBERS[x.dtype], tuple(x.shape)) for name, x in feeds.items()]
    outputs = [(name, cpu, TYPE_NUMBERS[x.dtype], tuple(x.shape)) for name, x in zip(names, results, strict=True)]
    kinds = [(x.shape, x.dtype) for x in results]
    bound = [0] * len(inputs)
    stock: list[tuple[list[Tensor], list[tuple[Any, ...]]]] = []
    sized = sum(x.nbytes for x in results) <= _SMALL_BYTES and all(map(Tensor.numel, results)) and _is_sized(session)

    def restock() -> None:
        for _ in range(_STOCK):
            blank = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in kinds]
            stock.append((blank, [(*output, address(x)) for output, x in zip(outputs, blank, strict=True)]))

    def shortcut(tensors: Sequence[Any]) -> list[Tensor] | None:
        nonlocal sized
        if len(tensors) != len(bound) or not matches(*tensors) or not lock.acquire(False):
            return None
        try:
            for i, place in enumerate(map(address, tensors)):
                if place != bound[i]:
                    bound[i] = 0  # An interrupt must not leave the former address on record.
                    bind_input(*inputs[i], place)
                    bound[i] = place
            if not sized:
                for name in names:
                    bind_output(name, cpu)
                run(binding, None)
                return get_outputs().to_dlpacks(to_torch)
            if not stock:
                restock()
            blank, places = stock.pop()
            for output in places:
                bind_output(*output)
            run(binding, None)
            return blank
        except Exception as error:  # A result's shape is not as the file declares, or the full path names the fault.
            logging.getLogger("stepfold").info("A repeated call of a file takes the full path: %s", summarise(error))
            sized = False
            return None
        finally:
            lock.release()

    return shortcut


def _is_sized(session: Any) -> bool:
    """Tell whether the file declares that its inputs' sizes decide its outputs'."""
    known = {size for item in session.get_inputs() for size in item.shape} - {None}
    return all(isinstance(size, int) or size in known for item in session.get_outputs() for size in item.shape)
