"""Interleaved rounds of whole requests."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import psutil

from benchmarks.contenders import Contender
from benchmarks.machine import GIB
from benchmarks.worker import ContenderError, SetUp, Worker
from benchmarks.workloads import Workload

FIRST_SEED = 1_000_000  # beyond any that a warm-up uses
PAUSE = 0.25  # seconds for the previous contender's threads to stop spinning


@dataclass
class Entry:
    """One contender's measurements, with a time and an output for each round."""

    contender: Contender
    heat: int = 1
    set_up: SetUp | None = None
    seconds: list[float] = field(default_factory=list)
    outputs: list[np.ndarray] = field(default_factory=list)
    failure: str | None = None


def race(workload: Workload, contenders: list[Contender], rounds: int) -> tuple[list[Entry], int]:
    """Return an entry for each contender, and the FLOPs of a request. The first contender must be eager.

    Contenders that do not fit in memory together run in successive heats, on the same seeds.
    """
    entries = [Entry(contender) for contender in contenders]
    lineup: list[tuple[Entry, Worker]] = []
    heat, flops = 1, 0
    try:
        for entry in entries:
            if lineup and not _has_room(entries[0]):
                _run_heat(lineup, rounds)
                _dismiss(lineup)
                heat += 1
            _log(f"{workload.name}: setting up {entry.contender.name}")
            entry.heat, worker = heat, Worker(workload, entry.contender)
            lineup.append((entry, worker))
            with _attempt(entry, worker):
                entry.set_up = worker.call("set_up")
                flops = flops or worker.call("flops")
            if entries[0].failure:
                raise ContenderError(f"{workload.name} does not run in eager: {entries[0].failure}")
        _run_heat(lineup, rounds)
    finally:
        _dismiss(lineup)
    return entries, flops


def _has_room(eager: Entry) -> bool:
    """Allow for a model, the copy that an export makes, the runtime's own copy, and activations."""
    return eager.set_up is None or psutil.virtual_memory().available > 3 * eager.set_up.weight_bytes + 2 * GIB


def _run_heat(lineup: list[tuple[Entry, Worker]], rounds: int) -> None:
    for index in range(rounds):
        first = index % len(lineup)  # Nobody always goes first.
        for entry, worker in lineup[first:] + lineup[:first]:
            if entry.failure:
                continue
            time.sleep(PAUSE)
            with _attempt(entry, worker):
                seconds, output = worker.call("request", FIRST_SEED + index)
                entry.seconds.append(seconds)
                entry.outputs.append(output)
                _log(f"round {index + 1}/{rounds}: {entry.contender.name} {1000 * seconds:.0f} ms")


@contextmanager
def _attempt(entry: Entry, worker: Worker) -> Iterator[None]:
    """Take a contender that fails out of the race, and keep the reason."""
    try:
        yield
    except ContenderError as error:
        entry.failure = str(error)
        worker.close()


def _dismiss(lineup: list[tuple[Entry, Worker]]) -> None:
    while lineup:
        lineup.pop()[1].close()


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
