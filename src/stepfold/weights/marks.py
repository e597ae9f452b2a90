"""Mark a storage, so that torch takes the mark off as soon as it hands out a pointer for writing.

Where a storage has a slot for a materializer, a function that torch calls once before a write and then forgets, the
mark is a function that does nothing. An older torch has only copy-on-write, which with no second owner copies nothing
and serves as well. Each kind is tried on scratch tensors first. A storage that gets no mark is hashed at each call.
"""

import ctypes
import logging
import mmap
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from stepfold.base.torch_private import inference_mode, is_copy_on_write, lazy_clone, storage_from_id, storage_id
from stepfold.errors import summarise

# Byte offsets in c10::StorageImpl. The context and its deleter come in the C++ library's own order.
_DATA, _OWNER, _SIZE, _FLAGS, _MATERIALIZER = 16, (24, 32), 48, 56, 64
# A C function that needs no GIL, ignores its argument and has no effect.
_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0


def as_bytes(storage: UntypedStorage) -> Tensor:
    with inference_mode(True):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Marks:
    """No marks at all."""

    def put(self, storage: UntypedStorage) -> bool:
        """Mark a storage, unless its memory can be written without it: an array's, or another process's."""
        return False

    def probe(self, tensor: Tensor) -> Callable[[], bool]:
        """Return a quick test for the mark, valid while the tensor has its present storage."""
        return bool

    def has(self, storage: UntypedStorage) -> bool:
        return self.probe(as_bytes(storage))()

    def remove(self, storage: UntypedStorage) -> None:
        if self.has(storage):
            storage.data_ptr()


class CopyOnWrite(Marks):
    def put(self, storage: UntypedStorage) -> bool:
        if _fields() and ((_parent(storage) is not None and _is_mapped(storage)) or _is_private_array(storage)):
            _adopt(storage)
        try:
            lazy_clone(as_bytes(storage))
        except RuntimeError:  # torch does not own the memory
            return False
        return True

    def probe(self, tensor: Tensor) -> Callable[[], bool]:
        return partial(is_copy_on_write, tensor)


class Materializer(Marks):
    def put(self, storage: UntypedStorage) -> bool:
        fields, flag, slot = _fields(), _check_flag(), _word(storage, _MATERIALIZER)
        if not (fields and flag) or slot.value not in (0, _NOTHING):
            return False
        allocated = _word(storage, fields[0]).value == _word(storage, _DATA).value
        pinned = storage.device.type == "cpu" and storage.resizable() and not storage.is_shared()
        if not (allocated or pinned or _is_mapped(storage) or _is_private_array(storage)):
            return False
        # In this order, an interrupt cannot leave a mark that torch would not look at.
        ctypes.c_bool.from_address(storage_id(storage) + flag).value = True
        slot.value = _NOTHING
        return True

    def probe(self, tensor: Tensor) -> Callable[[], bool]:
        slot = memoryview(_word(tensor.untyped_storage(), _MATERIALIZER)).cast("B").cast("Q")
        return partial(slot.__eq__, memoryview(_NOTHING.to_bytes(8, sys.byteorder)).cast("Q"))

    def has(self, storage: UntypedStorage) -> bool:
        return _word(storage, _MATERIALIZER).value == _NOTHING


@cache
def marks() -> Marks:
    """Return the best kind of mark that works with this torch."""
    log = logging.getLogger("stepfold")
    for kind in (Materializer(), CopyOnWrite()):
        try:
            if _works(kind):
                return kind
            reason = "this torch does not support them"
        except RuntimeError as error:
            reason = summarise(error)
        log.info("%s marks cannot watch the weights: %s", type(kind).__name__, reason)
    log.warning("Writes to weights cannot be watched with torch %s, so each call hashes them all", torch.__version__)
    return Marks()


def _works(kind: Marks) -> bool:
    storage = UntypedStorage(8)
    tensor = as_bytes(storage)
    with inference_mode(True):
        for size in (8, 0, 64):
            if not (kind.put(storage) and len(as_bytes(storage).clone()) and kind.has(storage)):
                return False
            if size != 8:
                storage.resize_(size)
                storage.resize_(8)
            tensor.fill_(size)
            if kind.has(storage) or tensor.tolist() != [size] * 8:
                return False
    return True


