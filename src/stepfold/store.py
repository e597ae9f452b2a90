"""Graphs and built engines on disk, by key. Anything may go missing at any time, at the cost of a rebuild.

An entry is one file: a 16-byte digest, then the content. It is written under a temporary name and renamed, so
processes need no lock.
"""

import contextlib
import json
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from stepfold.errors import UsageError

logger = logging.getLogger("stepfold")

DEFAULT_LIMIT_GB = 10.0
_ENTRY, _PARTIAL = ".stepfold", ".stepfold-partial"
_DIGEST_BYTES = 16
_ABANDONED_SECONDS = 3600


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
        path = self.directory / (key + _ENTRY)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction goes by this time.
        content = data[_DIGEST_BYTES:]
        return content if xxhash.xxh3_128_digest(content) == data[:_DIGEST_BYTES] else None

    def put(self, key: str, content: bytes) -> None:
        partial = None
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(_PARTIAL, dir=self.directory)
            with open(handle, "wb") as file:
                file.write(xxhash.xxh3_128_digest(content) + content)
            os.replace(partial, self.directory / (key + _ENTRY))
            self._evict()
        except OSError as error:
            logger.info("cannot write to %s, so the next process will build again: %s", self.directory, error)
            if partial:
                _remove(Path(partial))

    def get_json(self, key: str) -> Any:
        content = self.get(key)
        return None if content is None else json.loads(content)

    def put_json(self, key: str, value: Any) -> None:
        self.put(key, json.dumps(value, separators=(",", ":")).encode())

    def _evict(self) -> None:
        """Remove the least recently used entries beyond the limit, and what killed processes left behind."""
        entries = []
        for path in self.directory.glob(f"*{_ENTRY}*"):
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
                status = path.stat()
                if path.suffix == _ENTRY:
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == _PARTIAL and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    _remove(path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if total + size > self.limit:
                _remove(path)
            else:
                total += size


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
