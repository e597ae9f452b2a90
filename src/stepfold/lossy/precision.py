"""Run chosen layers in a narrower type. This changes the result, so only a search with a floor applies it.

- `int8`, on the CPU: a scale for each row of the input, found as it runs, and for each output. Input channels are first
  evened out by the square root of their calibrated peaks (SmoothQuant, Xiao et al. 2022).
- `bf16`, on CPUs with instructions for it.
- `fp8`, on GPUs that have it: one scale for the weights, and one for the input from its calibrated peak.
- `fp16`, on the CPU, for 3x3 convolutions of small pictures. Their time goes largely to reading their transformed
  kernels, so only those are narrow. In int8 they would be no faster than the exact Winograd kernels.
"""

import base64
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stepfold.backends.cpu import kernels
from stepfold.graph import HALF_KERNELS, Spec, ancestors, arguments, aten, emit, literal, prune, spec, substitute
from stepfold.graph.cost import FLOPS_PER_BYTE, flops, node_work, work
from stepfold.graph.fp8 import FP8, fp8_linear, fp8_scale, to_fp8
from stepfold.passes.dependence import sources, weights_only

BYTES = {"int8": 1, "fp8": 1, "bf16": 2, "fp16": 2}
# Each layer's type, and the peak of each of its input channels in quarters of an octave.
Narrowing = Mapping[str, tuple[str, Sequence[int]]]

_MULTIPLE = 16
# The share of a product's time that each type saves, and the time that each launch costs, as arithmetic.
_SAVED = {"int8": 0.65, "bf16": 0.4, "fp8": 0.45}
_LAUNCH = {"cpu": 1e7, "cuda": 4e9}
# Inputs that calibration did not meet may be this much larger before fp8 clips them.
_HEADROOM = 2
# With more pixels in a batch, a convolution's arithmetic hides the reading of its kernels.
_FEW_PIXELS = 2048
# Those with fewer must have this share of a step's work.
_LEAST_HALVED = 0.25


def formats(device: torch.device) -> list[str]:
    """Return the types that this device's linear layers are faster in, narrowest first."""
    if device.type == "cuda":
        return ["fp8"] * (torch.cuda.get_device_capability(device) >= (8, 9))
    if device.type != "cpu" or not kernels.supported() or not torch.backends.mkldnn.is_available():
        return []
    return ["int8"] + ["bf16"] * torch.cpu._is_avx512_bf16_supported()


def half_kernels(graph: Graph) -> Narrowing:
    """Return the convolutions that gain from kernels in fp16, if they are worth another engine."""
    layers = _find_convolutions(graph)
    share = sum(node_work(node) for nodes in layers.values() for node in nodes) / max(1, work(graph))
    return dict.fromkeys(layers if share >= _LEAST_HALVED else (), ("fp16", ()))


def _find_convolutions(graph: Graph) -> dict[str, list[Node]]:
    layers = defaultdict[str, list[Node]](list)
    if kernels.supported() and graph.find_nodes(op="call_function", target=aten.conv2d.default):
        from stepfold.backends.cpu.kernels.simd import CONVERTS_FP16
        from stepfold.backends.cpu.lowering.convolution import candidates

        for node, given in candidates(graph, (3, 3)) if CONVERTS_FP16 else ():
            if given["storable"] and spec(node).numel <= _FEW_PIXELS * spec(node).shape[1]:
                layers[_name(given["weight"])].append(node)
    return layers


def _name(weight: Node) -> str:
    """Name a layer after the weights that it reads, which are the same in any recording of the stage."""
    # Slices of one weight differ in their arguments.
    steps = [item.args[1:] for item in sorted(ancestors([weight])) if item.target is aten.slice.Tensor]
    return "+".join(sorted(sources(weight))) + "".join(map(str, steps))


def find_layers(graph: Graph) -> dict[str, list[Node]]:
    """Return the linear layers that could be narrow, by name."""
    fixed, layers = weights_only(graph), defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        x, weight, bias = arguments(node).values()
        like = spec(weight)
        wanted = like.dtype is torch.float32 if like.device.type == "cpu" else like.dtype.itemsize in (2, 4)
        if (
            wanted
            and node not in fixed
            and weight in fixed
            and len(like.shape) == 2
            and spec(x).static
            and spec(node).numel
            and not any(size % _MULTIPLE for size in like.shape)
            and (bias is None or spec(bias).shape == like.shape[:1])
        ):
            layers[_name(weight)].append(node)
    return layers