@cache
def _check_flag() -> int | None:
    """Find, by reading alone, the flag that makes torch look at the slot. Copy-on-write sets both for a moment."""
    if not _fields():
        return None
    storage, states = UntypedStorage(8), []
    for step in (storage.nbytes, lambda: lazy_clone(as_bytes(storage)), storage.data_ptr):
        step()
        flags = ctypes.string_at(storage_id(storage) + _FLAGS, _MATERIALIZER - _FLAGS)
        states.append((*flags, _word(storage, _MATERIALIZER).value != 0))
    *flags_follow, slot_follows = (history == (0, 1, 0) for history in zip(*states, strict=True))
    return _FLAGS + flags_follow.index(True) if slot_follows and sum(flags_follow) == 1 else None


@cache
def _fields() -> tuple[int, int, int] | None:
    """Return the offsets of the context and its deleter, and the deleter of a slice. None for an unknown layout."""
    whole = UntypedStorage(24)
    piece = whole[8:19]
    if sys.maxsize > 2**32 and (_word(piece, _DATA).value, _word(piece, _SIZE).value) == (piece.data_ptr(), 11):
        for context, deleter in (_OWNER, _OWNER[::-1]):
            if (_word(whole, context).value, _word(piece, context).value) == (whole.data_ptr(), storage_id(whole)):
                return context, deleter, _word(piece, deleter).value
    logging.getLogger("stepfold").info("torch's storages have an unknown layout, so each call hashes mapped weights")
    return None


def _word(storage: UntypedStorage, offset: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(storage_id(storage) + offset)


def _parent(storage: UntypedStorage) -> UntypedStorage | None:
    """Return the storage that this is a slice of, as each tensor of a mapped checkpoint is."""
    fields = _fields()
    if not fields or _word(storage, fields[1]).value != fields[2]:
        return None
    return storage_from_id(_word(storage, fields[0]).value)


def _is_mapped(storage: UntypedStorage) -> bool:
    """Tell whether torch itself has mapped this memory from a file, for this process alone."""
    parent = _parent(storage)
    whole = storage if parent is None else parent
    if whole.device.type != "cpu" or not whole.is_shared():  # It is true of all torch's mappings.
        return False
    if "stepfold_private" not in vars(whole):
        maps, start = Path("/proc/self/maps"), _word(whole, _DATA).value
        if maps.exists():
            rows = (line.split() for line in maps.read_bytes().splitlines())
            spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p"))
            vars(whole)["stepfold_private"] = any(int(low, 16) <= start < int(high, 16) for low, high in spans)
        else:  # Loaders map privately and slice. Shared memory is not sliced.
            return parent is not None
    return bool(vars(whole)["stepfold_private"])


def _is_private_array(storage: UntypedStorage) -> bool:
    """Tell a NumPy array's memory that only torch can write to. GGUF files are read into such arrays, or mapped."""
    if "_comfy_tensor_file_slice" in vars(storage):  # ComfyUI has mapped it from a file, for reading only.
        return bool(_fields())
    signature, (deleter, context) = _array_signature(), _owner(storage)
    if not signature or deleter != signature[0] or tuple(context[3:]) != signature[1:]:
        return False
    array = ctypes.cast(context[1], ctypes.py_object).value
    if array.base is None:
        alone = object()  # How many references a local name accounts for depends on the version of Python.
        others = sys.getrefcount(array) - sys.getrefcount(alone) - 1  # One is the storage's.
        return bool(array.flags.owndata) and not others and not weakref.getweakrefcount(array)
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap) and memoryview(array).readonly


@cache
def _array_signature() -> tuple[int, ...] | None:
    """`from_numpy` keeps its array in a C++ closure. Return the addresses of the code that tell such a closure."""
    storage = torch.from_numpy(array := np.zeros(8)).untyped_storage()
    deleter, context = _owner(storage)
    return (deleter, *context[3:]) if deleter and context[1] == id(array) else None


def _owner(storage: UntypedStorage) -> tuple[int, Any]:
    """Return a storage's deleter and the words of its context, which may be read only if the deleter is known."""
    if not (fields := _fields()) or not (context := _word(storage, fields[0]).value):
        return 0, None
    return _word(storage, fields[1]).value, (ctypes.c_uint64 * 5).from_address(context)


def _adopt(storage: UntypedStorage) -> None:
    """Make a storage look like torch's own memory, as copy-on-write demands. It goes on keeping its owner alive."""
    fields = _fields()
    assert fields
    context, deleter = _word(storage, fields[0]), _word(storage, fields[1])
    let_go = partial(ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(deleter.value), context.value)
    # In this order, an interrupt can at worst leak the mapping.
    deleter.value = _NOTHING
    context.value = _word(storage, _DATA).value
    weakref.finalize(storage, let_go).atexit = False
