"""Compute once what both halves of a guidance batch share.

Guidance runs one sample twice, with two prompts, and the halves stay equal until the prompt is first read. The heavy
kernels up to the first attention compare the halves of their inputs at each call, and do half the work if they match.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.cpu.kernels.attention import attend
from stepfold.backends.cpu.kernels.convolution import convolve
from stepfold.graph import calls, spec

# Results smaller than this are not worth the comparison and the copy.
_MIN_ELEMENTS = 2**18


def share_batch_halves(graph: Graph) -> int:
    heavy = [node for node in graph.nodes if calls(node, convolve, attend)]
    first = next((i for i, node in enumerate(heavy) if node.target is attend), -1)
    # Deeper than a block or two into the network, something else has told the halves apart.
    nodes = heavy[: first + 1] if first <= 4 else []
    nodes = [node for node in nodes if isinstance(spec(node).shape[0], int) and spec(node).shape[0] % 2 == 0]
    nodes = [node for node in nodes if spec(node).numel >= _MIN_ELEMENTS]
    for node in nodes:
        node.target = convolve_shared if node.target is convolve else attend_shared
    return len(nodes)


def convolve_shared(x: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple[int, ...], **rest: Any) -> Tensor:
    def run(x: Tensor, norm: Tensor | None, addend: Tensor | None) -> Tensor:
        settings: dict[str, Any] = rest | {"norm": norm, "addend": addend}
        return convolve(x, weight, bias, (len(x), shape[1], shape[2], shape[3]), **settings)

    return _once_if_equal(run, x, rest.get("norm"), rest.get("addend"))


def attend_shared(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any, **named: Any) -> Tensor:
    def run(*tensors: Any) -> Tensor:
        return attend(*tensors, *rest, **named).transpose(1, 2)

    mask = mask if mask is None else mask[(None,) * (4 - mask.ndim)]
    return _once_if_equal(run, query, key, value, mask).transpose(1, 2)


def _once_if_equal(run: Callable[..., Tensor], *tensors: Any) -> Tensor:
    half = len(tensors[0]) // 2
    if not all(item is None or len(item) == 1 or torch.equal(item[:half], item[half:]) for item in tensors):
        return run(*tensors)
    result = run(*(item if item is None else item[:half] for item in tensors))
    return torch.cat([result, result])
