"""Find where a library widens a packed weight, and put `unpack` there, which kernels can do inside a product.

A widening is known by what it does. It reads one tensor of bytes and at most one of scales, and its size says which
formats it could be. Its operations are run on a few rows of random data, once for each distinct widening, and a format
must give the same bits. Anything else stays as the library wrote it.
"""

import logging
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.base.torch_private import without_autocast
from stepfold.errors import summarise
from stepfold.graph import ancestors, arguments, aten, emit, is_tensor, is_view, spec
from stepfold.graph.layouts import LAYOUTS, RUN
from stepfold.graph.packed import random_blocks, unpack
from stepfold.passes.dependence import fleeting, is_stored, weights_only

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_COPYING = (aten.to, aten._to_copy, aten.cat, aten.stack, aten.gather, aten.index, aten.embedding)
_PROBE_ROWS = 16


class _Origin(NamedTuple):
    """What a node is made from. Nodes with the same `form` do the same to their data and scale."""

    form: int
    data: Node | None = None
    scale: Node | None = None


class _Format(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    compute: torch.dtype
    transposed: bool


def find_packed(graph: Graph) -> int:
    origins, count = _origins(graph), 0
    formats: dict[int, _Format | None] = {}
    for node in reversed(origins):  # The longest widening comes first.
        form, data, scale = origins[node]
        if data is None:
            continue
        if node.users and form not in formats:
            formats[form] = _identify(node, data, scale)
        if node.users and (found := formats[form]):
            node.replace_all_uses_with(_emit_unpack(node, data, scale, found))
            count += 1
        if not node.users:
            graph.erase_node(node)
    return count


def _origins(graph: Graph) -> dict[Node, _Origin]:
    """Describe the nodes that read no weight, and those that read one packed weight and at most one other tensor."""
    origins: dict[Node, _Origin] = {}
    if not (fixed := fleeting(graph)):
        return origins
    fixed |= weights_only(graph)
    forms: dict[Hashable, int] = {}
    for node in graph.nodes:
        if node not in fixed:
            continue
        inputs, like = node.all_input_nodes, node.meta.get("spec")
        read = [data for item in inputs if item in origins and (data := origins[item].data)]
        data = max(read, key=lambda item: spec(item).nbytes) if len(read) > 1 else next(iter(read), None)
        if is_stored(node) or (data and like and like.device != spec(data).device):
            if spec(node).dtype.itemsize == 1 and spec(node).shape:
                origins[node] = _Origin(forms.setdefault(like, len(forms)), node)
            continue
        inside = {item: origins[item] for item in inputs if item in origins and origins[item].data in (data, None)}
        scales = {inside[item].scale if item in inside else item for item in inputs} - {None}
        if len(scales) > (data is not None) or not all(map(is_tensor, scales)):
            continue
        names: dict[Node, Any] = {item: (inside[item].form,) if item in inside else spec(item) for item in inputs}
        form = node.target, repr(map_arg((node.args, node.kwargs), names.__getitem__)), like
        origins[node] = _Origin(forms.setdefault(form, len(forms)), data, *scales)
    return origins


def _identify(node: Node, data: Node, scale: Node | None) -> _Format | None:
    for kind, transposed in _candidates(node, data, scale):
        outputs, inputs = spec(node).shape[:: -1 if transposed else 1]
        # Fewer rows will do, if each tensor can be cut in proportion.
        leading = [next((size for size in spec(item).shape if size > 1), 0) for item in (data, scale) if item]
        common = math.gcd(outputs, *leading)
        cut = max(i for i in range(1, max(1, outputs // _PROBE_ROWS) + 1) if common % i == 0)
        shape, noise = (outputs // cut, inputs), torch.Generator().manual_seed(0)
        blocks = random_blocks(kind, shape, noise).view(spec(data).dtype)
        given = {data: blocks.reshape(_cut(spec(data).shape, cut)).to(spec(data).device)}
        if scale:
            values = torch.randn(_cut(spec(scale).shape, cut), generator=noise, dtype=torch.float32, device="cpu")
            given[scale] = (values / 64).to(spec(scale).device, spec(scale).dtype)
        with without_autocast():
            if (expected := _run(node, given, cut)) is None:
                continue
            scales = given[scale].reshape(_scale_shape(given[scale].numel(), shape[0])) if scale else None
            for compute in _FLOATS:
                ours = unpack(given[data], scales, kind, shape, compute, spec(node).dtype)
                if torch.equal(ours.t() if transposed else ours, expected):
                    return _Format(kind, (outputs, inputs), compute, transposed)
    return None


def _candidates(node: Node, data: Node, scale: Node | None) -> Iterator[tuple[str, bool]]:
    """Yield the formats that have the right sizes, and whether the node would be the matrix transposed."""
    if not is_tensor(node) or len(spec(node).shape) != 2 or spec(node).dtype not in _FLOATS or not spec(node).numel:
        return
    if scale and spec(scale).dtype not in _FLOATS:
        return
    for transposed, (kind, layout) in product((False, True), LAYOUTS.items()):
        outputs, inputs = spec(node).shape[:: -1 if transposed else 1]
        if inputs % layout.size or outputs * inputs // layout.size * layout.nbytes != spec(data).nbytes:
            continue
        if scale:
            rows, runs = _scale_shape(count := spec(scale).numel, outputs)
            if layout.step is not None or rows * runs != count or (runs > 1 and inputs % (runs * RUN)):
                continue
        yield kind, transposed


def _scale_shape(count: int, outputs: int) -> tuple[int, int]:
    return (1, 1) if count == 1 else (outputs, count // outputs)


def _cut(shape: Any, cut: int) -> list[int]:
    """Divide the first size that is more than one."""
    first = next((i for i, size in enumerate(shape) if size != 1), None)
    return [size // cut if i == first else size for i, size in enumerate(shape)]


def _run(last: Node, given: dict[Node, Tensor], cut: int) -> Tensor | None:
    """Compute a node for a part of the matrix's rows. Return None if it does not treat all rows alike."""
    values: dict[Node, Any] = dict(given)
    smaller = set(given)
    for node in sorted(ancestors([last], given) - given.keys()):
        args, kwargs = node.args, node.kwargs
        if not smaller.isdisjoint(node.all_input_nodes):
            smaller.add(node)
            if not _is_local(node):
                return None
            named = arguments(node) if hasattr(node.target, "overloadpacket") else {}
            if not named.keys().isdisjoint(("shape", "size")):
                args, kwargs = (), named | {name: _cut(named[name], cut) for name in ("shape", "size") if name in named}
        args, kwargs = map_arg((args, kwargs), values.__getitem__)
        try:
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, IndexError, ValueError) as error:
            logging.getLogger("stepfold").info("A packed weight keeps its library's code: %s", summarise(error))
            return None
        if node in smaller and is_tensor(node) and values[node].numel() * cut != spec(node).numel:
            return None
    return values[last]  # type: ignore[no-any-return]


def _is_local(node: Node) -> bool:
    """Tell whether a few rows show what an operation does. They would hide a `roll`, for one."""
    target: Any = node.target
    known = torch.Tag.pointwise in getattr(target, "tags", ()) or getattr(target, "overloadpacket", None) in _COPYING
    return known or is_view(node) or getattr(target, "namespace", None) != "aten"


def _emit_unpack(node: Node, data: Node, scale: Node | None, found: _Format) -> Node:
    like = spec(node).reshaped(*found.shape)
    if scale:
        shape = _scale_shape(spec(scale).numel, found.shape[0])
        if spec(scale).shape != shape:
            scale = emit(node, aten.reshape.default, scale, shape, like=spec(scale).reshaped(*shape))
        if spec(scale).device != like.device:  # A number on the host can scale a tensor anywhere.
            moved = replace(spec(scale), device=like.device)
            scale = emit(node, aten._to_copy.default, scale, device=like.device, like=moved)
    matrix = emit(node, unpack, data, scale, found.kind, found.shape, found.compute, like.dtype, like=like)
    return emit(node, aten.t.default, matrix, like=spec(node)) if found.transposed else matrix
