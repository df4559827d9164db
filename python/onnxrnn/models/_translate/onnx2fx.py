"""Converts single nodes with onnx2fx, whose registry is only read."""

from typing import Any

from onnx import NodeProto, helper
from onnx2fx import op_registry
from torch import fx

from .. import _runtime
from .._graph.builder import Builder
from .._graph.operation import Operation
from .._read.graphs import domain_of, name_of_operator, subgraphs
from .function_bodies import as_graph
from .onnx2fx_forms import FORMS, check_element_types


def has_users_handler(node: NodeProto, opsets: dict[str, int]) -> bool:
    origin = _origin_of_handler(node, opsets)
    if origin is None or origin.startswith("onnx2fx.ops."):
        return False
    # onnx2fx builds some handlers with helpers that a user may call too.
    return not (origin.startswith("onnx2fx.") and name_of_operator(node) in FORMS)


def has_checked_handler(node: NodeProto, opsets: dict[str, int]) -> bool:
    return name_of_operator(node) in FORMS and _origin_of_handler(node, opsets) is not None


def _origin_of_handler(node: NodeProto, opsets: dict[str, int]) -> str | None:
    """The name of the handler's module. Subgraphs read outer values, which it would not get."""
    key = node.op_type, domain_of(node), opsets.get(domain_of(node), 1)
    if not op_registry.is_supported(*key) or any(subgraphs(node)):
        return None
    return getattr(op_registry.get_handler(*key), "__module__", None) or ""


class Importer:
    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._converted: dict[bytes, _runtime.ImportedNode] = {}

    def convert(self, b: Builder, op: Operation) -> list[Any]:
        """The node's outputs: from inline calls of PyTorch functions, or else from a submodule."""
        imports = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        graph = as_graph(op.hand_over(), domain_of(op.node))
        model = helper.make_model(graph, opset_imports=imports).SerializeToString()
        if model not in self._converted:
            self._converted[model] = _runtime.ImportedNode(model)
        module = self._converted[model]
        inputs = [value for value in op.inputs if value is not None]
        if not has_users_handler(op.node, self._opsets):
            check_element_types(op, module)
            if op.type == "AffineGrid" and op.attribute("align_corners"):
                inputs[1] = b.call(_runtime.check_grid_size, inputs[1])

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
