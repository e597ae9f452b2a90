"""A route is engines that have passed the check. A run is one call on its way through them."""

import contextlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import is_
from weakref import WeakSet

import torch
from torch import Tensor

from stepfold.backends.base import Engine
from stepfold.base.accuracy import check
from stepfold.base.calls import Call
from stepfold.base.lru import LRU
from stepfold.base.tensors import aliases, digest, storage_bytes
from stepfold.base.timing import now
from stepfold.base.torch_private import without_autocast
from stepfold.capture.draws import Draw
from stepfold.capture.pattern import Pattern
from stepfold.capture.recording import Recording, Values
from stepfold.engines.fold import Weight
from stepfold.engines.load import Loaded
from stepfold.engines.plan import Plan
from stepfold.graph import results, spec
from stepfold.graph.guards import GuardError
from stepfold.graph.lockstep import Each, one_of
from stepfold.runtime import readback
from stepfold.runtime.schedule import Schedule
from stepfold.weights.dense import Weights

# On a GPU, looking for equal inputs makes the host wait. A stage stops after this many calls with none.
PATIENCE = 32
_SHORT_SECONDS = 3e-4
_AS_IT_IS = contextlib.nullcontext()
_in_lockstep = WeakSet[Loaded]()  # the engines that have been seen to give the same that way

RouteKey = tuple[str, int]


@dataclass
class Choice:
    """The backend that `auto` wants for a part, and what is known about the others."""

    backend: str
    trials: dict[str, str] = field(default_factory=dict)
    runs: int = 0
    fastest: float = math.inf  # seconds for one run; the mean would count cold starts and a busy machine
    flops: int | None = None  # counted when a trial is considered

    def count(self, seconds: float) -> None:
        self.runs += 1
        self.fastest = min(self.fastest, seconds)


class Kept:
    """Each part's results, by the value of its inputs."""

    def __init__(self) -> None:
        # Guidance needs two prompts, and a schedule can have a thousand timesteps.
        sizes = {"conditioning": 4, "timestep": 1024, "step": 4}
        self.parts = {name: LRU[Hashable, Sequence[Tensor]](size) for name, size in sizes.items()}
        self.misses = 0  # of whole results, in a row
        self.schedule = Schedule()

    def clear(self) -> None:
        for table in self.parts.values():
            table.clear()


@dataclass(frozen=True, eq=False)
class Route:
    """Only `check` makes one, and hands it on only if it has matched the original."""

    recording: Recording
    pattern: Pattern
    plan: Plan
    sizes: Mapping[str, int]
    weights: Weights
    merged: Mapping[str, float]  # the values of the numbers that the plan reads as weights
    engines: tuple[Loaded, ...]
    choices: Sequence[Choice]
    kept: Kept
    work: Sequence[int]
    finite: bool  # infinities and NaNs from it are suspect
    eager_seconds: float

    @property
    def outline(self) -> str:
        return self.recording.outline

    @cached_property
    def key(self) -> RouteKey:
        return route_key(self.recording, self.weights.tensors)

    @property
    def way(self) -> Hashable:
        """What its routes for other sizes share."""
        return self.outline, self.key[1]

    @property
    def version(self) -> tuple[Hashable, ...]:
        return self.weights, *self.merged.values()

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in self.weights.tensors if isinstance(tensor, torch.nn.Parameter)]

    def _numbers(self, scalars: Sequence[float]) -> dict[str, float] | None:
        """An answer brings the same list every time, and a loop's has thousands."""
        known = vars(self).get("_latest")
        if not (known and known[0] is scalars):
            known = vars(self)["_latest"] = scalars, self.pattern.numbers(scalars)
        return known[1]  # type: ignore[no-any-return]

    def start(self, call: Call, values: Values, draws: Sequence[Draw] = ()) -> "Run | None":
        """Draw the noise and return a run, unless the call has other numbers or holds other tensors."""
        numbers, (weights, state) = self._numbers(values.scalars), self.pattern.divide(values.held)
        if numbers is None or not all(map(is_, weights, self.weights.tensors)):
            return None
        if any(numbers[name] != value for name, value in self.merged.items()):
            return None
        values = values._replace(noise=[draw(call.generators) for draw in draws]) if draws else values
        engines = [item.engine for item in self.engines]
        return Run(self, engines, self.kept.parts, call, values, [*state, *values.noise], numbers)


