"""Write torch.distributed's collectives on a tape, as exchanges that are complete when they return."""

import json
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from stepfold.base import torch_private
from stepfold.base.libraries import gathers_own_sizes
from stepfold.capture.operations import named_arguments
from stepfold.capture.profile import Profile
from stepfold.capture.recording import Step
from stepfold.capture.tape import Tape
from stepfold.graph import aten
from stepfold.graph.exchanges import GATHER, describe, exchange

_FUNCTIONAL = ("all_to_all_single", "all_gather_into_tensor", "all_reduce", "reduce_scatter_tensor", "broadcast")


class CollectiveTape(Tape):
    """The part of the recorder that knows them."""

    profile: Profile

    def _operate(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _literal(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def _collective(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Return None for one that no exchange can stand for."""
        name, given = op.overloadpacket.__name__, named_arguments(op, args, kwargs)
        if name == "wait_tensor" and self.root_of(args[0]) in self._ours:
            return args[0]
        if name == "_wrap_tensor_autograd":
            return op(*args)
        if given.pop("config", None):
            return None
        if name == "allgather_" and len(args[1]) == 1:
            return self._gather(args[0][0], args[1][0], torch_private.group_name(args[2]))
        if name in _FUNCTIONAL:
            tensor, *settings, group = given.values()
            if all(type(item) in (int, str) for item in tree_leaves(settings)):
                return self._operate(
                    exchange, (tensor, describe(name, settings, torch_private.group_name(group)), ""), {}
                )
        return None

    def _gather(self, pieces: list[Tensor], tensor: Tensor, group: str) -> Any:
        if not self._ours.issuperset(map(self.root_of, pieces)):
            return None
        what, root = describe(GATHER, [piece.shape for piece in pieces], group), self.root_of(tensor)
        is_number = any(step.op == "number" and step.first == root for step in self._steps[-2:])
        if is_number and gathers_own_sizes(self.profile.code.values()):
            joined = self._assumed(tensor, what)
        else:
            joined = self._operate(exchange, (tensor, what, ""), {})
        parts = self._operate(aten.split_with_sizes.default, (joined, [math.prod(x.shape) for x in pieces]), {})
        for piece, part in zip(pieces, parts, strict=True):
            self._operate(aten.copy_.default, (piece, self._operate(aten.view.default, (part, piece.shape), {})), {})
        return [pieces], torch_private.finished_work()

    def _assumed(self, tensor: Tensor, what: str) -> Tensor:
        """Return sizes that follow from the call's own, as a constant. A dry run needs them before any exchange."""
        head, place = self._encode((tensor, what)), len(self._steps)
        coming = (step for known in self.following for step in known.steps[place : place + 1])
        if text := next((step.args[2] for step in coming if step.op is exchange and step.args[:2] == head), ""):
            self._operate(exchange, (tensor, what, text), {})
        else:
            self.catch_up()
            text = json.dumps((result := exchange(tensor, what, "")).tolist())
            self._apply(Step(exchange, (*head, text), (), torch.get_default_dtype()), lambda: result, (), {})
        return self._literal(torch.tensor(json.loads(text), dtype=tensor.dtype, device=tensor.device))


def awaited(value: Any) -> Any:
    """Take the wrapper off each collective's result that a call returns."""
    kind = torch_private.pending_tensor_class()
    return tree_map_only(kind, kind.wait, value) if any(type(item) is kind for item in tree_leaves(value)) else value
