"""Choose between kernels by timing them."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from stepfold.base.machine import describe
from stepfold.base.store import Store
from stepfold.base.tensors import text_digest
from stepfold.errors import summarise

# A later candidate must win by more than timing noise.
_MARGIN = 0.98
# Relative L2 between two right answers in bf16.
_TOLERANCE = 2e-2
_store: ContextVar[Store | None] = ContextVar("store", default=None)
_winners: dict[object, str] = {}


@contextlib.contextmanager
def remembering(store: Store) -> Iterator[None]:
    """Keep the choices made meanwhile in a store, so that another process need not compile the losers."""
    token = _store.set(store)
    try:
        yield
    finally:
        _store.reset(token)


def fastest(problem: tuple[Any, ...], device: torch.device, candidates: Mapping[str, Callable[[], Tensor]]) -> Tensor:
    """Run whichever candidate is fastest on this kind of problem."""
    identity = problem, device, tuple(candidates)
    if identity not in _winners:
        store = _store.get()
        key = text_digest("kernel", problem, describe(device), torch.__version__, *candidates)
        winner = store and store.get_json(key)
        if not winner:
            winner = _race(candidates)
            if store:
                store.put_json(key, winner)
        _winners[identity] = winner
    return candidates[_winners[identity]]()


def _race(candidates: Mapping[str, Callable[[], Tensor]]) -> str:
    times, expected = {}, None
    for name, run in candidates.items():
        # A tile may not fit this GPU's shared memory, a library may lack the shape, and a compiler may be wrong.
        try:
            result = run().float()
            expected = result if expected is None else expected
            if torch.dist(result, expected) <= _TOLERANCE * expected.norm():
                times[name] = math.inf
                continue
            reason = "its result differs from the first kernel's"
        except Exception as error:
            reason = summarise(error)
        logging.getLogger("stepfold").info("The kernel %s is left out: %s", name, reason)
    for _ in range(4):
        for name in times:
            times[name] = min(times[name], _milliseconds(candidates[name]))
    ranked = {name: time / _MARGIN**i for i, (name, time) in enumerate(times.items())}
    return min(ranked, key=ranked.__getitem__, default=next(iter(candidates)))


def _milliseconds(run: Callable[[], Tensor]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(2_000_000)  # The host gets ahead, as it will be under a CUDA graph.
    start.record()
    for _ in range(4):
        run()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop))
