"""Write files without replacing any, and print notes and tables."""

import contextlib
import itertools
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stepfold.errors import StepfoldError, UsageError


def prepare_folder(folder: Path, option: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"cannot write to the folder {folder} ({error.strerror}); choose another with {option}"
        ) from error


def write_new(path: Path, content: bytes) -> Path:
    """Write a whole file, under `path` or, if that is taken, with a suffix from -2 up. Return where it went."""
    partial = path.with_name(f".stepfold-{secrets.token_hex(8)}.partial")
    stem, copies = path.stem, itertools.count(2)
    try:
        partial.write_bytes(content)
        while True:
            try:
                path.touch(exist_ok=False)  # Claims the name, against other processes too.
            except FileExistsError:
                path = path.with_stem(f"{stem}-{next(copies)}")
            else:
                os.replace(partial, path)
                return path
    except OSError as error:
        raise StepfoldError(f"cannot write {path} ({error.strerror}); make room, or choose another folder") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def table(rows: Sequence[Sequence[object]], alignment: str) -> str:
    """Lay out rows in columns. `alignment` has a < or a > for each."""
    cells = [list(map(str, row)) for row in rows]
    layout = "  ".join(f"{{:{side}{max(len(row[i]) for row in cells)}}}" for i, side in enumerate(alignment))
    return "\n".join(layout.format(*row).rstrip() for row in cells)


def say(note: str) -> None:
    print(f"stepfold: {note}", file=sys.stderr, flush=True)
