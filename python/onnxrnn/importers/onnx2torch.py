"""Makes `onnx2torch.convert` use the operators for LSTM, GRU and RNN nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx2torch import converter
from onnx2torch.node_converters.registry import _CONVERTER_REGISTRY, OperationDescription
from onnx2torch.onnx_graph import OnnxGraph, ValueType
from onnx2torch.onnx_node import OnnxNode
from onnx2torch.utils.common import (
    OnnxMapping,
    OnnxToTorchModule,
    OperationConverterResult,
    onnx_mapping_from_node,
)
from torch import Tensor, nn

from ._node import INPUT_ROLES, OP_TYPES, read_node

__all__ = ["register", "unregister"]

_WEIGHTS = ("W", "R", "B", "P")
_OUTPUT_NODE = "RecurrentOutput"

_displaced: dict[OperationDescription, Any] = {}
_displaced_graph_class: Any = OnnxGraph


def register() -> None:
    """Make `onnx2torch.convert` use the operators, for every opset. Repeating it is harmless."""
    global _displaced_graph_class
    for description, ours in _CONVERTERS.items():
        if _CONVERTER_REGISTRY.get(description) is not ours:
            _displaced[description] = _CONVERTER_REGISTRY.get(description)
            _CONVERTER_REGISTRY[description] = ours
    if converter.OnnxGraph is not _Graph:
        _displaced_graph_class, converter.OnnxGraph = converter.OnnxGraph, _Graph


def unregister() -> None:
    """Restore what `register` displaced. Converted modules keep the operators."""
    for description, ours in _CONVERTERS.items():
        previous = _displaced.pop(description, None)
        if _CONVERTER_REGISTRY.get(description) is ours:
            del _CONVERTER_REGISTRY[description]
            if previous is not None:
                _CONVERTER_REGISTRY[description] = previous
    if converter.OnnxGraph is _Graph:
        converter.OnnxGraph = _displaced_graph_class


class _Graph(OnnxGraph):
    """onnx2torch's view of a graph, mended where nodes with several outputs defeat it."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__(_with_output_nodes(graph))
        self.parameters: dict[str, nn.Parameter] = {}  # by initializer, so that ties are kept

    def value_type(self, value_name: str) -> ValueType:
        # The base class would connect a blank input to some node's blank output.
        return super().value_type(value_name) if value_name else ValueType.EMPTY


def _with_output_nodes(graph: onnx.GraphProto) -> onnx.GraphProto:
    """onnx2torch returns all the results of a node that gives a graph output; so each such result
    of a recurrent node gets a node of its own. Identity will not do: it lacks the newer opsets."""
    results = {name for node in graph.node if node.op_type in OP_TYPES for name in node.output}
    if results.isdisjoint(output.name for output in graph.output):
        return graph
    mended = onnx.GraphProto()
    mended.CopyFrom(graph)
    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    taken.update(value.name for value in (*graph.input, *graph.initializer))
    for output in mended.output:
        if output.name in results:
            result = output.name
            while output.name in taken:
                output.name += "_"
            taken.add(output.name)
            mended.node.append(onnx.helper.make_node(_OUTPUT_NODE, [result], [output.name]))
    return mended


class _Recurrent(nn.Module, OnnxToTorchModule):
    """One node. It holds the inputs that are initializers, and is called with the others.

    Files written by `torch.save` refer to this class and its attributes by name.
    """

    def __init__(self, node: OnnxNode, fed: list[str], keywords: dict[str, Any]) -> None:
        super().__init__()
        self.operator = node.operation_type.lower()
        self.roles = INPUT_ROLES[: len(node.input_values)]
        self.fed = fed
        self.keywords = keywords
        self.outputs = len(node.output_values)

    def forward(self, *tensors: Tensor) -> Any:
        fed = dict(zip(self.fed, tensors, strict=True))
        inputs = (fed[role] if role in fed else getattr(self, role, None) for role in self.roles)
        results = getattr(torch.ops.onnxrnn, self.operator)(*inputs, **self.keywords)
        return results[0] if self.outputs == 1 else results


def _convert_node(opset: int, node: OnnxNode, graph: OnnxGraph) -> OperationConverterResult:
    _, names, keywords = read_node(node.proto, opset)
    given = {role: name for role, name in zip(INPUT_ROLES, names, strict=False) if name}
    fed = {role: name for role, name in given.items() if name not in graph.initializers}
    module = _Recurrent(node, list(fed), keywords)
    parameters = getattr(graph, "parameters", {})
    for role, name in given.items():
        if role in fed:
            continue
        tensor = _to_tensor(graph.initializers[name].to_numpy())
        if role in _WEIGHTS and tensor.is_floating_point():
            module.register_parameter(role, parameters.setdefault(name, nn.Parameter(tensor)))
        else:
            module.register_buffer(role, tensor)
    return OperationConverterResult(module, OnnxMapping(tuple(fed.values()), node.output_values))


def _convert_output_node(node: OnnxNode, graph: OnnxGraph) -> OperationConverterResult:
    return OperationConverterResult(nn.Identity(), onnx_mapping_from_node(node))


def _to_tensor(array: np.ndarray) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _converters() -> dict[OperationDescription, Callable[..., OperationConverterResult]]:
    """onnx2torch looks an operator up by its schema's version, or without one by the opset."""
    found: dict[OperationDescription, Callable[..., OperationConverterResult]] = {}
    for opset in range(1, onnx.defs.onnx_opset_version() + 1):
        found[OperationDescription("", _OUTPUT_NODE, opset)] = _convert_output_node
        for op_type in OP_TYPES:
            since = onnx.defs.get_schema(op_type, opset).since_version
            found[OperationDescription("", op_type, since)] = partial(_convert_node, since)
    return found


_CONVERTERS = _converters()
