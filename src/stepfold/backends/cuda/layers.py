"""Passes for the heavy layers. Each leaves its elementwise remainder, such as a bias, for `fusion`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.backends.cuda.formulas import activation, is_plain
from stepfold.backends.cuda.kernels.attention import attend
from stepfold.backends.cuda.kernels.convolution import convolve_doubled, doubled, patches, phase_kernels
from stepfold.backends.cuda.kernels.group_norm import group_affine
from stepfold.backends.cuda.kernels.linear import activated_linear, deep_linear
from stepfold.backends.cuda.kernels.packed import packed_linear, widened
from stepfold.graph import arguments, aten, calls, emit, is_random, spec, substitute
from stepfold.graph.cost import flops
from stepfold.graph.layouts import RUN
from stepfold.graph.packed import unpack
from stepfold.passes.dependence import weights_only
from stepfold.passes.frames import doubles, per_axis, without_zero_padding

# Less arithmetic than this takes a few microseconds on any kernel, so a race would not pay.
MIN_FLOPS = 10**8
# With fewer pixels, a convolution's time goes to reading its weight, which phase kernels make larger.
MIN_DOUBLED_PIXELS = 2048
_HALVES = (torch.float16, torch.bfloat16)


def lower_upsampled(graph: Graph) -> int:
    count = 0
    for node, given in _layers(graph, aten.conv2d.default):
        if not doubles(given["input"]) or _geometry(given) != (3, 1, 1):
            continue
        x, weight = given["input"].args[0], given["weight"]
        if _pixels(x) >= MIN_DOUBLED_PIXELS:
            outputs, inputs = spec(weight).shape[:2]
            kernels = emit(node, phase_kernels, weight, like=spec(weight).reshaped(4 * outputs, inputs, 2, 2))
            substitute(node, emit(node, convolve_doubled, x, kernels, given["bias"], like=spec(node)))
            count += 1
    for node in [node for node in graph.nodes if is_plain(node) and doubles(node) and node.users]:
        if len(spec(node).shape) != 4:  # A video's frames may be doubled too.
            continue
        substitute(node, emit(node, doubled, node.args[0], like=spec(node)))
        count += 1
    return count


def absorb_padding(graph: Graph) -> int:
    count = 0
    for node, given in _layers(graph, aten.conv2d.default):
        x, (left, right, top, bottom) = without_zero_padding(given["input"], 2)
        if x is not given["input"] and (left, top) == (right, bottom):
            rows, columns = per_axis(given["padding"], 2)
            given |= {"input": x, "padding": (rows + top, columns + left)}
            node.args, node.kwargs = tuple(given.values()), {}
            count += 1
    return count


def lower_convolutions(graph: Graph) -> int:
    """cuDNN wants a channels-last copy of a weight. Where the windows are much smaller than that, copy them instead."""
    count = 0
    for node, given in _layers(graph, aten.conv2d.default):
        like, (x, weight, bias, *_) = spec(node), given.values()
        if len(like.shape) != 4:
            continue
        count += 1
        batch, channels, height, width = like.shape
        size, stride, padding = _geometry(given)
        # In fp32, cuDNN and cuBLAS have different switches for TF32.
        product = like.dtype in _HALVES and channels % 8 == 0 and spec(x).shape[1] % 8 == 0
        depth = spec(weight).numel // channels
        rows = like.reshaped(batch, height, width, depth)
        if product and (size, stride, padding) == (1, 1, 0):
            windows = emit(node, aten.permute.default, x, (0, 2, 3, 1), like=rows)
            windows = emit(node, aten.contiguous.default, windows, like=rows)
        elif product and (size, padding) == (3, 1) and 2 * _pixels(node) <= channels:
            windows = emit(node, patches, x, stride, height, width, like=rows)
        else:
            _part_bias(node, given)
            continue
        matrix = emit(node, aten.reshape.default, weight, (channels, depth), like=like.reshaped(channels, depth))
        layer = deep_linear if size == 3 else aten.linear.default
        result = emit(node, layer, windows, matrix, bias, like=like.reshaped(*rows.shape[:3], channels))
        substitute(node, emit(node, aten.permute.default, result, (0, 3, 1, 2), like=like))
    for node, given in _layers(graph, aten.conv3d.default):
        count += len(spec(node).shape) == 5 and _part_bias(node, given)
    return count


def _part_bias(node: Node, given: dict[str, Any]) -> bool:
    """ATen would add a convolution's bias in a kernel of its own. Apart, it can join what follows."""
    if given["bias"] is not None:
        like, shape = spec(node), (spec(node).shape[1], *[1] * (len(spec(node).shape) - 2))
        bare = emit(node, node.target, *(given | {"bias": None}).values(), like=like)  # type: ignore[arg-type]
        bias = emit(node, aten.reshape.default, given["bias"], shape, like=like.reshaped(*shape))
        substitute(node, emit(node, aten.add.Tensor, bare, bias, like=like))
    return given["bias"] is not None


def lower_group_norms(graph: Graph) -> int:
    """What is added to whole channels just before the norm, such as a bias and a time embedding, is absorbed."""
    count = 0
    for node, given in _layers(graph, aten.group_norm.default):
        x, like, shifts = given["input"], spec(node), list[Node]()
        if len(like.shape) < 3:
            continue
        count += 1
        while len(shifts) < 2 and len(x.users) == 1 and _shifts_channels(x):
            shifts.append(x.args[1])
            x = x.args[0]
        wide = replace(like, dtype=torch.float32)
        each = wide.reshaped(*like.shape[:2], *[1] * (len(like.shape) - 2))
        settings = (given[name] for name in ("num_groups", "weight", "bias", "eps"))
        both = emit(node, group_affine, x, *settings, *shifts, like=each.reshaped(2, *each.shape))
        scale, offset = (emit(node, aten.select.int, both, 0, i, like=each) for i in range(2))
        result = emit(node, aten.add.Tensor, emit(node, aten.mul.Tensor, x, scale, like=wide), offset, like=wide)
        substitute(node, emit(node, aten._to_copy.default, result, dtype=like.dtype, like=like))
    return count


