"""Tell, without looking at them, that thousands of dicts have not been edited.

CPython calls a watcher before each edit of a watched dict. The one here writes the dict's address in a ring. It is
machine code, since it can be called while an exception is in flight or the interpreter is shutting down.
"""

import ctypes
import logging
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

RING = 4096
# The count of all edits so far, and then the ring.
_log = (ctypes.c_uint64 * (1 + RING))()
_WATCHER = f"""
define i32 @note(i32 %event, ptr %dict, ptr %key, ptr %value) {{
  %log = inttoptr i64 {ctypes.addressof(_log)} to ptr
  %count = load i64, ptr %log
  %place = urem i64 %count, {RING}
  %ring = getelementptr i64, ptr %log, i64 1
  %slot = getelementptr i64, ptr %ring, i64 %place
  %address = ptrtoint ptr %dict to i64
  store i64 %address, ptr %slot
  %next = add i64 %count, 1
  store i64 %next, ptr %log
  ret i32 0
}}
"""


class Edits:
    """Watches some dicts, which the caller keeps alive."""

    def __init__(self, tables: Sequence[dict[Any, Any]]) -> None:
        self._watch, self._addresses = _watcher(), frozenset(map(id, tables))
        for table in tables if self._watch else ():
            self._watch(table)  # type: ignore[misc]
        self._cleared = _log[0]

    def are_undone(self, unchanged: Callable[[int], bool]) -> bool:
        """Tell whether the dicts are as they were. `unchanged` compares one, by its id, if it may have been edited."""
        start, stop = self._cleared, _log[0]
        if self._watch and start == stop:
            return True
        first, count = 1 + start % RING, min(stop - start, RING)
        edited = _log[first : first + count] + _log[1 : max(1, first + count - RING)]
        known = self._watch and _log[0] - start <= RING
        if not all(map(unchanged, self._addresses.intersection(edited) if known else self._addresses)):
            return False
        self._cleared = stop
        return True


@cache
def _watcher() -> Callable[[dict[Any, Any]], object] | None:
    """Return the function that starts watching a dict, or None if every test has to compare them all."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Only the GIL keeps the ring in order.
        return None
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_WATCHER, llvm.create_context()), target)
    engine.finalize_object()
    address = engine.get_function_address("note")
    engine.detach()  # The code and the ring must outlive every dict.
    _python("Py_IncRef", None, ctypes.py_object)((engine, _log))
    try:
        number = _python("PyDict_AddWatcher", ctypes.c_int, ctypes.c_void_p)(address)
    except RuntimeError as error:
        logging.getLogger("stepfold").info("Dicts cannot be watched, so each call compares them: %s", error)
        return None
    return partial(_python("PyDict_Watch", ctypes.c_int, ctypes.c_int, ctypes.py_object), number)


def _python(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))
