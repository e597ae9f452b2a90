"""Turn an exported program into one of our graphs, keeping the guards that export found."""

import base64
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from stepfold.backends.tracing import tracing
from stepfold.base.tensors import address, memory
from stepfold.base.torch_private import HigherOrderOperation, Operation, any_autocast, schema
from stepfold.errors import StageError
from stepfold.graph import Spec, add_placeholder, aten, literal, placeholders, prune, substitute, symbolic
from stepfold.graph.expr import Expr, from_sympy, names

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BY_STRIDES = ("as_strided", "sym_stride", "sym_storage_offset")
Shapes = tuple[tuple[int | str, ...], ...]


def convert(
    program: ExportedProgram, sources: Sequence[str], weights: Sequence[Tensor]
) -> tuple[Graph, Shapes, tuple[Expr, ...]]:
    """Return the graph, the shape of each source, and the guards on the dynamic sizes."""
    constants = _constants(program, weights)
    shapes, symbols, guards = _sizes(program)
    program = _make_functional(program)
    graph = Graph()
    twins: dict[Node, Any] = {}
    user_inputs = dict(zip(program.graph_signature.user_inputs, sources, strict=True))
    lifted = program.graph_signature.inputs_to_lifted_tensor_constants
    inputs = {
        user_inputs[node.name]: add_placeholder(graph, user_inputs[node.name], _spec(node.meta["val"], symbols))
        for node in placeholders(program.graph)
        if node.name in user_inputs
    }
    for name in dict.fromkeys(symbols.values()):
        inputs[name] = add_placeholder(graph, name, Spec((name,), torch.int32, torch.device("cpu")))

    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.op == "output":
            graph.output(tuple(twins[item] for item in node.args[0]))
        elif node.name in user_inputs:
            twins[node] = inputs[user_inputs[node.name]]
        elif node.op == "placeholder" and isinstance(constants.get(lifted.get(node.name, "")), str):
            twins[node] = inputs[constants[lifted[node.name]]]
        elif isinstance(value, _SYMBOLIC) and (expr := _expression(value, symbols)) is not None:
            read = tuple(sorted(names(expr)))
            twins[node] = graph.call_function(symbolic, (expr, read, *map(inputs.get, read))) if read else expr
        elif node.target is aten._assert_scalar.default and _is_guard(twins[node.args[0]]):
            continue
        else:
            twins[node] = _copy(graph, node, twins, constants.get(lifted.get(node.name, "")))
            if isinstance(value, Tensor):
                twins[node].meta["spec"] = _spec(value, symbols)
    prune(graph)
    return graph, shapes, guards


def _is_guard(condition: Any) -> bool:
    return not isinstance(condition, Node) or condition.target is symbolic


def _copy(graph: Graph, node: Node, twins: dict[Node, Any], constant: Tensor | None) -> Node:
    if constant is not None:
        dense = constant.detach().contiguous().cpu()
        data = base64.b64encode(memory(dense)).decode()
        return graph.call_function(literal, (data, tuple(constant.shape), constant.dtype, constant.device))
    if node.op != "call_function" or any(name in str(node.target) for name in _BY_STRIDES):
        raise StageError(f"it uses {node.target}, which a graph of plain tensor operations cannot hold")
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), twins.__getitem__)
    return graph.call_function(node.target, _frozen(args), {key: _frozen(item) for key, item in kwargs.items()})  # type: ignore[arg-type]


def _frozen(value: Any) -> Any:
    """The passes expect tuples, as in a recording's graph."""
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value


def _constants(program: ExportedProgram, weights: Sequence[Tensor]) -> dict[str, Any]:
    """Map each lifted constant to its value if the code spelled it out, or to the weight that it is."""
    known = {_place(tensor): f"weight_{i}" for i, tensor in enumerate(weights)}
    found: dict[str, Any] = {}
    for node in placeholders(program.graph):
        name = program.graph_signature.inputs_to_lifted_tensor_constants.get(node.name)
        if name is None:
            continue
        found[name] = known.get(_place(program.constants[name]), program.constants[name])
        if not isinstance(found[name], str) and any(u.target is not aten.lift_fresh_copy.default for u in node.users):
            raise StageError("it reads a tensor that is neither an argument nor an attribute; register it as a buffer")
    return found


def _place(tensor: Any) -> tuple[Any, ...]:
    return address(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _make_functional(program: ExportedProgram) -> ExportedProgram:
    """Remove in-place operations and autocast regions. That takes a second trace, so it is skipped if possible."""
    for node in list(program.graph.nodes):
        if node.target is aten.detach_.default:
            substitute(node, node.args[0])
        elif node.target is aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    if any_autocast() or any(
        isinstance(node.target, HigherOrderOperation)
        or (isinstance(node.target, Operation) and schema(node.target).is_mutable)
        for node in program.graph.nodes
    ):
        program.graph_module.recompile()
        with tracing():
            program = program.run_decompositions({})
    if program.graph_signature.user_inputs_to_mutate or program.graph_signature.buffers_to_mutate:
        raise StageError("it edits an input or one of its own tensors in place")
    return program


def _sizes(program: ExportedProgram) -> tuple[Shapes, dict[Any, str], tuple[Expr, ...]]:
    """Name the dynamic sizes of the inputs, and collect what export assumed about them."""
    inputs = [n.meta["val"] for n in placeholders(program.graph) if n.name in program.graph_signature.user_inputs]
    free = [size.node for tensor in inputs for size in tensor.shape if isinstance(size, torch.SymInt)]
    free = [node for node in free if node.expr.free_symbols]
    # `_expr` is the dimension's own symbol; `expr` is what export found it to equal.
    symbols: dict[Any, str] = {
        symbol: f"size_{i}" for i, symbol in enumerate(dict.fromkeys(node._expr for node in free))
    }
    shapes = tuple(
        tuple(symbols.get(s.node._expr) or int(s) if isinstance(s, torch.SymInt) else s for s in tensor.shape)
        for tensor in inputs
    )
    if not free:
        return shapes, symbols, ()
    env: Any = free[0].shape_env
    facts = [sympy.Eq(node._expr, node.expr) for node in free]
    asserted = [item.expr for group in env.deferred_runtime_asserts.values() for item in group]
    facts += [env.replace(fact) for fact in (*(guard.expr for guard in env.guards), *asserted)]
    for symbol in symbols:
        bounds = env.var_to_range[symbol]
        facts += [symbol >= max(2, bounds.lower), *([symbol <= bounds.upper] if bounds.upper.is_Integer else [])]
    # A fact about a size that depends on data stays in the graph, as an assertion.
    facts = [fact for fact in facts if not any(map(env.is_unbacked_symint, fact.free_symbols))]
    return shapes, symbols, tuple(dict.fromkeys(from_sympy(fact, symbols) for fact in facts if fact is not sympy.true))


def _expression(value: Any, symbols: dict[Any, str]) -> Expr | None:
    if not isinstance(value, _SYMBOLIC):
        return value
    expr = value.node.expr
    return from_sympy(expr, symbols) if expr.free_symbols <= symbols.keys() else None


def _spec(tensor: Tensor, symbols: dict[Any, str]) -> Spec:
    return Spec(tuple(_expression(size, symbols) for size in tensor.shape), tensor.dtype, tensor.device)
