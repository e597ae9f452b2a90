"""`stepfold cache`: list or prune the store."""

import argparse
import math
import os
import time

from tqdm import tqdm

from stepfold.base.store import Entry, Store
from stepfold.cli.output import table
from stepfold.errors import StepfoldError, UsageError

DEFAULT_DAYS = 30
_DAY_SECONDS = 86_400


def run(arguments: argparse.Namespace) -> None:
    store = Store(arguments.cache_dir)
    if store.directory.is_file():
        raise UsageError(f"{store.directory} is a file; give the store's folder with --cache-dir")
    if arguments.all and (arguments.older_than is not None or arguments.max_gb is not None):
        raise UsageError("--all leaves nothing for --older-than or --max-gb to keep; give one or the other")
    days, gigabytes = arguments.older_than, 0 if arguments.all else arguments.max_gb
    if arguments.action == "prune":
        _prune(store, DEFAULT_DAYS if days is None and gigabytes is None else days, gigabytes)
    elif days is not None or gigabytes is not None:
        raise UsageError("--older-than, --max-gb and --all belong to `stepfold cache prune`")
    elif entries := store.entries():
        rows = [(item.key[:12], _label(store, item), _size(item.size), _date(item.used)) for item in entries]
        print(table([("key", "holds", "size", "last used"), *rows], "<<><"))
    print(describe(store))


def describe(store: Store) -> str:
    return f"{store.directory}: {_total(store.entries())} of {_size(store.limit)}"


def _prune(store: Store, days: float | None, gigabytes: float | None) -> None:
    before = store.entries()
    limit = store.limit if gigabytes is None else gigabytes * 1e9
    store.prune(limit, math.inf if days is None else days * _DAY_SECONDS)
    for entry in store.entries():
        if store.peek(entry.key) is None:
            store.remove(entry.key)
    after = store.entries()
    kept = {entry.key for entry in after}
    print(f"Removed {_total([entry for entry in before if entry.key not in kept])}")
    if after and not os.access(store.directory, os.W_OK):
        raise StepfoldError(f"cannot remove files from {store.directory}; check its permissions")


def _label(store: Store, entry: Entry) -> str:
    found = store.peek(entry.key)
    return found[0] if found else "nothing readable"


def _total(entries: list[Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {_size(sum(item.size for item in entries))}"


def _size(size: int) -> str:
    return tqdm.format_sizeof(size, "B")


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
