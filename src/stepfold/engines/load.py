"""Load a part of a plan on a backend: lower it, fold its weights, and build or fetch its artifact."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from stepfold import __version__, backends
from stepfold.backends.base import Backend, Engine, Job
from stepfold.backends.complex_ports import RealPorts, has_complex_ports
from stepfold.backends.profiles import Profile
from stepfold.base.lru import LRU
from stepfold.base.progress import announce
from stepfold.base.tensors import text_digest
from stepfold.base.torch_private import without_autocast
from stepfold.engines.fold import Folded, Weight
from stepfold.engines.loop import load_loop
from stepfold.engines.partition import partitioned
from stepfold.engines.plan import Plan
from stepfold.engines.ranks import load_between_exchanges
from stepfold.errors import UnavailableError, summarise
from stepfold.graph import duplicate, placeholders, source, spec, specialise, with_typical_sizes
from stepfold.graph.serial import to_json
from stepfold.passes import Rewrites, Stored
from stepfold.passes.split import Part
from stepfold.reports import StageReport

logger = logging.getLogger("stepfold")

_MAX_LAYERS = 8192

Held = dict[Hashable, int]  # the memory that an engine holds; engines share what has the same key


@dataclass(frozen=True, eq=False)
class Loaded:
    engine: Engine
    backend: str
    held: Held
    profile: Profile
    token: object = field(default_factory=object)  # stands for it in keys, without keeping it alive


@dataclass(frozen=True)
class Order:
    """What engines are made for."""

    plan: Plan
    profile: Profile
    weights: Mapping[str, Weight]
    # Told what an engine will hold and what the stage may, once the engine has claimed the constants that it can reuse.
    make_room: Callable[[Held, int], None] = lambda held, limit: None
    elastic: bool = False  # The torch backend is to serve all the sizes in the profile with one engine.

    def sizes_served(self, part: Part, backend: str) -> str:
        """Return one of the values of a backend's SIZES."""
        serves = backends.get(backend).SIZES
        return "any" if not part.dynamic else "bounded" if self.elastic and backend == "torch" else serves


class Loader:
    def __init__(self, tally: StageReport) -> None:
        self._tally = tally
        self._stored = defaultdict[str, Stored](lambda: LRU(_MAX_LAYERS))  # for each part's name
        self._artifacts = LRU[str, bytes](48)  # in case the store cannot be written

    def load(self, order: Order, part: Part, name: str) -> Loaded:
        held: Held = {}
        load = partial(self._load, order, held)
        with without_autocast():  # What is stored must not depend on the caller's autocast.
            if order.plan.is_loop and part is order.plan.step:
                engine = load_loop(load, order.plan, order.weights, name)
            elif order.plan.stretches and part is order.plan.step:
                engine = load_between_exchanges(load, order.plan, order.weights, name)
            else:
                engine = partitioned(load, part, name) if order.plan.options.partition else load(part, name)
        return Loaded(engine, name, held, order.profile)

    def forget_stored(self) -> None:
        """Call it when no engine is left to hold the rearranged weights."""
        self._stored.clear()

    def _load(self, order: Order, held: Held, part: Part, name: str, graphed: bool = True) -> Engine:
        """Unless `graphed`, the engine makes no CUDA graph of its own."""
        plan, sizes, backend = order.plan, order.profile.usual, backends.get(name)
        runtime = plan.options.runtime if graphed else replace(plan.options.runtime, cuda_graphs=False)
        versions = backend.probe(plan.device, plan.options.runtime)
        if (serves := order.sizes_served(part, name)) == "exact":
            graph = specialise(part.graph, sizes)
        else:
            graph = with_typical_sizes(part.graph, sizes) if name == "torch" and part.dynamic else duplicate(part.graph)
        # Narrow layers have a budget of their own, beside the exact engines'.
        stored: Stored = LRU(0) if part.narrow_bytes else self._stored[part.name]
        rewrites = Rewrites(plan.options.skip, plan.budget.for_part(part, plan.pieces), stored=stored)
        rewrites.digests = {name: weight.digest for name, weight in order.weights.items()}
        rewrites.repeated = part.name == "body"
        backend.lower(graph, plan.device, rewrites)
        self._tally.passes |= {**plan.passes, **(rewrites.counts if part.name in ("step", "body", "stretch") else {})}

        folded = Folded(graph, order.weights, math.inf if backend.COPIES_WEIGHTS else rewrites.budget)
        copy = plan.options.memory != "low"
        total = sum(spec(node).nbytes for node in placeholders(folded.graph) if source(node) == "constant")
        if backend.COPIES_WEIGHTS and not (copy := plan.budget.allows_copy(part, plan.pieces, total)):
            folded = Folded(graph, order.weights, rewrites.budget)
        held.update([(object(), total)] if backend.COPIES_WEIGHTS and copy else folded.sizes.items())
        order.make_room(held, plan.budget.for_stage(plan.pieces, backend.COPIES_WEIGHTS))

        bounded = serves == "bounded"
        real = RealPorts(folded) if backend.build and has_complex_ports(folded) else None
        job = Job(real or folded, plan.device, order.profile if bounded else Profile(*[sizes] * 3), runtime, copy)
        identity = versions, order.profile if bounded else None, copy and backend.SIZES == "bounded"
        title = f"{self._tally.name}: building its {part.name} part for {name}"
        engine = self._fetch_or_build(backend, job, identity, partial(self._building, title, plan.options.progress))
        engine = real.wrap(engine) if real else engine
        if tuple(job.inputs) != part.reads:  # Lowering has left some inputs unread, such as sizes that are now fixed.
            return _Selecting(engine, [part.reads.index(name) for name in job.inputs])
        return engine

    def _fetch_or_build(
        self,
        backend: Backend,
        job: Job,
        identity: object,
        building: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> Engine:
        if backend.build is None:
            return backend.load(job, b"")
        key, store = text_digest("artifact", __version__, identity, to_json(job.graph)), job.runtime.store
        if artifact := self._artifacts.get(key) or store.get(key):
            try:
                return backend.load(job, artifact)
            except UnavailableError:
                raise
            except Exception as error:  # Whatever else is wrong with a stored artifact, a new one may do.
                logger.info("%s builds an engine again: the stored one gave %s", self._tally.name, summarise(error))
        with building():
            artifact = backend.build(job)
        store.put(key, artifact)
        return backend.load(job, self._artifacts.put(key, artifact))

    @contextlib.contextmanager
    def _building(self, title: str, shown: bool) -> Iterator[None]:
        self._tally.builds += 1
        with announce(title, shown) as watch:
            yield
        self._tally.build_seconds += watch.seconds


@dataclass(eq=False)
class _Selecting:
    engine: Engine
    positions: list[int]

    @property
    def provider(self) -> str | None:
        return getattr(self.engine, "provider", None)

    @property
    def in_lockstep(self) -> Engine | None:
        together = getattr(self.engine, "in_lockstep", None)
        return together and _Selecting(together, self.positions)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.engine(*map(inputs.__getitem__, self.positions))
