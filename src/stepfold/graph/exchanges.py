"""The graph operation by which the ranks of a torch.distributed group exchange tensors.

Ranks stay in step by one rule: a call makes the original's exchanges, each once and in order, whatever else it does.
So a rank may check, retreat or fall back without asking the others. What it runs more than once, it runs `alone`.
"""

import contextlib
import json
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from stepfold.base import torch_private
from stepfold.errors import UsageError

# `distributed.all_gather`, whose pieces may differ in shape. They come flat and joined.
GATHER = "all_gather"

_local = threading.local()


def describe(name: str, settings: Sequence[Any], group: str) -> str:
    """Name one of torch's functional collectives, or GATHER, with the arguments between its tensor and its group."""
    return json.dumps([name, settings, group])


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Have this thread's exchanges reach nobody. Each gives a sample of what it was to send, in the right shape."""
    before = is_alone()
    try:
        _local.alone = True
        yield
    finally:
        _local.alone = before


def is_alone() -> bool:
    return getattr(_local, "alone", False)


def _exchange(tensor: Tensor, what: str, expected: str) -> Tensor:
    name, settings, group = json.loads(what)
    tensor = tensor.contiguous()
    if is_alone():
        return _resampled(tensor, _shape(tensor, name, settings, group))
    if name == GATHER:
        pieces = [tensor.new_empty(shape) for shape in settings]
        distributed.all_gather(pieces, tensor, torch_private.process_group(group))
        result = torch.cat(list(map(Tensor.flatten, pieces)))
    else:
        result = torch_private.collective("wait_tensor")(torch_private.collective(name)(tensor, *settings, group))
    if expected and (found := json.dumps(result.tolist())) != expected:
        raise UsageError(f"the ranks hold {found} tokens, and not {expected}; give every rank the same request")
    return result


def _shape(tensor: Tensor, name: str, settings: Sequence[Any], group: str) -> Sequence[int]:
    if name == GATHER:
        return [sum(map(math.prod, settings))]
    return torch_private.collective(name)(tensor.to("meta"), *settings, group).shape


def _resampled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    count = math.prod(shape)
    if count == tensor.numel():
        return tensor.reshape(shape).clone()
    if not tensor.numel():
        return tensor.new_zeros(shape)
    return tensor.flatten()[torch.arange(count, device=tensor.device) * tensor.numel() // count].reshape(shape)


_library = torch.library.Library("stepfold_ranks", "FRAGMENT")
# If the graph was made on the assumption of some result, that is `expected`, as JSON.
_library.define("exchange(Tensor tensor, str what, str expected) -> Tensor")
_library.impl("exchange", _exchange, "CompositeExplicitAutograd")
exchange = torch.ops.stepfold_ranks.exchange.default
