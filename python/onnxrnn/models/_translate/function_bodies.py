"""ONNX's own definitions of operators in terms of simpler ones."""

from typing import Any

import onnx
import onnx.inliner
from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, ValueInfoProto, helper

from .._read.graphs import domain_of


def is_defined(node: NodeProto, opset: int) -> bool:
    if domain_of(node) or not onnx.defs.has(node.op_type, opset):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    versions = schema.function_opset_versions + schema.context_dependent_function_opset_versions
    return any(version <= opset for version in versions)


def attributes_of(node: NodeProto, opset: int) -> list[str]:
    """Those that the definition knows."""
    return list(onnx.defs.get_schema(node.op_type, opset).attributes)


def expand(node: NodeProto, opset: int, types: list[TypeProto]) -> GraphProto:
    """A graph that computes the node. Its inputs and outputs are the node's, less the blanks."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        body = schema.get_function_with_opset_version(opset)
    function = FunctionProto.FromString(body)
    if not function.node:
        raise NotImplementedError("ONNX gives no definition for these inputs and attributes")
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("definition", 1)]
    function.domain = "definition"
    del function.opset_import[:]
    function.opset_import.append(imports[0])

    graph = as_graph(node, function.domain)
    given = {attribute.name for attribute in node.attribute}
    for name, attribute in schema.attributes.items():
        if name not in given and attribute.default_value.name:
            graph.node[0].attribute.append(attribute.default_value)
    model = helper.make_model(graph, opset_imports=imports, functions=[function])
    return onnx.inliner.inline_local_functions(model).graph


def as_graph(node: NodeProto, domain: str) -> GraphProto:
    """A graph of this node alone, with none of the model's names."""
    inputs = [name and f"x{i}" for i, name in enumerate(node.input)]
    outputs = [name and f"y{i}" for i, name in enumerate(node.output)]
    alone = helper.make_node(node.op_type, inputs, outputs, domain=domain)
    alone.attribute.extend(node.attribute)
    given, made = (
        [ValueInfoProto(name=name) for name in side if name] for side in (inputs, outputs)
    )
    return helper.make_graph([alone], "node", given, made)
