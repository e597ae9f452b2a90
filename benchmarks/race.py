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
    device_bytes: int | None = None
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
            _require_eager(workload, entries[0])
        _run_heat(lineup, rounds)
    finally:
        _dismiss(lineup)
    return entries, flops


def race_together(
    workloads: list[Workload], lineups: list[list[Contender]], rounds: int, patience: float
) -> Iterator[tuple[list[Entry], int]]:
    """Set every contender up at once, giving up on any that takes over `patience` seconds. Then race each workload."""
    deadline = time.monotonic() + patience
    fields = [[(Entry(item), Worker(w, item)) for item in lineup] for w, lineup in zip(workloads, lineups, strict=True)]
    everyone = [pair for lineup in fields for pair in lineup]
    try:
        for _, worker in everyone:
            worker.ask("set_up")
        for lineup in fields:
            lineup[0][1].ask("flops")
        for entry, worker in everyone:
            with _attempt(entry, worker):
                entry.set_up = worker.answer(max(0, deadline - time.monotonic()))
        flops = []
        for workload, ((eager, worker), *_) in zip(workloads, fields, strict=True):
            _require_eager(workload, eager)
            flops.append(worker.answer())
        for lineup, count in zip(fields, flops, strict=True):
            _run_heat(lineup, rounds)
            yield [entry for entry, _ in lineup], count
    finally:
        _dismiss(everyone)


def _require_eager(workload: Workload, eager: Entry) -> None:
    if eager.failure:
        raise ContenderError(f"{workload.name} does not run in eager: {eager.failure}")


def _has_room(eager: Entry) -> bool:
    """Allow for a model, the copy that an export makes, the runtime's own copy, and activations."""
    return eager.set_up is None or psutil.virtual_memory().available > 3 * eager.set_up.weight_bytes + 2 * GIB


def _run_heat(lineup: list[tuple[Entry, Worker]], rounds: int) -> None:
    for entry, worker in lineup:
        if worker.workload.settings.on_cuda and not entry.failure:
            with _attempt(entry, worker):
                entry.device_bytes = worker.call("device_bytes", FIRST_SEED - 1)
    for index in range(rounds):
        first = index % len(lineup)  # Nobody always goes first.
        for entry, worker in lineup[first:] + lineup[:first]:
            if entry.failure:
                continue
            time.sleep(0 if worker.workload.settings.on_cuda else PAUSE)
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
    for _, worker in lineup:
        worker.connection.close()
    while lineup:
        lineup.pop()[1].close()


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
