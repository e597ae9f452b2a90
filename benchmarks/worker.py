"""A process for each contender, asleep while another is timed.

Thread pools, compiler settings, memory and crashes then belong to one contender only.
"""

import multiprocessing
import os
import resource
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch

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
            weight.detach().as_subclass(
                torch.Tensor
            ).sum()  # Memory-mapped weights are not resident until they are read.
        before = machine.resident_bytes()
        work = partial(self.contender.set_up, self.workload, self.model)
        seconds, details = machine.timed(work, self.workload.settings)
        return SetUp(seconds, machine.resident_bytes() - before, sum(weight.nbytes for weight in weights), details)

    def request(self, seed: int) -> tuple[float, np.ndarray]:
        seconds, output = machine.timed(partial(self.workload.request, self.model, seed), self.workload.settings)
        return seconds, output.numpy()

    def change(self, change: dict[str, int]) -> None:
        self.workload.change(self.model, **change)

    def peak_bytes(self) -> int:
        """Return the most memory that the process has held, on the GPU if it uses one."""
        if self.workload.settings.on_cuda:
            return torch.cuda.max_memory_reserved(self.workload.settings.device)
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def device_bytes(self, seed: int) -> int:
        """Return the most GPU memory that torch holds during a request, weights and graph pools included."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.workload.settings.device)
        self.workload.request(self.model, seed)
        return torch.cuda.max_memory_reserved(self.workload.settings.device)

    def flops(self) -> int:
        return count_flops(self.workload, self.model)


class Worker:
    """Calls the methods of a `Runner` in another process."""

    def __init__(self, workload: Workload, contender: Contender) -> None:
        # Imported late, since a contender's process may take stepfold from another checkout.
        from stepfold.cli import cap_hub_timeout

        cap_hub_timeout()
        self.workload = workload
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, workload, contender))
        with patch.dict(os.environ, contender.environment), theirs:
            self.process.start()

    def call(self, method: str, *args: Any) -> Any:
        self.ask(method, *args)
        return self.answer()

    def ask(self, method: str, *args: Any) -> None:
        with suppress(OSError):  # `answer` reports a process that has died.
            self.connection.send((method, args))

    def answer(self, patience: float | None = None) -> Any:
        """Wait for the reply to the earliest question that is still open."""
        try:
            if not self.connection.poll(patience):
                self.kill()
                raise ContenderError("it was not ready in time")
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
        self.kill()

    def kill(self) -> None:
        """End the process, and the compilers that it has started."""
        if self.process.is_alive():
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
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
