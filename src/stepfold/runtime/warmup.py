"""Run requests until no stage has anything left to build or choose, then check a whole one."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from stepfold.backends.cpu.replay import PLAIN_CALLS
from stepfold.base import background
from stepfold.base.accuracy import numbers_in, psnr, relative_error
from stepfold.errors import UsageError
from stepfold.runtime import trials
from stepfold.runtime.stage import Stage

MAX_REQUESTS = 10
# The ranks of torch.distributed may share each request, so how many they make must depend on nothing that they find.
_REQUESTS_AMONG_RANKS = 4
# Whoever warms a model up is taken to run it this many times more, off and on a GPU. A trial must pay within them.
EXPECTED_REQUESTS = {False: 200, True: 5000}
# Errors add up over a loop. Beyond this many times a step's limit, some step has gone wrong.
_DRIFT = 10

Stages = Callable[[], list[Stage]]


def warm_up(stages: Stages, run: Callable[[int], Any]) -> tuple[float, float, str | None]:
    """Return the whole request's relative error and PSNR, and anything that the user should know about them."""
    note, among_ranks = None, distributed.is_available() and distributed.is_initialized()
    background.lend(None)
    for stage in stages():
        if stage.router:
            stage.router.is_warm = False
    for seed in range(MAX_REQUESTS):
        before = _unfinished(stages())
        actual = _request(run, seed)
        routers = [stage.router for stage in stages() if stage.router]
        quiet = before == _unfinished(stages())
        for router in routers:
            # The first requests are too slow to judge by, and a trial after the warm-up would stall a real one.
            on_gpu = router.latest is not None and trials.on_gpu(router.latest.plan)
            router.checker.horizon = quiet * EXPECTED_REQUESTS[on_gpu] / (seed + 1)
        pending = (any(trials.worthwhile(item.latest, item.checker.horizon)) for item in routers if item.latest)
        if seed + 1 == _REQUESTS_AMONG_RANKS if among_ranks else quiet and not any(pending):
            break
    else:
        note = f"Stages were still changing after {MAX_REQUESTS} requests."
    for router in routers:
        router.checker.horizon = 0.0
    loops = [router for router in routers if router.speculates and router.latest]
    if torch.is_grad_enabled() and loops and all(router.turns_gradients_off for router in loops):
        perform(torch.enable_grad()(run), seed)  # Real calls will come this way, which is another kind of call.
    # A small engine records its launches on one of its first calls, and a whole loop's has only one a request.
    for _ in range(PLAIN_CALLS if loops else 0):
        seed += 1
        actual = _request(run, seed)

    with setting(stages(), "enabled", False):
        expected = _request(run, seed)
    limit = _DRIFT * max((router.latest.plan.limit for router in routers if router.latest), default=0.0)
    drifts = actual.shape != expected.shape or relative_error(actual, expected) > limit
    if drifts or among_ranks:
        # A step can be right where it was checked and wrong elsewhere. A stage that fails any step now falls back.
        with setting(routers if drifts else [], "audit", True):
            actual = _request(run, seed)
        if actual.shape != expected.shape:
            raise UsageError("`run` gave outputs of different sizes for one seed; make it depend on the seed alone")
        if relative_error(actual, expected) > limit:
            note = "Every call matches the original. The request amplifies rounding, or depends on more than its seed."
    if loops:  # Otherwise all that has been made so far would soon set off a full collection, in the middle of a chunk.
        gc.collect()
    for stage in stages():
        if stage.router:
            stage.router.is_warm, stage.router.reason_when_warm = True, stage.tally.reason
    return relative_error(actual, expected), psnr(actual, expected), note


def _unfinished(stages: list[Stage]) -> list[object]:
    """Return what changes while stages are being watched, built or given new roles."""
    return [(stage.tally.builds, stage.router.preparations) for stage in stages if stage.router]


def perform(run: Callable[[int], Any], seed: int) -> Any:
    """Perform one request on a seeded copy of the global random stream."""
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch.no_grad():
        torch.manual_seed(seed)
        return run(seed)


def _request(run: Callable[[int], Any], seed: int) -> Tensor:
    output = perform(run, seed)
    found = numbers_in(output)
    if not found:
        raise UsageError(f"`run` returned {type(output).__name__}; return the request's tensors, arrays or pictures")
    return torch.cat(found)


@contextlib.contextmanager
def setting(objects: list[Any], name: str, value: bool) -> Iterator[None]:
    for item in objects:
        setattr(item, name, value)
    try:
        yield
    finally:
        for item in objects:
            setattr(item, name, not value)
