"""`onnxrnn inspect`."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from ..importers._node import INPUT_ROLES, OP_TYPES
from ..models._convert import Conversion
from ..models._graph.values import Value, dtype_of, shape_of
from ..models._read.graphs import domain_of, read_opsets, subgraphs, walk
from ..models._read.loading import load_model
from ..models._read.outputs import branches_of, with_outputs
from ..models._read.quantised import as_standard_nodes, in_float
from ..models._read.signature import Port, Signature
from ..models._read.tensors import dtype_name
from ..models._translate.translator import unsupported_operators
from .console import show

_OUTPUT_ROLES = ("Y", "Y_h", "Y_c")


def run(options: Namespace) -> int:
    model = whole = load_model(options.model)
    if options.outputs:
        model = with_outputs(whole, options.outputs)
    signature = Signature.read(model.graph, options.constants, options.shapes)
    opsets = read_opsets(model)
    nodes = list(walk(model.graph.node))
    producer = f"{model.producer_name} {model.producer_version}".strip() or "an unknown exporter"
    show(f"{options.model.name}: opset {opsets['']}, {len(nodes)} nodes, from {producer}")

    _section("Inputs", [_port(port) for port in signature.inputs])
    _section("Outputs", [_port(Port.read(info)) for info in model.graph.output])
    shaped = _with_shapes(in_float(model, as_standard_nodes), signature).graph
    recurrent = _recurrent_nodes(shaped, {})
    quantised = sum(node.op_type == "DynamicQuantizeLSTM" for node in nodes)
    note = f", {quantised} with int8 weights" if quantised else ""
    show(f"Recurrent nodes: {len(recurrent) or 'none'}{note}")
    for lines in recurrent:
        for line in lines:
            show(f"  {line}")
    unsupported = unsupported_operators(nodes, opsets)
    _section("Unsupported operators", [f"{name} ({count})" for name, count in unsupported.items()])

    def converted(trainable: bool) -> Conversion:
        return Conversion(whole, options.constants, options.shapes, trainable, options.outputs)

    if options.values:
        known = None
        with suppress(NotImplementedError):  # one may want to cut off what is unsupported
            known = converted(False).translator.values
        _section("Values", list(_values(model.graph, _ports_in(shaped), known)))
    if options.weights:
        _section("Weights", _weights(converted(True)))
    return 0


def _weights(conversion: Conversion) -> list[str]:
    lines = []
    for key, name in conversion.names_of_parameters().items():
        weight = conversion.origins[key]
        lines.append(_port(Port(name, weight.dtype, tuple(weight.shape))))
    return lines


def _values(
    graph: GraphProto, inferred: dict[str, Port], known: dict[str, Value] | None
) -> Iterator[str]:
    """Conversion knows more sizes than ONNX's inference does, and which branches are taken."""
    for node in graph.node:
        for branch in branches_of(node):
            yield from _values(branch, inferred, known)
        for name in filter(None, node.output if node.op_type != "Constant" else ()):
            port = inferred.get(name, Port(name, None, None))
            if known is not None and name not in known:
                continue
            if known is not None and (shape := shape_of(known[name])) is not None:
                sizes = tuple(size if isinstance(size, int) else None for size in shape)
                port = Port(name, dtype_of(known[name]), sizes)
            yield f"{_port(port)} from {node.op_type}"


def _ports_in(graph: GraphProto) -> dict[str, Port]:
    graphs = [graph, *(inner for node in walk(graph.node) for inner in subgraphs(node))]
    return {x.name: Port.read(x) for each in graphs for x in (*each.value_info, *each.output)}


def _section(title: str, lines: list[str]) -> None:
    show(f"{title}:" if lines else f"{title}: none")
    for line in lines:
        show(f"  {line}")


def _port(port: Port) -> str:
    return f"{port.name}: {dtype_name(port.dtype)} {_shape(port.shape)}"


def _shape(shape: Sequence[Any] | None) -> str:
    if shape is None:
        return "[...]"
    # ONNX names each size that it cannot infer unk__N.
    sizes = ("?" if size is None or str(size).startswith("unk__") else str(size) for size in shape)
    return f"[{', '.join(sizes)}]"


def _with_shapes(model: ModelProto, signature: Signature) -> ModelProto:
    shapes = {port.name: port.shape for port in signature.inputs if port.shape is not None}
    for info in model.graph.input:
        if info.name in shapes:
            element = info.type.tensor_type.elem_type
            info.type.CopyFrom(helper.make_tensor_type_proto(element, shapes[info.name]))
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return model


def _recurrent_nodes(graph: GraphProto, outer: dict[str, Any]) -> list[list[str]]:
    infos = (*graph.input, *graph.value_info, *graph.output)
    shapes = outer | {info.name: Port.read(info).shape for info in infos}
    shapes.update((tensor.name, tensor.dims) for tensor in graph.initializer)
    found = []
    for node in graph.node:
        if node.op_type in OP_TYPES and domain_of(node) == "":
            found.append(_describe(node, shapes))
        for inner in subgraphs(node):
            found += _recurrent_nodes(inner, shapes)
    return found


def _describe(node: NodeProto, shapes: dict[str, Any]) -> list[str]:
    def listed(roles: Sequence[str], names: Sequence[str]) -> str:
        pairs = zip(roles, names, strict=False)
        return ", ".join(f"{role} {_shape(shapes.get(name))}" for role, name in pairs if name)

    settings = (f"{a.name}={_text(helper.get_attribute_value(a))}" for a in node.attribute)
    return [
        f"{node.op_type} {node.name}".rstrip(),
        f"  attributes: {' '.join(settings) or 'none'}",
        f"  inputs: {listed(INPUT_ROLES, node.input)}",
        f"  outputs: {listed(_OUTPUT_ROLES, node.output)}",
    ]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return f"{value:g}" if isinstance(value, float) else str(value)
