"""Queue a step on the GPU before looking for changes to the stage, so that the looking costs no time.

Many schedulers read the timestep on the host, and the GPU then idles until the next step is queued. A call that looks
like the last one is therefore run at once. Its result is used only if routing then arrives at the very same engines.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary, ref

from torch import Tensor

from stepfold.base.calls import Call
from stepfold.engines.plan import Plan
from stepfold.runtime import readback
from stepfold.runtime.route import Run

# A stage with fewer tensors is looked over in less time than a head start takes to arrange.
MIN_WEIGHTS = 200
# With weights other than the expected ones an index could be out of range, which a GPU does not survive.
_INDEXING = ("index", "embedding", "gather", "scatter", "take", "one_hot")

T = TypeVar("T")


@dataclass
class _Last:
    signature: object
    run: Callable[[Call], Run | None]


class HeadStart:
    def __init__(self) -> None:
        self._last: _Last | None = None
        self._suitable: WeakKeyDictionary[Plan, bool] = WeakKeyDictionary()

    def route(self, call: Call, route: Callable[[Call], T], weights: Callable[[], list[Tensor]]) -> T:
        """Return `route(call)`. If that is a run, its work may already be queued."""
        last, self._last, early = self._last, None, None
        if last and last.signature == _signature(call):
            with contextlib.suppress(Exception):  # The ordinary way meets the same fault, and knows what to do.
                early = last.run(call)
        verdict = route(call)
        if not isinstance(verdict, Run) or len(weights()) < MIN_WEIGHTS or not self._suits(verdict):
            return verdict
        if early and _setting(early) == _setting(verdict):
            self._last = last
            return early  # type: ignore[return-value]
        self._last = _Last(_signature(call), _repeater(verdict))
        return verdict

    def _suits(self, run: Run) -> bool:
        plan = run.route.plan
        if plan not in self._suitable:
            remote = {f"input_{i}" for i, tensor in enumerate(run.call.tensors) if readback.is_remote(tensor)}
            # Any other part would run early too, and its results would be kept.
            guessed = len(plan.parts) > 1 and all(remote.intersection(part.reads) for part in plan.parts[:-1])
            names = {str(node.target) for node in plan.step.graph.nodes if node.op == "call_function"}
            self._suitable[plan] = guessed and not any(word in name for name in names for word in _INDEXING)
        return self._suitable[plan] and plan.patience <= 0 and getattr(run.engines[-1], "provider", "") == "CUDA graph"


def _repeater(run: Run) -> Callable[[Call], Run | None]:
    """Return a function that starts the same run on another call. It keeps neither engines nor results alive."""
    route, numbers = run.route, run.numbers
    engines, memos = [ref(engine) for engine in run.engines], {name: ref(memo) for name, memo in run.memos.items()}

    def repeat(call: Call) -> Run | None:
        twin = Run(route, [item() for item in engines], {k: item() for k, item in memos.items()}, call, numbers)  # type: ignore[misc]
        return twin if twin.start_on_guesses() else None

    return repeat


def _setting(run: Run) -> object:
    return run.route, run.engines, run.memos, run.numbers


def _signature(call: Call) -> object:
    return call.skeleton, call.numbers, [(tensor.shape, tensor.dtype, tensor.device) for tensor in call.tensors]
