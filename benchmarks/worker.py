"""A process for each contender, asleep while another is timed.

Thread pools, compiler settings, memory and crashes then belong to one contender only.
"""

import multiprocessing
import os
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks import machine
from benchmarks.contenders import Contender
from benchmarks.flops import count_flops
from benchmarks.workloads.base import Workload, components


class ContenderError(Exception):
    """A contender raised an error, or its process died."""


@dataclass(frozen=True)
class SetUp:
    seconds: float
    extra_bytes: int
    weight_bytes: int
    details: dict[str, Any]


class Runner:
    """The part that lives in the contender's process."""

    def __init__(self, workload: Workload, contender: Contender) -> None:
        self.workload, self.contender, self.model = workload, contender, workload.build()

    def set_up(self) -> SetUp:
        weights = [weight for module in components(self.model) for weight in module.parameters()]
        for weight in weights:
            weight.detach().sum()  # Memory-mapped weights are not resident until they are read.
        before = machine.resident_bytes()
        work = partial(self.contender.set_up, self.workload, self.model)
        seconds, details = machine.timed(work, self.workload.settings)
        return SetUp(seconds, machine.resident_bytes() - before, sum(weight.nbytes for weight in weights), details)

    def request(self, seed: int) -> tuple[float, np.ndarray]:
        seconds, output = machine.timed(partial(self.workload.request, self.model, seed), self.workload.settings)
        return seconds, output.numpy()

    def flops(self) -> int:
        return count_flops(self.workload, self.model)


class Worker:
    """Calls the methods of a `Runner` in another process."""

    def __init__(self, workload: Workload, contender: Contender) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, workload, contender))
        with patch.dict(os.environ, contender.environment), theirs:
            self.process.start()

    def call(self, method: str, *args: Any) -> Any:
        try:
            self.connection.send((method, args))
            reply = self.connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            raise ContenderError(f"its process died with status {self.process.exitcode}") from error
        if isinstance(reply, ContenderError):
            raise reply
        return reply

    def close(self) -> None:
        self.connection.close()
        self.process.join(timeout=10)
        self.process.kill()
        self.process.join()


def _serve(connection: Connection, workload: Workload, contender: Contender) -> None:
    os.dup2(2, 1)  # Standard output is for the tables.
    runner = None
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            method, args = connection.recv()
            try:
                runner = runner or Runner(workload, contender)
                reply = getattr(runner, method)(*args)
            except Exception as error:
                traceback.print_exc()
                reply = ContenderError(f"{type(error).__name__}: {error}".splitlines()[0])
            connection.send(reply)
