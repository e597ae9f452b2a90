"""An engine that records itself once it has been called a few times."""

import logging
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.base import Engine, Job, bind_constants
from stepfold.backends.cpu import spots
from stepfold.backends.cpu.replay import PLAIN_CALLS
from stepfold.backends.cpu.replay.tape import Tape
from stepfold.base.torch_private import storage_address
from stepfold.graph.function import Function, with_callees


class Replayed:
    """An engine. While one thread replays it, others run the plain one."""

    def __init__(self, plain: Engine, function: Function, job: Job) -> None:
        """`plain` runs `function` on the job's constants."""
        self._plain, self._constants = plain, list(job.constants.values())
        self._function, self._bind = function, partial(bind_constants, graph=job.graph, constants=job.constants)
        self._lock, self._calls = threading.Lock(), 0
        self._tape: Tape | None = None
        self._conditions: Any = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if spots.are_wanted() or not self._lock.acquire(blocking=False):
            return self._plain(*inputs)
        try:
            # A weight can move and keep its values, as in `share_memory_`.
            conditions = torch.get_num_threads(), *map(storage_address, self._constants)
            if conditions != self._conditions:
                self._conditions, self._tape, self._calls = conditions, None, 0
            if self._tape and self._tape.is_checked:
                return self._tape.replay(inputs) or self._plain(*inputs)
            results = self._prepare(inputs)
            self._calls += 1
            return results
        finally:
            self._lock.release()

    def _prepare(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """One call records, and the next compares the replay with the plain engine, bit for bit."""
        if self._calls == PLAIN_CALLS:
            tape = Tape()
            results = tape.record(self._bind(with_callees(self._function, tape.callee)), inputs)
            self._tape = tape if tape.is_whole else None
            return results
        results = self._plain(*inputs)
        if self._tape and not self._tape.check(inputs, results):
            logging.getLogger("stepfold").warning("A replay differs from its engine, which goes on without it.")
            self._tape = None
        return results
