"""Graphs and built engines on disk, by key. Anything may go missing at any time, at the cost of a rebuild.

An entry is one file: a 16-byte digest, a line that says what it holds, then the content. It is written under a
temporary name and renamed, so processes need no lock.
"""

import contextlib
import json
import logging
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import xxhash

from stepfold.errors import UsageError

logger = logging.getLogger("stepfold")

DEFAULT_LIMIT_GB = 10.0
_ENTRY, _PARTIAL = ".stepfold", ".stepfold-partial"
_DIGEST_BYTES = 16
_LAYOUT = 1  # Seeds the digest, so that a file laid out in another way reads as damaged.
_ABANDONED_SECONDS = 3600


class Entry(NamedTuple):
    used: float  # when it was last read or written, in seconds since the epoch
    size: int
    key: str


class Store:
    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        chosen = directory or os.environ.get("STEPFOLD_CACHE") or platformdirs.user_cache_dir("stepfold")
        self.directory = Path(chosen).expanduser().absolute()
        limit = os.environ.get("STEPFOLD_CACHE_GB") or DEFAULT_LIMIT_GB
        try:
            self.limit = int(float(limit) * 1e9)
        except (ValueError, OverflowError):
            raise UsageError(f"STEPFOLD_CACHE_GB is {limit!r}; set it to a number of gigabytes, such as 10") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.directory)

    def get(self, key: str) -> bytes | None:
        if not (found := self.peek(key)):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))  # Eviction goes by this time.
        return found[1]

    def peek(self, key: str) -> tuple[str, bytes] | None:
        """Return a sound entry's label and content, without counting that as a use."""
        try:
            data = self._path(key).read_bytes()
        except OSError:
            return None
        digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if xxhash.xxh3_128_digest(body, _LAYOUT) != digest:
            return None
        label, _, content = body.partition(b"\n")
        return label.decode(), content

    def put(self, key: str, content: bytes, label: str = "engine") -> None:
        partial, body = None, f"{' '.join(label.split())}\n".encode() + content
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(_PARTIAL, dir=self.directory)
            with open(handle, "wb") as file:
                file.writelines([xxhash.xxh3_128_digest(body, _LAYOUT), body])
            os.replace(partial, self._path(key))
            self.prune(self.limit)
        except OSError as error:
            logger.info("cannot write to %s, so the next process will build again: %s", self.directory, error)
            if partial:
                _remove(Path(partial))

    def get_json(self, key: str) -> Any:
        content = self.get(key)
        return None if content is None else json.loads(content)

    def put_json(self, key: str, value: Any, label: str = "choice") -> None:
        self.put(key, json.dumps(value, separators=(",", ":")).encode(), label)

    def remove(self, key: str) -> None:
        _remove(self._path(key))

    def entries(self) -> list[Entry]:
        """Return what is stored, the most recently used first."""
        return self._files(_ENTRY)

    def prune(self, limit: float, unused_seconds: float = math.inf) -> None:
        """Remove the least recently used entries beyond `limit` bytes, old ones, and what killed processes left."""
        now, total = time.time(), 0
        for partial in self._files(_PARTIAL):
            if now - partial.used > _ABANDONED_SECONDS:
                _remove(self.directory / (partial.key + _PARTIAL))
        for entry in self.entries():
            if total + entry.size > limit or now - entry.used > unused_seconds:
                self.remove(entry.key)
            else:
                total += entry.size

    def _path(self, key: str) -> Path:
        return self.directory / (key + _ENTRY)

    def _files(self, suffix: str) -> list[Entry]:
        found = []
        for path in self.directory.glob(f"*{suffix}"):
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
                status = path.stat()
                found.append(Entry(status.st_mtime, status.st_size, path.stem))
        return sorted(found, reverse=True)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
