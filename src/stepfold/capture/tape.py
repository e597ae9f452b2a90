"""The steps of a call that is under way.

For as long as they are those of a known recording, the arithmetic is left out and the code gets empty tensors: a *dry
run*. An engine then fills the few that outlive the call. At the first difference the tape catches up on the arithmetic,
and the call goes on for real. Either way the Python runs exactly once.

Some recordings may also be followed at other sizes. That gives a new recording, still with no arithmetic.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from stepfold.base import torch_private
from stepfold.base.calls import CONSTANTS, is_dense, is_plain
from stepfold.base.machine import tf32
from stepfold.base.tensors import aliases, digest, lender_of
from stepfold.base.timing import now
from stepfold.capture import resizing
from stepfold.capture.aliases import Places, Swaps
from stepfold.capture.operations import facts, is_heavy
from stepfold.capture.recording import Exact, Layout, Recording, Scalar, Slot, Step, Values, told, varying
from stepfold.graph import QUANTISERS
from stepfold.graph.exchanges import exchange
from stepfold.graph.loans import borrowed
from stepfold.weights.inventory import Inventory
from stepfold.weights.lender import Lent
from stepfold.weights.packed import is_subclass, leaves

GRADIENTS = "gradients are on; call it under torch.no_grad() to use an engine"
IN_PLACE = "it edits an input or one of its own tensors in place"
UNSETTLED = "its weights are being rearranged by their first call"
# The layers whose results a call branches on run twice: for the host, and in the engine. They may be this share of it.
_MOST_DECIDING = 1 / 8
_PLAIN = (*CONSTANTS, torch.layout, torch.memory_format)
_slot_named = lru_cache(maxsize=2**15)(Slot)  # Recordings share them, as they do layouts.


class Unfit(Exception):
    """Says why no graph can stand for the call."""


class Tape:
    def __init__(
        self,
        inputs: Sequence[Tensor],
        known: Sequence[Recording],
        resizable: Collection[Recording],
        inventory: Inventory,
        speculates: bool,
    ) -> None:
        self.speculates = speculates  # The graph is to assume what the host learns, and confirm it by guards.
        self.following = list(known)  # those that match so far; none once the arithmetic is being done
        shapes = [(tensor.shape, tensor.stride()) for tensor in inputs]
        self.has_known_shapes = any(recording.inputs == shapes for recording in known)
        # Otherwise a recording that happens to share the first input's shape would push the others out.
        self._resizable, self._resized = resizable, bool(resizable) and not self.has_known_shapes
        self.fault = ""  # why there is no recording
        self.busy = False  # what is running is not the call's own code
        self.seconds = 0.0  # of arithmetic
        self.values: Any = Values(list(inputs), [], [], [], [])
        self.learnt: list[str] = []
        self.branches = 0  # times that the host has looked at what layers computed
        self._computed, self._traced = set[int](), 0  # that memory, as of so many steps
        self.outputs: list[Tensor] = []  # the result's tensors, then any others that outlive the call
        self.fills: list[int] = []  # those that between them cover all such memory
        self.keeps_tensors = False  # There are such others.
        self._copies: list[tuple[list[Tensor], int, Tensor]] = []  # of tensors that NumPy could edit meanwhile
        self._steps: list[Step] = []
        self._roots: list[int] = []
        self._slots: dict[int, tuple[ref[Tensor], int]] = {}
        self._made: dict[int, tuple[ref[torch.UntypedStorage], int]] = {}
        self._ours: set[int] = set()  # the tensors whose memory the call made
        self.inventory, self._places = inventory, Places(filter(is_dense, inventory.packed))
        self.swaps, self.hooks = Swaps(), Swaps()  # of weights that are on loan, and of the hooks that would move them
        self._placed: set[int] = set()  # other tensors that may be met again, or their views, as new objects

    @property
    def length(self) -> int:
        return len(self._steps)

    def cycles(self) -> int:
        """Count the times that a layer's result comes back to it, as in a sampling loop, for the layer with most."""
        weights = {step.first: 1 << i for i, step in enumerate(s for s in self._steps if s.op == "held")}
        behind, counts = Counter[int](), Counter[int]()  # by root, a bit for each layer that has gone into it
        for step in self._steps:
            roots = [self._roots[slot] for slot in step.reads]
            layers = reduce(or_, map(behind.__getitem__, roots), 0)
            for weight in [weights[root] for root in roots if root in weights] if is_heavy(step.op) else ():
                counts[weight] += bool(layers & weight)
                layers |= weight
            for slot in step.changes:
                behind[self._roots[slot]] |= layers
        return max(counts.values(), default=0)

    def finish(self, results: Sequence[Tensor]) -> Recording | None:
        """Return the known recording that the call followed, or a new one; or None, with a `fault`."""
        try:
            if any(digest(tensors[i]) != digest(copy) for tensors, i, copy in self._copies):
                raise Unfit(IN_PLACE)
            if self.fault:
                return None
            if self.speculates and any(tensor.requires_grad and tensor.grad_fn for tensor in results):
                raise Unfit(GRADIENTS)
            outputs = list(map(self._slot, results))
        except Unfit as reason:
            self.give_up(str(reason))
            return None
        layouts: list[Any] = [layout for step in self._steps for layout in step.outputs]
        alive = self._alive()
        for i, (tensor, slot) in enumerate(zip(results, outputs, strict=True)):
            if self._roots[slot] in alive and _covers(tensor, alive[self._roots[slot]]):
                self.fills.append(i)
                del alive[self._roots[slot]]
        self.fills += range(len(outputs), len(outputs) + len(alive))
        self.outputs = [*results, *(_on(storage, layouts[slot]) for slot, storage in alive.items())]
        outputs, self.keeps_tensors = [*outputs, *alive], bool(alive)
        recording = Recording(tuple(self._steps), tuple(self._roots), tuple(outputs))
        for known in self.following:
            if len(known.steps) == len(self._steps) and known.outputs == recording.outputs:
                if not self._resized:
                    return known
                if known.outline == recording.outline:
                    return recording
        self.catch_up()
        size = None if self.inventory.cached or self.speculates else recording.deciding_bytes
        if size is not None and size >= _MOST_DECIDING * self.inventory.nbytes:
            self.fault = "its control flow depends on the values in a tensor that its layers compute"
        elif recording.exchanges and any(recording.steps[i].op is exchange for i in recording.telling):
            self.fault = "its control flow depends on values that other ranks send"
        return None if self.fault else recording

    def number_of(self, tensor: Tensor) -> int | None:
        """Return None if the call has not met it."""
        known = self._slots.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def root_of(self, tensor: Tensor) -> int | None:
        """Return the number of the tensor whose memory this one uses, if the call has met it."""
        return None if (slot := self.number_of(tensor)) is None else self._roots[slot]

    def fill(self, outputs: Sequence[Tensor]) -> None:
        """Put an engine's results into the tensors that outlive the call."""
        with torch.inference_mode():
            for i in self.fills:
                self.outputs[i].copy_(outputs[i])
        self.following = []

    def catch_up(self) -> None:
        """Do the arithmetic that a dry run has left out."""
        if self.following:
            alive, start = self._alive(), now()
            recording = Recording(tuple(self._steps), tuple(self._roots), ())
            held, inputs = list(self.values.held), list(self.values.input)
            for given, i, copy in self._copies:
                (held if given is self.values.held else inputs)[i] = copy
            with torch.inference_mode(), self.swaps.lifted():
                tensors = recording.replay(self.values._replace(input=inputs, held=held), alive)
                for slot, storage in alive.items():
                    _on(storage, recording.layouts[slot]).copy_(tensors[slot])
            self.following, self.seconds = [], self.seconds + now() - start

    def give_up(self, reason: str) -> None:
        """Let the rest of the call run unrecorded."""
        self.fault = self.fault or reason
        with self.aside():
            self.catch_up()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What runs in this block is not recorded, and guards know nothing of it."""
        busy = self.busy
        try:
            self.busy = True
            yield
        finally:
            self.busy = busy

    def borrow(self, ticket: Tensor) -> Lent:
        """Take a loan of all that a lender has. A dry run gets empty tensors, and nothing moves."""
        with self.aside():
            lender, start = lender_of(ticket), now()
            held = None if self.fault else _slot_named(self._slot(ticket))
            places = range(len(self._steps), len(self._steps) + len(lender.layouts or ()))
            dry = bool(self.following and places) and all(known.telling.isdisjoint(places) for known in self.following)
            if dry:
                tensors, give_back = [layout.empty() for layout in lender.layouts], None
            else:
                with self.swaps.lifted():
                    tensors, give_back = lender.fetch(None)
                lender.wait()
                lender.layouts, self.seconds = list(map(Layout.of, tensors)), self.seconds + now() - start
            slots = self._lend(ticket, held, tensors, dry) if held else []

        def end() -> None:
            self._placed.difference_update(slots)
            if give_back:
                give_back()

        return tensors, end

    def forget(self, weight: Tensor) -> None:
        """Take note that a weight is about to get other contents."""
        self._slots.pop(id(weight), None)

    def expect(self, value: Tensor) -> None:
        """Take note that a tensor of the call's will be met again as another object."""
        self._places.wanted = True
        for leaf in leaves(value):
            if (known := self._slots.get(id(leaf))) and known[0]() is leaf:
                self._places.add(leaf, known[1])

    def _lend(self, ticket: Tensor, held: Slot, tensors: Sequence[Tensor], dry: bool) -> list[int]:
        self._places.wanted, following = True, self.following
        turn, alone = len(self._steps), lender_of(ticket).alone
        slots = [self._source("borrowed", (held, i, turn, alone), tensor) for i, tensor in enumerate(tensors)]
        for i, (slot, tensor) in enumerate(zip(slots, tensors, strict=True)):
            self._placed.add(slot)
            self._places.add(tensor, slot)
            if dry and self.following:  # If the dry run ends during the loan, they get their values.
                self._made[id(tensor.untyped_storage())] = ref(tensor.untyped_storage()), slot
            elif dry and following:
                with self.swaps.lifted():
                    tensor.copy_(borrowed(ticket, i, turn, alone))
        return slots

    def _apply(self, step: Step, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Take one step: for real, unless the recordings that are being followed need no value from it."""
        place = len(self._steps)
        if self._follow(step, 4) and not any(place in known.telling for known in self.following):
            known: Any = self.following[0].steps[place]
            if _needs_no_run(known) and (known := self._at_this_size(known, step, args, kwargs)):
                tensors = [layout and layout.empty() for layout in known.outputs]
                self._add(known, tensors)
                return tensors if known.many else next(iter(tensors), None)
        start = now()
        value = function(*args, **kwargs)
        self.seconds += now() - start
        many = isinstance(value, (list, tuple))
        tensors = list(value) if many else [value]
        same = bool(args) and value is args[0] and not facts(step.op).reshapes
        if same or step.written is not None or not any(isinstance(item, Tensor) for item in tensors):
            tensors = []
        elif not all(item is None or (isinstance(item, Tensor) and is_plain(item)) for item in tensors):
            self.give_up(f"{step.op} gives something other than ordinary dense tensors")
            return value
        given = [
            item for group in args for item in (group if type(group) is list else [group]) if isinstance(item, Tensor)
        ]
        bases = [next((self._slot(x) for x in given if t is not None and aliases(t, [x])), None) for t in tensors]
        # Nothing says whether the sizes that another library's operation gives depend on values. Indices often do.
        library = getattr(step.op, "namespace", "aten")
        integers = [t for t in tensors if t is not None and not t.is_floating_point()] if library != "aten" else []
        integers = [] if step.op is exchange else integers
        tells = step.tells or any(t.itemsize > 1 or library not in QUANTISERS for t in integers)
        layouts = tuple([item if item is None else Layout.of(item) for item in tensors])
        text = json.dumps(None if tensors else value, default=str) if tells and self.speculates else ""
        step = Step(*step[:4], len(self._roots), layouts, many, tuple(bases), step.written, tells, text)
        if tells:
            self.learnt.append(told(value))
            self.branches += not (self.following or self.speculates) and self._is_computed(step.reads)
        self._add(step, tensors)
        self._follow(step, len(step), place)
        return value

    def _is_computed(self, slots: Iterable[int]) -> bool:
        """Tell whether a product or a convolution has gone into any of these tensors."""
        root = self._roots.__getitem__
        for step in self._steps[self._traced :]:
            if is_heavy(step.op) or not self._computed.isdisjoint(map(root, step.reads)):
                self._computed.update(map(root, step.changes))
        self._traced = len(self._steps)
        return not self._computed.isdisjoint(map(root, slots))

    def _varies(self, slot: int) -> bool:
        return self._roots[slot] in varying(self._steps, self._roots)

    def _at_this_size(self, known: Step, step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Step | None:
        """Return None for a step that has to run after all."""
        if not self._resized:
            return known
        if step.op.is_view:  # Only a run tells whether it copies, and it may copy empty values.
            return None
        outputs = resizing.infer(known, args, kwargs) if known.outputs else ()
        if outputs is None:
            self.catch_up()
        return (
            None
            if outputs is None
            else known._replace(args=step.args, kwargs=step.kwargs, setting=step.setting, outputs=outputs)
        )

    def _follow(self, step: Step, fields: int, place: int | None = None) -> bool:
        """Keep the recordings whose step agrees in its first fields. If none does, the dry run is over."""
        if not self.following:
            return False
        place, head = len(self._steps) if place is None else place, step[:fields]
        running = [known for known in self.following if place < len(known.steps)]
        left = [] if self._resized else [known for known in running if known.steps[place][:fields] == head]
        if not left:
            others = [known for known in running if known in self._resizable]
            left = [known for known in others if resizing.resembles(known.steps[place], step, fields > 4)]
            self._resized = True
        if not left:
            self.catch_up()
        self.following = left
        return bool(left)

    def _add(self, step: Step, tensors: Sequence[Any], ours: bool = True) -> None:
        for tensor, base in zip(tensors, step.bases, strict=True):
            slot = len(self._roots)
            self._roots.append(slot if base is None else self._roots[base])
            if tensor is not None:
                self._slots[id(tensor)] = ref(tensor), slot
                if ours and base is None:
                    storage = tensor.untyped_storage()
                    self._made[id(storage)] = ref(storage), slot
                    self._ours.add(slot)
                if self._places.wanted and self._may_be_rewrapped(slot):
                    self._places.add(tensor, slot)
        self._steps.append(step)

    def _may_be_rewrapped(self, slot: int) -> bool:
        return (root := self._roots[slot]) in self._ours or root in self._placed

    def _source(self, kind: str, what: Any, tensor: Tensor, ours: bool = False) -> int:
        setting = None if self._steps else (tf32(), torch.get_num_threads())  # Engines are made for these.
        if self.following and kind in ("input", "held") and _may_be_an_arrays(tensor):
            self._copies.append((getattr(self.values, kind), what, tensor.clone()))
        step = Step(kind, (what,), (), setting, len(self._roots), (Layout.of(tensor),), False, (None,))
        self._follow(step, len(step))
        self._add(step, [tensor], ours)
        return step.first

    def _slot(self, tensor: Tensor) -> int:
        if tensor.requires_grad and torch.is_grad_enabled() and not self.speculates:
            raise Unfit(GRADIENTS)
        known = self._slots.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if not is_dense(tensor):
            raise Unfit(f"it reads a {type(tensor).__name__} that is not an ordinary dense tensor")
        if self._places.wanted:
            if (slot := self._places.slot(tensor)) is not None and self._may_be_rewrapped(slot):
                return slot
            if (owner := self._places.owner(tensor)) is not tensor:
                return self._slot(owner)
        made = self._made.get(id(storage := tensor.untyped_storage()))
        if made and made[0]() is storage:
            raise Unfit("it wraps a tensor's memory in another tensor")
        self.values.held.append(tensor)
        self._placed.update([len(self._roots)] if is_subclass(tensor) else ())
        return self._source("held", len(self.values.held) - 1, tensor)

    def _is_state(self, tensor: Tensor) -> bool:
        """Tell a tensor of a cache's, which has its values even in a dry run."""
        if not (is_plain(tensor) and self.inventory.is_state(tensor)) or aliases(tensor, self.values.input):
            return False
        made = self._made.get(id(storage := tensor.untyped_storage()))
        known = self._slots.get(id(tensor))
        if (made and made[0]() is storage) or (known and known[0]() is tensor and self._may_be_rewrapped(known[1])):
            return False
        return self._places.slot(tensor) is None and self._places.owner(tensor) is tensor

    def _scalar(self, value: float) -> Scalar:
        self.values.scalars.append(value)
        return Scalar(len(self.values.scalars) - 1, type(value))

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is int or kind is Scalar or value is None:
            return value
        if isinstance(value, Tensor):
            return _slot_named(self._slot(value))
        if isinstance(value, (list, tuple)):
            return tuple([self._encode(item) for item in value])
        if not isinstance(value, _PLAIN):
            raise Unfit(f"an operation takes a {kind.__name__}, which a graph cannot hold")
        return Exact(repr(value)) if kind in (float, bool, complex) else value

    def _alive(self) -> dict[int, torch.UntypedStorage]:
        """Return the memory that the call has made and something still refers to, by its first tensor."""
        found = {slot: storage() for storage, slot in self._made.values()}
        return {slot: storage for slot in sorted(found) if (storage := found[slot]) is not None and storage.nbytes()}


def _needs_no_run(step: Any) -> bool:
    """Tell an assertion, an edit in place, or a step whose results have memory of their own."""
    asserts = not torch_private.schema(step.op).returns
    return asserts or step.written is not None or bool(step.outputs and all(base is None for base in step.bases))


def _may_be_an_arrays(tensor: Tensor) -> bool:
    """Memory that NumPy shares cannot be resized. Nor can a mapped checkpoint's, which is too large to copy."""
    return type(tensor) is Tensor and tensor.nbytes <= 2**22 and not tensor.untyped_storage().resizable()


def _covers(tensor: Tensor, storage: torch.UntypedStorage) -> bool:
    """Tell whether a tensor has each element of its memory exactly once."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.nbytes == storage.nbytes() and tensor.permute(order).is_contiguous()


def _on(storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    empty: Any = torch.empty(0, dtype=layout.dtype, device=layout.device)
    return empty.set_(storage, 0, layout.shape, layout.strides)
