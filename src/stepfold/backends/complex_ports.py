"""Runtimes take no complex tensors, such as Qwen-Image's rotary tables. They get pairs of real numbers instead."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from stepfold.backends.base import Engine, Folded
from stepfold.graph import Spec, aten, duplicate, emit, placeholders, results, spec


class RealPorts:
    """A folded graph whose constants, inputs and results are all real. Inside, it may still be complex."""

    def __init__(self, folded: Folded) -> None:
        self._folded, self.identity, self.graph = folded, folded.identity, duplicate(folded.graph)
        self._complex_results = [spec(node).dtype.is_complex for node in results(self.graph)]
        end, body = self.graph.output_node(), next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in filter(_is_complex, placeholders(self.graph)):
            joined = emit(body, aten.view_as_complex.default, node, like=spec(node))
            node.replace_all_uses_with(joined)
            joined.args = (node,)
            node.meta["spec"] = _as_pairs(spec(node))
        for node in set(filter(_is_complex, results(self.graph))):
            end.replace_input_with(node, emit(end, aten.view_as_real.default, node, like=_as_pairs(spec(node))))

    def constants(self) -> Mapping[str, Tensor]:
        return {name: _to_pairs(tensor) for name, tensor in self._folded.constants().items()}

    def wrap(self, engine: Engine) -> Engine:
        """Turn an engine for this graph into one for the original."""

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            pairs = zip(engine(*map(_to_pairs, inputs)), self._complex_results, strict=True)
            return [torch.view_as_complex(tensor.contiguous()) if joins else tensor for tensor, joins in pairs]

        run.provider = getattr(engine, "provider", None)  # type: ignore[attr-defined]
        return run


def has_complex_ports(folded: Folded) -> bool:
    return any(map(_is_complex, (*placeholders(folded.graph), *results(folded.graph))))


def _is_complex(node: Node) -> bool:
    return spec(node).dtype.is_complex


def _as_pairs(like: Spec) -> Spec:
    return replace(like, shape=(*like.shape, 2), dtype=like.dtype.to_real())


def _to_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
