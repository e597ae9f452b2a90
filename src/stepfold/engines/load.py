"""One stage's loaded engines: build or fetch each, give it the current weights, and keep their memory bounded."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stepfold import __version__, backends
from stepfold.backends.base import Backend, Engine, Job
from stepfold.backends.profiles import Profile
from stepfold.base.tensors import text_digest
from stepfold.engines.fold import Folded, Weight
from stepfold.engines.partition import partitioned
from stepfold.engines.plan import Plan
from stepfold.errors import UnavailableError
from stepfold.graph import duplicate, placeholders, source, spec, specialise
from stepfold.graph.serial import to_json
from stepfold.passes import Rewrites
from stepfold.passes.split import Part
from stepfold.reports import StageReport
from stepfold.runtime.memo import Memo

MAX_ENGINES = 48

Held = dict[Hashable, int]  # the memory that an engine holds; engines share what has the same key


@dataclass
class _Loaded:
    engine: Engine
    held: Held
    version: Hashable


@dataclass
class _Order:
    """What the engines for one call are made for."""

    plan: Plan
    sizes: Mapping[str, int]
    weights: Mapping[str, Weight]
    keep: Sequence[Hashable]  # engines that must not be evicted to make room


class Engines:
    def __init__(self, tally: StageReport, building: Callable[[str], AbstractContextManager[None]]) -> None:
        self._tally, self._building = tally, building
        self._loaded: OrderedDict[Hashable, _Loaded] = OrderedDict()
        self._artifacts: OrderedDict[str, bytes] = OrderedDict()  # in case the store cannot be written
        self._version: Hashable = None
        self.memos: dict[str, Memo] = {}
        self._forget_results()

    @property
    def nbytes(self) -> int:
        return self._bytes_with({}) + sum(memo.nbytes for memo in self.memos.values())

    def clear(self) -> None:
        self._loaded.clear()
        self._forget_results()

    def get(
        self, plan: Plan, sizes: Mapping[str, int], version: Hashable, weights: Callable[[], Mapping[str, Weight]]
    ) -> list[Engine]:
        """Return an engine for each part of the plan, on the weights that `version` identifies."""
        if version != self._version:
            self._version = version
            self._forget_results()
        keys = [self._key(plan, part, sizes) for part in plan.parts]
        order = None
        # The step goes first: it has the most constants to take over from engines for older weights.
        for part, key in zip(reversed(plan.parts), reversed(keys), strict=True):
            if key not in self._loaded or self._loaded[key].version != version:
                order, held = order or _Order(plan, sizes, weights(), keys), Held()
                load = partial(self._load, order, held)
                engine = (partial(partitioned, load) if plan.options.partition else load)(
                    part, plan.choices[part].backend
                )
                self._loaded[key] = _Loaded(engine, held, version)
            self._loaded.move_to_end(key)
        self._tally.loads += order is not None
        return [self._loaded[key].engine for key in keys]

    def candidate(
        self, plan: Plan, part: Part, name: str, sizes: Mapping[str, int], weights: Mapping[str, Weight]
    ) -> Engine:
        """Load an engine for a trial. It is not kept."""
        return self._load(_Order(plan, sizes, weights, list(self._loaded)), {}, part, name)

    def forget_requests(self) -> None:
        """Drop the kept results that a request with new noise and new conditioning could not use."""
        self.memos = self.memos | {"conditioning": Memo(4), "step": Memo(4)}  # Guidance needs two prompts.

    def _forget_results(self) -> None:
        self.memos = {"timestep": Memo(1024)}  # A schedule can have a thousand timesteps.
        self.forget_requests()

    def _key(self, plan: Plan, part: Part, sizes: Mapping[str, int]) -> Hashable:
        name = plan.choices[part].backend
        serves = backends.get(name).SIZES if part.dynamic else "any"
        fitted = () if serves == "any" else (sizes if serves == "exact" else plan.profile(sizes).usual).values()
        return part, name, tuple(fitted), plan.memory, plan.skip, torch.get_num_threads()

    def _load(self, order: _Order, held: Held, part: Part, name: str) -> Engine:
        plan, sizes, backend = order.plan, order.sizes, backends.get(name)
        versions = backend.probe(plan.device, plan.options.runtime)
        graph = specialise(part.graph, sizes) if backend.SIZES == "exact" else duplicate(part.graph)
        rewrites = Rewrites(plan.skip, plan.budget(part))
        backend.lower(graph, plan.device, rewrites)

        folded, copy = (
            Folded(graph, order.weights, math.inf if backend.COPIES_WEIGHTS else rewrites.budget),
            plan.memory != "low",
        )
        total = sum(spec(node).nbytes for node in placeholders(folded.graph) if source(node) == "constant")
        if backend.COPIES_WEIGHTS and not (copy := plan.may_copy_weights(part, total)):
            folded = Folded(graph, order.weights, rewrites.budget)
        held.update([(object(), total)] if backend.COPIES_WEIGHTS and copy else folded.sizes.items())
        self._make_room(held, plan.allowance(backend.COPIES_WEIGHTS), order.keep)

        bounded = backend.SIZES == "bounded" and part.dynamic
        profile = plan.profile(sizes) if bounded else Profile(sizes, sizes, sizes)
        job = Job(folded, plan.device, profile, plan.options.runtime, copy)
        identity = versions, profile if bounded else None, copy and backend.SIZES == "bounded"
        with torch._C._DisableAutocast():  # What is stored must not depend on the caller's state.
            engine = self._fetch_or_build(backend, job, identity, f"its {part.name} part for {name}")
        self._tally.passes |= {**plan.rewrites.counts, **(rewrites.counts if part.name == "step" else {})}
        if tuple(job.inputs) != part.reads:  # Lowering has left some inputs unread, such as sizes that are now fixed.
            return _Selecting(engine, [part.reads.index(name) for name in job.inputs])
        return engine

    def _fetch_or_build(self, backend: Backend, job: Job, identity: object, title: str) -> Engine:
        if backend.build is None:
            return backend.load(job, b"")
        key, store = text_digest("artifact", __version__, identity, to_json(job.graph)), job.runtime.store
        if artifact := self._artifacts.get(key) or store.get(key):
            try:
                return backend.load(job, artifact)
            except UnavailableError:
                raise
            except Exception:  # Whatever else is wrong with a stored artifact, a new one may do.
                pass
        with self._building(f"building {title}"):
            artifact = backend.build(job)
        store.put(key, artifact)
        self._artifacts[key] = artifact
        if len(self._artifacts) > MAX_ENGINES:
            self._artifacts.popitem(last=False)
        return backend.load(job, artifact)

    def _make_room(self, incoming: Held, budget: int, keep: Sequence[Hashable]) -> None:
        for key in [key for key, loaded in self._loaded.items() if loaded.version != self._version]:
            del self._loaded[key]
        for key in [key for key in self._loaded if key not in keep]:
            if len(self._loaded) < MAX_ENGINES and self._bytes_with(incoming) <= budget:
                break
            del self._loaded[key]

    def _bytes_with(self, incoming: Held) -> int:
        held = {key: size for loaded in list(self._loaded.values()) for key, size in loaded.held.items()}
        return sum((held | incoming).values())


@dataclass(eq=False)
class _Selecting:
    engine: Engine
    positions: list[int]

    @property
    def provider(self) -> str | None:
        return getattr(self.engine, "provider", None)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.engine(*map(inputs.__getitem__, self.positions))
