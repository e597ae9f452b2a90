"""Engines for altered forms of a stage's step: narrower, giving its deep features, or starting from given ones."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.base import Engine
from stepfold.backends.profiles import Profile
from stepfold.base.calls import Result, rebuild_arguments
from stepfold.base.lru import LRU
from stepfold.engines.fold import Weight
from stepfold.engines.load import Order
from stepfold.errors import StageError
from stepfold.graph import specialise
from stepfold.lossy.precision import Narrowing, narrow_layers
from stepfold.passes.deep import find_cut, give_features, take_features
from stepfold.passes.split import Part
from stepfold.runtime.run import Run, name_weights
from stepfold.runtime.stage import Shortcut, Stage

_MAX_LOADED = 4


@dataclass
class _Variant:
    part: Part
    engine: Engine
    features: list[str]  # the placeholders that it reads them from
    counts: list[int]  # the features that it gives, for each cut
    kept: LRU[Hashable, Sequence[Tensor]]
    skipped_work: int


class Variants(Shortcut):
    """One stage's, for one choice of narrow layers."""

    def __init__(self, stage: Stage, narrowing: Narrowing) -> None:
        self.stage, self.narrowing = stage, narrowing
        self._loaded = LRU[Hashable, _Variant](_MAX_LOADED)
        self._half: Stage | None = None

    def outputs(self, run: Run) -> Sequence[Tensor]:
        return self.with_features(run, ())[0]

    def with_features(self, run: Run, cuts: tuple[float, ...]) -> tuple[Sequence[Tensor], list[Sequence[Tensor]]]:
        """Run the whole step, and return its results and each cut's features."""
        if not cuts and not self.narrowing:
            return run.outputs(), []
        variant = self._get(run, cuts, shallow=False)
        values = list(self._run(run, variant, ()))
        features = [[values.pop() for _ in range(count)][::-1] for count in reversed(variant.counts)]
        return values, [*reversed(features)]

    def from_features(self, run: Run, cut: float, features: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._run(run, self._get(run, (cut,), shallow=True), features)

    def second_half(self, run: Run, batch: int) -> Sequence[Tensor]:
        """Run the second half of a batch. A stage of its own records and checks that shape."""
        if self._half is None:
            stage, options = self.stage, replace(self.stage.options, strict=True)
            half = Stage(stage.module, stage.method, stage.tally.name, options, stage.replaced)
            half.shortcut, self._half = Variants(half, self.narrowing) if self.narrowing else None, half
        tensors = [item[batch // 2 :] if item.shape[:1] == (batch,) else item for item in run.call.tensors]
        args, kwargs = rebuild_arguments(run.call, tensors, run.call.numbers)
        return Result(self._half(*args, **kwargs), run.call).tensors

    def bypassed(self) -> None:
        """Narrow layers keep nothing from one call to the next."""

    def clear(self) -> None:
        self._loaded.clear()
        self._half = None

    def engine(self, run: Run) -> Engine:
        """Return the narrow step, as a function of the exact step's inputs."""
        return _on_step_inputs(run, self._get(run, (), shallow=False), ())

    def _run(self, run: Run, variant: _Variant, features: Sequence[Tensor]) -> Sequence[Tensor]:
        engines = [*run.engines[:-1], _on_step_inputs(run, variant, features)]
        altered = replace(run, engines=engines, kept={**run.kept, "step": variant.kept})
        values = altered.outputs()
        run.skipped_work, run.reused = altered.skipped_work + variant.skipped_work, altered.reused
        return values

    def _get(self, run: Run, cuts: tuple[float, ...], shallow: bool) -> _Variant:
        assert self.stage.router
        key = run.route.engines[-1].token, *run.route.sizes.values(), cuts, shallow
        with self.stage.router.lock:
            return self._loaded.get(key) or self._loaded.put(key, self._load(run, cuts, shallow))

    def _load(self, run: Run, shares: tuple[float, ...], shallow: bool) -> _Variant:
        assert self.stage.router
        plan, graph, names = run.route.plan, step_graph(run), []
        cuts = [cut for share in shares if (cut := find_cut(graph, share))]
        if len(cuts) < len(shares):
            raise StageError("its graph has no deep features to keep")
        if shallow:
            names = [f"value_deep_{i}" for i in range(len(cuts[0].anchors))]
            graph = take_features(graph, cuts[0], names)
        else:
            give_features(graph, cuts)
        part = Part("step", graph, narrow_bytes=narrow_layers(graph, self.narrowing))
        backend = narrow_backend(plan.device) if part.narrow_bytes else run.route.engines[-1].backend
        order = Order(plan, Profile({}, {}, {}), step_weights(run))
        engine = self.stage.router.routes.loader.load(order, part, backend).engine
        # A shallow step's result depends on the features too, and a step that gives them never meets an input twice.
        skipped = int((1 - cuts[0].share) * run.route.work[-1]) if shallow else 0
        return _Variant(part, engine, names, [len(cut.anchors) for cut in cuts], LRU(0 if cuts else 4), skipped)


def _on_step_inputs(run: Run, variant: _Variant, features: Sequence[Tensor]) -> Engine:
    names = [*run.route.plan.step.reads, *variant.features]

    def engine(*inputs: Tensor) -> Sequence[Tensor]:
        values = dict(zip(names, (*inputs, *features), strict=True))
        return variant.engine(*map(values.__getitem__, variant.part.reads))

    return engine


def narrow_backend(device: torch.device) -> str:
    """On a GPU, converting a layer's input costs more than fp8 saves, unless it is fused."""
    return "inductor" if device.type == "cuda" else "torch"


def step_graph(run: Run) -> Graph:
    """Return a copy of the step's graph, at the call's sizes."""
    return specialise(run.route.plan.step.graph, run.route.sizes)


def step_weights(run: Run) -> dict[str, Weight]:
    return name_weights(run.route.pattern, run.route.weights, run.route.merged)
