"""Identify the code that a stage runs, and the outside names that it reads."""

import dis
import sys
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType

from stepfold.base.tensors import text_digest


@cache
def source_digest(module_name: str) -> str:
    """Identify a Python module by its file and by the version of its package."""
    package = sys.modules.get(module_name.partition(".")[0])
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    # A script changes for many reasons that have nothing to do with its models. Their own code is digested anyway.
    text = path.read_bytes() if module_name != "__main__" and path.is_file() else b""
    return text_digest(getattr(package, "__version__", None), text)


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    constants = [
        code_digest(item)
        if isinstance(item, CodeType)
        else sorted(map(repr, item))
        if type(item) is frozenset
        else item
        for item in code.co_consts
    ]
    return text_digest(code.co_code, code.co_names, constants)


@lru_cache(maxsize=4096)
def names_used(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the globals that the code only reads, and every name that it assigns to."""
    instructions = list(dis.get_instructions(code))
    written = frozenset(i.argval for i in instructions if i.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"))
    return tuple(sorted({i.argval for i in instructions if i.opname == "LOAD_GLOBAL"} - written)), written
