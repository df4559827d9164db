"""Makes `onnx2fx.convert` use the operators for LSTM, GRU and RNN nodes."""

import operator
from typing import Any

import torch.fx
from onnx import NodeProto
from onnx2fx import op_registry
from onnx2fx.graph_builder import GraphBuilder

from ._node import ONNX_DOMAINS, OP_TYPES, read_node

__all__ = ["register", "unregister"]

_Handlers = dict[int, Any]  # by the first opset that each one serves

_displaced: dict[str, _Handlers] = {}


def register() -> None:
    """Make `onnx2fx.convert` use the operators, for every opset. Calling it again is harmless."""
    for op_type in OP_TYPES:
        _displaced[op_type] = _handlers_without_ours(op_type)
        _install(op_type, {1: _convert_node})


def unregister() -> None:
    """Restore the handlers that `register` displaced. Converted modules keep the operators."""
    for op_type in OP_TYPES:
        _install(op_type, _handlers_without_ours(op_type))


def _handlers_without_ours(op_type: str) -> _Handlers:
    """What onnx2fx would hold had `register` never been called."""
    current = {
        version: op_registry.get_handler(op_type, opset_version=version)
        for version in op_registry.get_handler_versions(op_type)
    }
    others = {version: found for version, found in current.items() if found is not _convert_node}
    return others if others == current else _displaced.get(op_type, {}) | others


def _install(op_type: str, handlers: _Handlers) -> None:
    op_registry.unregister_op(op_type)
    for version, handler in handlers.items():
        op_registry.register_op(op_type, handler, since_version=version)


def _convert_node(builder: GraphBuilder, node: NodeProto) -> torch.fx.Node:
    """The onnx2fx handler: the tuple of results, or Y alone for a node with one output."""
    opset = max(builder.get_opset_version(domain) for domain in ONNX_DOMAINS)
    op, inputs, kwargs = read_node(node, opset)
    tensors = tuple(None if name is None else builder.get_value(name) for name in inputs)
    results = builder.call_function(op, tensors, kwargs)
    if len(node.output) == 1:
        return builder.call_function(operator.getitem, (results, 0))
    _unpack_with_getitem(results, count=sum(1 for name in node.output if name))
    return results


def _unpack_with_getitem(results: torch.fx.Node, count: int) -> None:
    """Make the next `count` calls that index `results` use `operator.getitem`.

    Once a handler has returned, onnx2fx takes each named output from the tuple with a lambda, which
    can be neither scripted nor pickled. It offers no hook, and its builder for subgraphs is a local
    class, so the one place to step in is this graph's `call_function`, until the last output.
    """
    graph = results.graph

    def call_function(target: Any, args: Any = None, *more: Any, **options: Any) -> torch.fx.Node:
        if args and len(args) == 2 and args[0] is results and isinstance(args[1], int):
            target = operator.getitem
        created = type(graph).call_function(graph, target, args, *more, **options)
        if len(results.users) >= count:
            vars(graph).pop("call_function", None)
        return created

    if count:
        vars(graph)["call_function"] = call_function
