"""One stage's loaded engines: build or fetch each, give it the current weights, and keep their memory bounded."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stepfold import __version__, backends
from stepfold.backends.base import Engine
from stepfold.fold import Folded, Weight
from stepfold.graph import duplicate, placeholders, source, spec, specialise
from stepfold.graph_json import to_json
from stepfold.memo import Memo
from stepfold.passes import Rewrites
from stepfold.passes.split import Part
from stepfold.plan import Plan
from stepfold.reports import StageReport
from stepfold.store import Store
from stepfold.tensors import text_digest

MAX_ENGINES = 48


@dataclass
class _Loaded:
    engine: Engine
    sizes: Mapping[Hashable, int]  # the memory that it holds; engines share what has the same key
    version: Hashable


class Engines:
    def __init__(self, tally: StageReport, building: Callable[[str], AbstractContextManager[None]]) -> None:
        self._tally, self._building = tally, building
        self._loaded: OrderedDict[Hashable, _Loaded] = OrderedDict()
        self._artifacts: OrderedDict[str, bytes] = OrderedDict()  # in case the store cannot be written
        self._version: Hashable = None
        self.forget_results()

    @property
    def nbytes(self) -> int:
        return self._bytes_with({}) + sum(memo.nbytes for memo in self.memos.values())

    def forget_results(self) -> None:
        # Guidance needs two prompts; a schedule can have a thousand timesteps.
        self.memos = {"conditioning": Memo(4), "timestep": Memo(1024), "step": Memo(4)}

    def clear(self) -> None:
        self._loaded.clear()
        self.forget_results()

    def get(
        self, plan: Plan, sizes: Mapping[str, int], version: Hashable, weights: Callable[[], Mapping[str, Weight]]
    ) -> list[Engine]:
        """Return an engine for each part of the plan, on the weights that `version` identifies."""
        if version != self._version:
            self._version = version
            self.forget_results()
        keys = [self._key(plan, part, sizes) for part in plan.parts]
        # The step goes first: it has the most constants to take over from engines for older weights.
        for part, key in zip(reversed(plan.parts), reversed(keys), strict=True):
            if key not in self._loaded or self._loaded[key].version != version:
                self._loaded[key] = self._load(plan, part, plan.choices[part].backend, sizes, weights(), keys)
            self._loaded.move_to_end(key)
        return [self._loaded[key].engine for key in keys]

    def candidate(
        self, plan: Plan, part: Part, name: str, sizes: Mapping[str, int], weights: Mapping[str, Weight]
    ) -> Engine:
        """Load an engine for a trial. It is not kept."""
        return self._load(plan, part, name, sizes, weights, list(self._loaded)).engine

    def _key(self, plan: Plan, part: Part, sizes: Mapping[str, int]) -> Hashable:
        name = plan.choices[part].backend
        fitted = tuple(sizes.values()) if part.dynamic and backends.get(name).SPECIALISES else ()
        return part, name, fitted, plan.memory, plan.skip, torch.get_num_threads()

    def _load(
        self,
        plan: Plan,
        part: Part,
        name: str,
        sizes: Mapping[str, int],
        weights: Mapping[str, Weight],
        keep: list[Hashable],
    ) -> _Loaded:
        backend = backends.get(name)
        versions = backend.probe(plan.device)
        graph = specialise(part.graph, sizes) if backend.SPECIALISES else duplicate(part.graph)
        rewrites = Rewrites(plan.skip, plan.budget(part))
        backend.lower(graph, plan.device, rewrites)
        folded = Folded(graph, weights, math.inf if backend.COPIES_WEIGHTS else rewrites.budget)
        copy = plan.memory != "low"
        held: dict[Hashable, int] = dict(folded.sizes.items())
        if backend.COPIES_WEIGHTS:
            total = sum(spec(node).nbytes for node in placeholders(folded.graph) if source(node) == "constant")
            copy = plan.may_copy_weights(part, total)
            folded = folded if copy else Folded(graph, weights, rewrites.budget)
            held = {object(): total} if copy else dict(folded.sizes.items())
        self._make_room(held, sum(map(plan.budget, plan.parts)), keep)

        def load(artifact: bytes) -> Engine:
            return backend.load(folded.graph, artifact, folded.constants(), plan.device, copy)

        if backend.build is None:
            engine = load(b"")
        else:
            key = text_digest("artifact", __version__, versions, to_json(folded.graph))
            build = partial(backend.build, folded.graph, sizes)
            engine = self._fetch_or_build(plan.options.store, key, load, build, f"its {part.name} part for {name}")
        names = [str(node.target) for node in placeholders(folded.graph) if source(node) != "constant"]
        if tuple(names) != part.reads:  # Lowering has left some inputs unread, such as sizes that are now fixed.
            engine = partial(_call_with, engine, [part.reads.index(name) for name in names])
        self._tally.loads += 1
        self._tally.passes |= {**plan.rewrites.counts, **(rewrites.counts if part is plan.step else {})}
        return _Loaded(engine, held, self._version)

    def _fetch_or_build(
        self, store: Store, key: str, load: Callable[[bytes], Engine], build: Callable[[], bytes], title: str
    ) -> Engine:
        if artifact := self._artifacts.get(key) or store.get(key):
            with contextlib.suppress(Exception):  # Whatever is wrong with a stored artifact, a new one may do.
                return load(artifact)
        with self._building(f"building {title}"):
            artifact = build()
        store.put(key, artifact)
        self._artifacts[key] = artifact
        if len(self._artifacts) > MAX_ENGINES:
            self._artifacts.popitem(last=False)
        return load(artifact)

    def _make_room(self, incoming: Mapping[Hashable, int], budget: int, keep: list[Hashable]) -> None:
        for key in [key for key, loaded in self._loaded.items() if loaded.version != self._version]:
            del self._loaded[key]
        for key in [key for key in self._loaded if key not in keep]:
            if len(self._loaded) < MAX_ENGINES and self._bytes_with(incoming) <= budget:
                break
            del self._loaded[key]

    def _bytes_with(self, incoming: Mapping[Hashable, int]) -> int:
        held = {key: size for loaded in list(self._loaded.values()) for key, size in loaded.sizes.items()}
        return sum({**held, **incoming}.values())


def _call_with(engine: Engine, positions: list[int], *inputs: Tensor) -> Sequence[Tensor]:
    return engine(*map(inputs.__getitem__, positions))