def saving(node: Node, kind: str) -> float:
    """Estimate the work that a narrower type saves, after the passes over the layer's input and result."""
    device = spec(node).device.type
    if device != "cpu":
        return _SAVED[kind] * flops(node) - _LAUNCH[device]
    passes = FLOPS_PER_BYTE * (spec(node).nbytes + spec(arguments(node)["input"]).nbytes)
    return _SAVED[kind] * node_work(node) - passes - _LAUNCH[device]


def narrow_layers(graph: Graph, narrowing: Narrowing) -> int:
    """Return the bytes that the narrow weights take."""
    shared: dict[Any, Any] = {}
    nbytes = 0
    found = find_layers(graph) | _find_convolutions(graph) if narrowing else {}
    layers = {node: name for name, nodes in found.items() for node in nodes if name in narrowing}
    for name in set(layers.values()):
        node = next(node for node in layers if layers[node] == name)
        nbytes += BYTES[narrowing[name][0]] * spec(arguments(node)["weight"]).numel
    for node in sorted(layers):
        if narrowing[layers[node]][0] == "fp16":
            node.meta[HALF_KERNELS] = True
        else:
            substitute(node, emit_narrow(node, arguments(node)["input"], *narrowing[layers[node]], shared))
    prune(graph)
    return nbytes


def emit_narrow(node: Node, x: Node, kind: str, peaks: Sequence[int], shared: dict[Any, Any]) -> Node:
    """Insert a layer's narrow twin, on the input `x`. Through `shared`, layers with one input convert it once."""

    def once(target: Any, *args: Any, like: Spec | None, **kwargs: Any) -> Node:
        key = target, args, *kwargs.values()
        if key not in shared:
            shared[key] = emit(node, target, *args, like=like, **kwargs)
        return shared[key]  # type: ignore[no-any-return]

    def constant(values: Tensor) -> Node:
        data = base64.b64encode(values.float().numpy().tobytes()).decode()
        like = Spec(tuple(values.shape), torch.float32, spec(x).device)
        return once(literal, data, like.shape, like.dtype, like.device, like=like)

    _, weight, bias = arguments(node).values()
    outputs, inputs = spec(weight).shape
    sizes = 2 ** (torch.tensor(peaks, device="cpu") / 4)
    if kind == "fp8":
        x_scale = constant(fp8_scale(_HEADROOM * sizes))
        scale = once(fp8_scale, weight, like=spec(x_scale))
        packed = once(to_fp8, weight, scale, like=replace(spec(weight), dtype=FP8))
        narrow = once(to_fp8, x, x_scale, like=replace(spec(x), dtype=FP8))
        return emit(node, fp8_linear, narrow, packed, bias, x_scale, scale, spec(node).dtype, like=spec(node))
    if kind == "bf16":  # The backend lowers this as it does a bfloat16 model's layers.
        half = torch.bfloat16
        operands = [
            item and once(aten._to_copy.default, item, dtype=half, like=replace(spec(item), dtype=half))
            for item in (x, weight, bias)
        ]
        product = emit(node, aten.linear.default, *operands, like=replace(spec(node), dtype=half))
        return emit(node, aten._to_copy.default, product, dtype=torch.float32, like=spec(node))

    from stepfold.backends.cpu.kernels.narrow import narrow_linear, pack_int8, quantise, weight_scales

    rows = spec(x).numel // inputs
    bias = bias and once(aten.contiguous.default, bias, like=spec(bias))
    # A channel that calibration saw as nearly silent must not be amplified without bound.
    smoothing = constant(sizes.clamp_min(sizes.median() / 4).rsqrt())
    scales = once(weight_scales, weight, smoothing, like=spec(weight).reshaped(outputs))
    packed = once(pack_int8, weight, smoothing, scales, rows, like=replace(spec(weight), dtype=torch.int8))
    pair = once(quantise, x, smoothing, like=None)
    narrow = once(operator.getitem, pair, 0, like=replace(spec(x), dtype=torch.uint8))
    row_scales = once(operator.getitem, pair, 1, like=spec(x).reshaped(rows))
    return emit(node, narrow_linear, narrow, packed, bias, row_scales, scales, like=spec(node))


def to_quarter_octaves(peaks: Tensor) -> list[int]:
    return (4 * peaks.float().log2()).ceil().nan_to_num(0).clamp(-120, 120).int().tolist()
