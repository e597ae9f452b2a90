"""Find traces that between them hold for every call that a stage has had."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfold.base.accuracy import check
from stepfold.base.calls import Call, copy_call
from stepfold.base.libraries import is_managed
from stepfold.errors import StageError, StepfoldError
from stepfold.files.exportable import Example, RejectedError, run_example
from stepfold.files.manifest import Entry
from stepfold.files.naming import Arguments
from stepfold.files.trace import Trace, free_sizes, trace
from stepfold.graph.expr import holds, names
from stepfold.runtime.stage import Stage
from stepfold.runtime.ways import MAX_NUMBERS, Way, Ways
from stepfold.weights.inventory import Inventory
from stepfold.weights.packed import is_wrapper

MAX_TRACES = 16  # Each may become a file with all the weights.
_FEWER = "restore it, accelerate it again, and make only the calls that the files are for"


@dataclass(frozen=True)
class Seen:
    """A call that the stage has had."""

    way: Way
    numbers: Sequence[float]
    arguments: Arguments


@dataclass(frozen=True)
class Traced:
    call: Call
    example: Example
    trace: Trace
    titles: dict[str, str]  # the argument for each of the graph's inputs and numbers
    entry: Entry  # with no file yet


def calls_to_write(stage: Stage, ways: Ways) -> list[Seen]:
    """Return the calls, the newest first; or none for a loop. Refuse what needs no trace to be refused."""
    if ways.missed:
        raise StageError(f"{ways.missed}; {_FEWER}")
    if not any(ways):
        raise StageError(f"{stage.tally.reason or 'no call of it has returned'}; run one ordinary request first")
    if all(way.is_loop for way in ways):
        if not all(way.reached_submodules for way in ways):
            raise StageError("it is a loop, whose layers are seen from its second call on; run each request again")
        return []
    if is_managed(stage.module):
        raise StageError("a hook offloads, casts or caches between its layers; export a model without it")
    if not all(map(is_wrapper, Inventory(stage.module).packed)):
        raise StageError("a file cannot hold its GGUF or bitsandbytes weights; export the model with dense ones")
    signature = inspect.signature(stage.original)
    seen = [
        Seen(way, numbers, Arguments(way.outline(numbers), signature, way.autocast))
        for way in ways
        for numbers in reversed(list(way.numbers.values()))
    ]
    for name, value in (pair for item in seen for pair in item.arguments.objects.items()):
        raise StageError(f"`{name}` is a {type(value).__name__}, which a file cannot take; {_FEWER}")
    return seen


def cover(stage: Stage, module_path: str, seen: Sequence[Seen], dynamic: bool) -> list[Traced]:
    """Return the traces. The first is for the newest call."""
    varying, found = None if dynamic else _varying(seen), list[Traced]()
    # Export fixes any size that is 1 in its example, so other calls make better examples.
    pending = sorted(seen, key=lambda item: sum(shape.count(1) for shape in _shapes(item).values()))
    rejected: list[tuple[Seen, RejectedError]] = []
    changed = False
    while pending:
        first, *pending = pending
        try:
            with first.way.casting():
                found.append(traced := _trace_call(stage, module_path, first, pending, varying))
        except RejectedError as error:  # The module has changed since, and that is no longer a way to call it.
            if not first.way.has_values:
                raise StageError(
                    f"a call was too large to keep, and made-up values fail ({error}); {_FEWER}"
                ) from error
            rejected.append((first, error))
            continue
        covered = [first, *(item for item in pending if traced.entry.is_for(item.arguments))]
        for slots, item in {tuple(item.arguments.slots.values()): item for item in covered}.items():
            if len(set(slots)) < len(slots):
                _refuse_identity_tests(traced, item)
        changed |= any(_did_otherwise(item, traced) for item in covered)
        pending = [item for item in pending if not traced.entry.is_for(item.arguments)]
        if len(found) + _least_needed(traced.entry, pending) > MAX_TRACES:
            raise StageError(f"its calls would need more than {MAX_TRACES} files, each with its weights; {_FEWER}")
    if not found:
        raise rejected[0][1]
    for item in (item for item in seen if item.way.more_numbers):
        entry = next((traced.entry for traced in found if traced.entry.is_for(item.arguments)), None)
        if entry and any(names(guard).intersection(entry.numbers.values()) for guard in entry.guards):
            raise StageError(f"its operations depend on numbers that took more than {MAX_NUMBERS} values; {_FEWER}")
    for item, failure in rejected[:1]:
        given = ", ".join([*item.arguments.values, *item.arguments.fixed])
        warnings.warn(f"{stage.tally.name} is not written for an earlier call with {given}: {failure}", stacklevel=2)
    if changed:
        warnings.warn(
            f"{stage.tally.name} has changed since an earlier call, and is written only as it is now; if an attribute "
            "chooses what it does, make that an argument, or export each setting to a folder of its own",
            stacklevel=2,
        )
    return sorted(found, key=lambda traced: not traced.entry.is_for(seen[0].arguments))


def _trace_call(
    stage: Stage, module_path: str, seen: Seen, others: Sequence[Seen], varying: set[tuple[str, int]] | None
) -> Traced:
    call = copy_call(seen.way.call(seen.numbers))
    arguments = Arguments(call, inspect.signature(stage.original), seen.way.autocast)
    titles = {slot: name for name, slot in arguments.slots.items()}
    example = run_example(stage.original, call)
    dimensions = [(i, d) for i, tensor in enumerate(call.tensors) for d in range(tensor.ndim)]
    free = {(i, d) for i, d in dimensions if varying is None or (titles[f"input_{i}"], d) in varying}

    def traced_on(traced_call: Call) -> Traced:
        found = trace(example, traced_call, free)
        number_guards = [guard for guard in found.number_guards if names(guard) <= titles.keys()]
        entry = Entry(
            file="",
            module=module_path,
            method=stage.method,
            shapes={titles[f"input_{i}"]: shape for i, shape in enumerate(found.shapes)},
            numbers={name: slot for slot, name in titles.items() if slot.startswith("number")},
            fixed={name: repr(value) for name, value in arguments.fixed.items()},
            guards=[*(guard for guard in found.size_guards if not _only_excludes_one(guard)), *number_guards],
            outputs=[],
            types=arguments.types,
            autocast=arguments.autocast,
        )
        return _guard_sizes_of_one(Traced(call, example, found, titles, entry), [seen, *others])

    single = [varying is None and tensor.ndim > 0 and len(tensor) == 1 for tensor in call.tensors]
    traced = None
    if any(single):
        doubled = [torch.cat([x, x]) if one else x for x, one in zip(call.tensors, single, strict=True)]
        # A model may take only one item. The manifest then shows a fixed batch.
        with contextlib.suppress(StepfoldError):
            traced = traced_on(copy_call(call, doubled))
    return traced if traced and traced.entry.is_for(arguments) else traced_on(call)


def _did_otherwise(seen: Seen, traced: Traced) -> bool:
    done = [counts for numbers, counts in list(seen.way.recorded.values()) if numbers == repr(seen.numbers)]
    return any(counts != traced.example.arithmetic for counts in done)


def _refuse_identity_tests(traced: Traced, seen: Seen) -> None:
    """A file has an input for each argument, even where two were one tensor."""
    call = seen.way.call(seen.numbers)
    try:
        with seen.way.casting():
            check(traced.example.run(call).tensors, traced.example.run(copy_call(call)).tensors, traced.trace.limit)
    except StageError as error:
        raise StageError(
            "it acts otherwise when two arguments are one tensor, which a file cannot see; pass a flag for that"
        ) from error


def _guard_sizes_of_one(traced: Traced, seen: Sequence[Seen]) -> Traced:
    """Export assumes that every free size is at least 2. Its graph holds for 1 too, unless the code looks for that."""
    excluded: set[str] = set()
    tried: set[frozenset[str]] = set()
    for ones, call in _calls_with_ones(traced, seen):
        if ones not in tried and excluded.isdisjoint(ones):
            tried.add(ones)
            excluded |= set() if _agrees(traced, call()) else ones
    guards = [*traced.entry.guards, *(("ge", size, 2) for size in sorted(excluded))]
    return replace(traced, entry=replace(traced.entry, guards=guards))


def _calls_with_ones(traced: Traced, seen: Sequence[Seen]) -> Iterator[tuple[frozenset[str], Callable[[], Call]]]:
    """Yield some free sizes, and a function that makes a call in which they are 1."""
    found, entry = traced.trace, traced.entry
    sizes = free_sizes(found.shapes, traced.call.tensors)
    ties = [set(guard[1:]) for guard in entry.guards if guard[0] == "eq" and {*guard[1:]} <= sizes.keys()]
    guards = tuple(guard for guard in entry.guards if names(guard) <= sizes.keys())
    for size in sizes:
        ones = {size}
        for _ in ties:
            ones = ones.union(*(tie for tie in ties if tie & ones))
        if holds(guards, sizes | dict.fromkeys(ones, 1)):
            cuts = [tuple(slice(1 if item in ones else None) for item in shape) for shape in found.shapes]
            tensors = [tensor[cut] for tensor, cut in zip(traced.call.tensors, cuts, strict=True)]
            yield frozenset(ones), partial(copy_call, traced.call, tensors)
    for item in seen:
        if entry.is_for(item.arguments):
            given = free_sizes(entry.shapes.values(), [item.arguments.values[name] for name in entry.shapes])
            if ones := {name for name, size in given.items() if size == 1}:
                yield frozenset(ones), partial(_in_order, traced, item)


def _in_order(traced: Traced, item: Seen) -> Call:
    """Return the traced call with the tensors of another, whose arguments may have come in another order."""
    tensors, slots = item.way.call(item.numbers).tensors, item.arguments.slots
    places = [slots[traced.titles[f"input_{i}"]].removeprefix("input_") for i in range(len(traced.call.tensors))]
    return copy_call(traced.call, [tensors[int(place)] for place in places])


def _agrees(traced: Traced, call: Call) -> bool:
    try:
        expected = traced.example.run(call).tensors
        check(traced.trace.run(call, traced.example.weights), expected, traced.trace.limit)
    except RejectedError:  # The model has no answer to differ from.
        return True
    except (StageError, RuntimeError, IndexError):  # The manifest then shows the guard.
        return False
    return True


def _only_excludes_one(guard: Any) -> bool:
    return isinstance(guard, tuple) and isinstance(guard[1], str) and (guard[0], *guard[2:]) in (("ge", 2), ("ne", 1))


def _shapes(item: Seen) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in item.arguments.values.items() if isinstance(value, Tensor)}


def _varying(seen: Sequence[Seen]) -> set[tuple[str, int]]:
    """Return the (argument, dimension) pairs that have had several sizes. A picture's two sides vary together."""
    first: dict[tuple[str, int], tuple[int, ...]] = {}
    found: set[tuple[str, int]] = set()
    for name, shape in (pair for item in seen for pair in _shapes(item).items()):
        differing = {d for d, size in enumerate(first.setdefault((name, len(shape)), shape)) if size != shape[d]}
        picture = {len(shape) - 2, len(shape) - 1} if len(shape) >= 4 else set()
        found |= {(name, d) for d in differing | (picture if differing & picture else set())}
    return found


def _least_needed(entry: Entry, pending: Sequence[Seen]) -> int:
    """Count the traces still to come, by the sizes and numbers that this one could not leave free."""
    pinned = {guard[1] for guard in entry.guards if guard[0] == "eq"}
    numbers = [name for name, slot in entry.numbers.items() if slot in pinned]
    sizes = [(name, d) for name, shape in entry.shapes.items() for d, n in enumerate(shape) if type(n) is int and n > 1]
    alike = [(item.arguments.values, _shapes(item)) for item in pending if entry.has_form(item.arguments)]
    kinds = {(*map(values.get, numbers), *(shapes[name][d : d + 1] for name, d in sizes)) for values, shapes in alike}
    return max(len(kinds), bool(pending))
