"""Converts single nodes with onnx2fx, whose registry is only read."""

from typing import Any

from onnx import NodeProto, helper
from onnx2fx import op_registry
from torch import fx

from .. import _runtime
from .._graph.builder import Builder
from .._graph.operation import Operation
from .._read.loading import domain_of
from .function_bodies import as_graph


def has_handler(node: NodeProto, opsets: dict[str, int]) -> bool:
    domain = domain_of(node)
    return op_registry.is_supported(node.op_type, domain, opsets.get(domain, 1))


class Importer:
    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._converted: dict[bytes, _runtime.ImportedNode] = {}

    def convert(self, b: Builder, op: Operation) -> list[Any]:
        """The node's outputs: from inline calls of PyTorch functions, or else from a submodule."""
        imports = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        graph = as_graph(op.node, domain_of(op.node))
        model = helper.make_model(graph, opset_imports=imports).SerializeToString()
        if model not in self._converted:
            self._converted[model] = _runtime.ImportedNode(model)
        module = self._converted[model]
        inputs = [value for value in op.inputs if value is not None]

        # Later steps take inline calls for pure, which a custom operator's need not be.
        if domain_of(op.node) == "" and all(map(_is_portable, module.converted.graph.nodes)):
            results = _replay(b, module.converted.graph, inputs)
        elif b.folds(inputs):
            results = module(*inputs)
        else:
            results = b.call_module("node", _runtime.ImportedNode(model), *inputs)
        count = sum(map(bool, op.node.output))
        return op.with_blanks([results] if count == 1 else b.unpack(results, count))


def _is_portable(node: fx.Node) -> bool:
    """Whether pickle and TorchScript can find the node's target by name."""
    if node.op != "call_function":
        return node.op in ("placeholder", "output")
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return package == "torch" and "<" not in getattr(node.target, "__qualname__", "")


def _replay(b: Builder, graph: fx.Graph, inputs: list[Any]) -> Any:
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = b.call(node.target, *args, **kwargs)
    return fx.map_arg(graph.output_node().args[0], values.__getitem__)
