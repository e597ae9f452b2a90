"""One stage's routes: the engines and the watch on the weights that they share, and the bound on their memory."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from torch import Tensor

from stepfold import backends
from stepfold.base import machine
from stepfold.base.lru import LRU
from stepfold.capture.pattern import Pattern
from stepfold.capture.recording import Recording
from stepfold.engines.load import Held, Loaded, Loader, Order
from stepfold.engines.plan import Plan
from stepfold.reports import StageReport
from stepfold.runtime.run import Choice, Kept, Route, RouteKey
from stepfold.weights.dense import Weights

# On a GPU each route holds a CUDA graph's buffers. Elsewhere its own size counts, which goes with its operations.
MAX_ROUTES, MAX_GPU_ROUTES, _MAX_OPERATIONS = 256, 16, 100_000
_OTHER_WAYS = 2


class Routes(LRU[RouteKey, Route]):
    def __init__(self, tally: StageReport) -> None:
        super().__init__(MAX_ROUTES, _MAX_OPERATIONS)
        self.loader, self.kept, self._tally = Loader(tally), Kept(), tally
        self.retired: list[Loaded] = []
        self._vacated: list[tuple[Recording, Pattern, Plan]] = []
        self._loaded: WeakValueDictionary[Hashable, Loaded] = WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return self._bytes_with({}) + sum(table.size for table in self.kept.parts.values())

    def add(self, route: Route) -> None:
        least = 1 if route.plan.device.type == "cpu" else _MAX_OPERATIONS // MAX_GPU_ROUTES
        most = _MAX_OPERATIONS // (MAX_GPU_ROUTES if route.plan.is_loop else 4)  # A loop's steps are in its plan once.
        self.put(route.key, route, max(least, min(len(route.recording.steps), most)))

    def drop(self, routes: Iterable[Route]) -> None:
        """Remove routes whose weights are out of date, and with them every kept result."""
        for route in list(routes):
            self.discard(route.key)
            self.kept.clear()

    def retire(self, routes: Iterable[Route]) -> None:
        """Drop routes, but keep their engines until the next has taken over the constants that still serve."""
        routes = list(routes)
        self.retired += [item for route in routes for item in route.engines]
        self.drop(routes)

    def vacate(self, routes: Iterable[Route]) -> None:
        """Drop routes whose weights have moved. They will probably be back, so the plans are kept."""
        if routes := list(routes):
            self._vacated = [(route.recording, route.pattern, route.plan) for route in routes]
            self.drop(routes)

    def plans(self) -> list[tuple[Recording, Pattern, Plan]]:
        return [*((route.recording, route.pattern, route.plan) for route in self.values()), *self._vacated]

    def watch(self, tensors: Sequence[Tensor]) -> Weights:
        """Routes on the same weights share the watch on them, and so can share engines."""
        known = {route.weights for route in self.values()}
        same = (item for item in known if list(map(id, item.tensors)) == list(map(id, tensors)) and item.unchanged())
        return next(same, None) or Weights(list(tensors))

    def engines(
        self, order: Order, choices: Sequence[Choice], way: Hashable, version: tuple[Hashable, ...]
    ) -> tuple[Loaded, ...]:
        """Return an engine for each part of a plan. `version` is the weights' watch, then the merged numbers."""
        plan, sizes, found, loads = order.plan, order.profile.usual, list[Loaded](), False

        def make_room(incoming: Held, limit: int) -> None:
            self.retired.clear()
            stale = {item for item in {route.weights for route in self.values()} if not item.unchanged()}
            self.drop(
                route
                for route in self.values()
                if route.weights in stale or (route.way == way and route.version != version)
            )
            # A stage that is called in several ways has room for each.
            others = {route.way: route for route in self.values() if route.way != way}
            limit += sum(map(_allowance, list(others.values())[-_OTHER_WAYS:]))
            for route in self.values():
                if self._bytes_with(incoming, found) > limit:
                    self.discard(route.key)

        # The step goes first: it has the most constants to take over from engines for older weights.
        for part, choice in zip(reversed(plan.parts), reversed(choices), strict=True):
            serves = order.sizes_served(part, choice.backend)
            settings = plan.options.memory, plan.options.skip, machine.describe(plan.device)
            key = part.key, choice.backend, tuple(sizes.values()) if serves == "exact" else (), settings, version
            loaded = self._loaded.get(key)
            if loaded is None or (serves == "bounded" and not loaded.profile.covers(sizes)):
                loaded = self._loaded[key] = self.loader.load(replace(order, make_room=make_room), part, choice.backend)
                loads = True
            found.append(loaded)
        self._tally.loads += loads
        return tuple(reversed(found))

    def _bytes_with(self, incoming: Held, more: Sequence[Loaded] = ()) -> int:
        engines = {*more, *(item for route in self.values() for item in route.engines)}
        return sum(({key: size for item in engines for key, size in item.held.items()} | incoming).values())


def _allowance(route: Route) -> int:
    copies = any(backends.get(item.backend).COPIES_WEIGHTS for item in route.engines)
    return route.plan.budget.for_stage(route.plan.pieces, copies)