def lower_attention(graph: Graph, prune: bool) -> int:
    count = 0
    for node, given in _layers(graph, aten.scaled_dot_product_attention.default):
        tensors = [given[name] for name in ("query", "key", "value")]
        query, key, value = (spec(item).shape for item in tensors)
        scale = query[-1] ** -0.5 if given["scale"] is None else given["scale"]
        if given["attn_mask"] is not None or given["is_causal"] or is_random(node) or not _is_heavy(node):
            continue
        same = len(query) == 4 and key == value and key == (*query[:2], key[2], query[3])
        if same and query[3] % 8 == 0 and query[3] <= 256 and spec(tensors[1]).numel < 2**28:
            substitute(node, emit(node, attend, *tensors, scale, prune, like=spec(node)))
            count += 1
    return count


def lower_activations(graph: Graph) -> int:
    """Join a linear layer with the activation, or the gate, that alone reads it. Splits must already be slices."""
    count = 0
    for node, given in _layers(graph, aten.linear.default):
        shape = spec(given["weight"]).shape
        last, kind, gate = _ending(node)
        if kind and _is_heavy(node) and len(shape) == 2 and len(spec(node).shape) > 1:
            bias = given["bias"]
            if shape[1] % 8 == spec(last).shape[-1] % 8 == 0 and (bias is None or spec(bias).shape == shape[:1]):
                substitute(last, emit(last, activated_linear, *given.values(), kind, gate, like=spec(last)))
                count += 1
    return count


def lower_packed(graph: Graph, bf16: bool = True) -> int:
    """Widen each packed weight inside its linear layer, with any activation after that; or else in one kernel.

    Unless the card has `bf16`, a weight that is stored, scaled or widened in that type is left to torch.
    """
    weights = [node for node in graph.find_nodes(op="call_function", target=unpack) if is_plain(node)]
    weights = [node for node in weights if spec(node).shape[1] % RUN == 0 and spec(node).numel < 2**31]
    weights = [node for node in weights if bf16 or not _unpacks_in_bf16(node)]
    for weight in weights:
        weight.target = widened
    for node, given in _layers(graph, aten.linear.default):
        x, weight, bias = given.values()
        plain = calls(weight, widened) and (bias is None or spec(bias).shape == spec(weight).shape[:1])
        if plain and spec(node).dtype in _HALVES and spec(x).dtype is spec(weight).dtype:
            last, kind, gate = _ending(node)
            if not kind or spec(last).shape[-1] % 8:
                last, kind, gate = node, None, None
            substitute(last, emit(last, packed_linear, x, *weight.args[:-1], bias, kind, gate, like=spec(last)))
    return len(weights)


def _unpacks_in_bf16(weight: Node) -> bool:
    *_, compute, dtype = weight.args
    return torch.bfloat16 in (compute, dtype, *(spec(node).dtype for node in weight.all_input_nodes))


def _ending(node: Node) -> tuple[Node, str | None, int | None]:
    """Return the node that ends a linear layer's activation, the kind of that, and which half is a gate."""
    users, width = list(node.users), spec(node).shape[-1:]
    if len(users) == 1:
        return users[0], activation(users[0]), None
    if len(users) == 2 and width and all(calls(user, aten.slice.Tensor) and len(user.users) == 1 for user in users):
        half, last = width[0] // 2, len(spec(node).shape) - 1
        halves = {user.args[2:]: user for user in users if user.args[1] in (-1, last)}
        ordered = [halves.get((0, half)), halves.get((half, 2 * half))]
        if None not in ordered and width[0] == 2 * half:
            readers = [next(iter(user.users)) for user in ordered]  # type: ignore[union-attr]
            for gate in range(2):
                product = readers[1 - gate]
                if calls(product, aten.mul.Tensor) and list(readers[gate].users) == [product]:
                    return product, activation(readers[gate]), gate
    return node, None, None


def _layers(graph: Graph, target: Any) -> Iterator[tuple[Node, dict[str, Any]]]:
    """Yield the nodes that call the target on floating tensors at each step, with their arguments."""
    fixed = weights_only(graph)
    for node in sorted(graph.find_nodes(op="call_function", target=target)):
        if node not in fixed and all(map(is_plain, (node, *node.all_input_nodes))):
            yield node, arguments(node)


def _is_heavy(node: Node) -> bool:
    return spec(node).dtype in _HALVES and flops(node) >= MIN_FLOPS


def _geometry(given: dict[str, Any]) -> tuple[int, ...]:
    """Return a convolution's kernel size, stride and padding; or zeros, unless it is plain and square."""
    pairs = [spec(given["weight"]).shape[2:], per_axis(given["stride"], 2), per_axis(given["padding"], 2)]
    plain = given["groups"] == 1 and per_axis(given["dilation"], 2) == (1, 1) and all(a == b for a, b in pairs)
    return tuple(pair[0] * plain for pair in pairs)


def _pixels(node: Node) -> int:
    return spec(node).numel // int(spec(node).shape[1])


def _shifts_channels(node: Any) -> bool:
    if not calls(node, aten.add.Tensor) or node.kwargs or not all(map(is_plain, node.args)):
        return False
    x, shift = map(spec, node.args)
    return x == spec(node) and set(shift.shape[2 - len(x.shape) :]) == {1}