@dataclass
class Run:
    """It needs no lock, whatever happens to the stage meanwhile."""

    route: Route
    engines: list[Engine]
    kept: Mapping[str, LRU[Hashable, Sequence[Tensor]]]
    call: Call
    values: Values
    extras: Sequence[Tensor]  # inputs that are not arguments: state and noise
    numbers: Mapping[str, float]
    skipped_work: int = 0
    reused: bool = False
    checked: bool = False  # the check has run it
    instead: Sequence[Tensor] | None = None  # the outputs that a whole loop's shortcut has given for it

    def __post_init__(self) -> None:
        self._values: dict[str, Tensor] = {}
        self._keys: dict[str, Hashable] = {}
        self._remote: list[str] = []  # inputs whose values the host does not know yet
        self._outputs: Sequence[Tensor] | None = None
        self._confirmed = False
        self._tensors = [*self.call.tensors, *self.extras]
        for name in self.route.plan.reads:
            kind, _, index = name.partition("_")
            if kind == "size":
                self._values[name] = torch.empty(self.route.sizes[name], dtype=torch.int32, device="cpu")
                self._keys[name] = self.route.sizes[name]
            elif kind == "number":
                self._values[name], self._keys[name] = number_tensor(self.numbers[name]), repr(self.numbers[name])
            else:
                self._values[name] = tensor = self._tensors[int(index)]
                if readback.is_remote(tensor):
                    self._remote.append(name)

    def outputs(self, *, recall: bool = True) -> Sequence[Tensor]:
        """Run the parts whose inputs have new values. Unless `recall`, the step runs whatever its inputs."""
        if self._outputs is None or not recall:
            # The graph has its casts written out.
            with torch.no_grad() if torch.is_grad_enabled() else _AS_IT_IS, without_autocast():
                self._outputs = self._compute(recall)
        return self._outputs

    def confirmed(self, *, recall: bool = True) -> Sequence[Tensor]:
        """Return the outputs, or raise a GuardError. On a GPU this is where the host waits for the guards."""
        outputs, numbers = self.outputs(recall=recall), self.route.plan.guards
        if numbers and not self._confirmed:
            if not all(flags := outputs[-1].tolist()):
                raise GuardError(numbers[flags.index(False)])
            self._confirmed = True
        return outputs[:-1] if numbers else outputs

    def start_early(self) -> None:
        """Queue the step on a GPU, if no other part has to run, so that the host's work on guards costs no time.

        Many schedulers read the timestep on the host, and the GPU idles from then until the next step is queued.
        """
        plan = self.route.plan
        # Any other part would run early too, and its results would be kept.
        guessed = all(any(name in self._remote for name in part.reads) for part in plan.parts[:-1])
        if guessed and getattr(self.engines[-1], "provider", "") == "CUDA graph" and not plan.indexes:
            # After a change to the stage anything may go wrong. If there was none, `outputs` meets the same fault.
            with contextlib.suppress(Exception), torch.set_grad_enabled(False), without_autocast():
                self._outputs = self._run_on_guesses()

    def repeat(self, times: int) -> None:
        """Run every part again, on the inputs that it has had."""
        with torch.no_grad(), without_autocast():
            for place in list(range(len(self.engines))) * times:
                self.engines[place](*self.inputs(place))

    def inputs(self, place: int) -> list[Tensor]:
        return [self._values[name] for name in self.route.plan.parts[place].reads]

    def _compute(self, recall: bool) -> Sequence[Tensor]:
        plan, kept = self.route.plan, self.route.kept
        if not plan.keeps_results or (self._remote and (plan.roles or kept.misses >= PATIENCE)):
            return self._run_on_guesses() or self._run_parts()
        if plan.is_loop:  # Its noise is new.
            return self._run_parts()
        # Looking costs a short call as much as running does, so after many misses it looks only now and then.
        if kept.misses >= PATIENCE and kept.misses % PATIENCE > 1 and self.route.choices[-1].fastest < _SHORT_SECONDS:
            kept.misses += 1
            return self._run_parts()
        whole = self._key(-1, plan.reads)
        if recall and (values := self.kept["step"].get(whole)) is not None:
            self.skipped_work, self.reused, kept.misses = sum(self.route.work), True, 0
            return values
        kept.misses += 1
        self._keep("step", whole, values := self._run_parts())
        return values

    def _run_parts(self, guessed: Mapping[int, Sequence[Tensor] | None] | None = None) -> Sequence[Tensor]:
        self.skipped_work = 0
        for i, part in enumerate(self.route.plan.parts[:-1]):
            key = None if guessed and i in guessed else self._key(i, part.reads)
            values = guessed[i] if guessed and key is None else self.kept[part.name].get(key)
            for name in self.route.plan.clocks if part.name == "timestep" else ():
                self.route.kept.schedule.note(name, self._keys[name], self._values[name], values is not None)
            if values is None:
                self._keep(part.name, key, values := self._run_ahead(i) or self._run(i))
            else:
                self.skipped_work += self.route.work[i]
            self._values.update(zip(part.gives, values, strict=True))
        return self._run(-1)

    def _run_ahead(self, place: int) -> Sequence[Tensor] | None:
        """Run the timestep part for the coming timesteps too, keep their results, and return this one's."""
        plan, loaded = self.route.plan, self.route.engines[place]
        part, together = plan.parts[place], getattr(self.engines[place], "in_lockstep", None)
        if part.name != "timestep" or not (plan.clocks and together):
            return None
        clock, coming = self.route.kept.schedule.foresee({name: self._values[name] for name in plan.clocks})
        keys = {(loaded.token, *map({**self._keys, clock: digest(x)}.get, part.reads)): x for x in coming}
        nbytes = sum(spec(node).at(self.route.sizes).nbytes for node in results(part.graph))
        room = plan.kept_bytes[part.name] // max(1, 3 * nbytes)  # Guidance may need as much again for a second prompt.
        wanted = [key for key in keys if self.kept[part.name].get(key) is None][:room]
        if not wanted:
            return None
        each = Each([self._values[clock], *map(keys.get, wanted)])
        given = together(*[each if name == clock else self._values[name] for name in part.reads])
        own, *others = ([value.clone() for value in one_of(given, i)] for i in range(len(each.values)))
        if loaded not in _in_lockstep:
            check(own, self._run(place), plan.limit)
            _in_lockstep.add(loaded)
        for key, values in zip(wanted, others, strict=True):
            self._keep(part.name, key, values)
        return own

    def _run_on_guesses(self) -> Sequence[Tensor] | None:
        """Queue the step as if conditioning on a GPU were unchanged, then confirm that. See `readback`."""
        parts, exact = self.route.plan.parts, self._keys
        waiting = [i for i, part in enumerate(parts[:-1]) if any(name in self._remote for name in part.reads)]
        names = [name for i in waiting for name in parts[i].reads if name in self._remote]
        # After a wrong guess the step runs again, which other ranks would not expect.
        if self.route.plan.stretches or any(name in self._remote for name in self.route.plan.clocks):
            return None
        self._learn([name for i in waiting for name in parts[i].reads if name not in self._remote])
        guesses = {name: readback.guess(self._values[name]) for name in names}
        # A guess is only ever used to find kept values, never to file new ones.
        keys = {i: (self.route.engines[i].token, *map((exact | guesses).get, parts[i].reads)) for i in waiting}
        kept = {i: self.kept[parts[i].name].get(key) for i, key in keys.items()}
        if not waiting or None in kept.values():
            return None
        copies = {name: readback.Readback(self._values[name]) for name in guesses}
        values = self._run_parts(kept)
        exact |= {name: copy.digest() for name, copy in copies.items()}
        return values if all(exact[name] == value for name, value in guesses.items()) else None

    def _key(self, place: int, names: Sequence[str]) -> Hashable:
        self._learn(names)
        # Routes can share their step and differ in an earlier part, so a whole result is filed under all the engines.
        tokens = [item.token for item in (self.route.engines if place < 0 else [self.route.engines[place]])]
        return *tokens, *map(self._keys.__getitem__, names)

    def _learn(self, names: Sequence[str]) -> None:
        for name in [name for name in names if name not in self._keys]:
            tensor, i = self._values[name], int(name.partition("_")[2])
            if name in self._remote:
                self._keys[name] = readback.read_now(tensor)
            else:
                self._keys[name] = self.call.digest(i) if i < len(self.call.tensors) else digest(tensor)

    def _keep(self, part: str, key: Hashable, values: Sequence[Tensor]) -> None:
        # The caller may edit its inputs, and with them any result that is a view of one.
        kept = [value.clone() if aliases(value, self._tensors) else value for value in values]
        if (size := storage_bytes(kept)) <= (limit := self.route.plan.kept_bytes[part]):
            self.kept[part].put(key, kept, size, limit)

    def _run(self, place: int) -> Sequence[Tensor]:
        start = now()
        values = self.engines[place](*self.inputs(place))
        self.route.choices[place].count(math.inf if self._remote else now() - start)
        return values


def route_key(recording: Recording, held: Sequence[Tensor]) -> RouteKey:
    """The same operations on other layers, such as another LoRA's, have a route of their own."""
    return recording.key, hash(tuple([id(tensor) for tensor in held if isinstance(tensor, torch.nn.Parameter)]))


def number_tensor(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def name_weights(pattern: Pattern, weights: Weights, merged: Mapping[str, float]) -> dict[str, Weight]:
    """Name the tensors and the merged numbers as a rewritten graph does."""
    places, _ = pattern.divide(range(len(weights.tensors) + len(pattern.state)))
    named = dict(zip((f"weight_{i}" for i in places), map(Weight, weights.tensors, weights.digests), strict=True))
    return named | {f"weight_{name}": Weight(number_tensor(value), value) for name, value in merged.items()}
