"""Reads and checks a model file, and walks its graphs."""

import graphlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper

Model = str | os.PathLike[str] | ModelProto

OLDEST_OPSET = 7
MAX_NESTING = 16
MAX_INLINED_NODES = 1_000_000


def load_model(model: Model) -> ModelProto:
    """The model, with external data read and functions inlined. The argument is not changed."""
    if isinstance(model, ModelProto):
        proto, folder, label = model, None, "model"
    elif isinstance(model, str | os.PathLike):
        proto, folder, label = _parse(Path(model)), Path(model).parent, repr(os.fspath(model))
    else:
        raise TypeError(f"model must be a path or an onnx.ModelProto, got {type(model).__name__}")

    opset = read_opsets(proto).get("")
    if opset is None or not proto.graph.output:
        raise ValueError(f"{label} is not a complete ONNX model: it lacks outputs or an opset")
    if opset < OLDEST_OPSET:
        raise ValueError(
            f"{label} has opset {opset}, expected {OLDEST_OPSET} or later; "
            "onnx.version_converter can upgrade it"
        )
    bodies = [proto.graph.node, *(function.node for function in proto.functions)]
    nodes = [node for body in bodies for node in walk(body)]
    for tensor in _tensors(proto.graph, nodes):
        if external_data_helper.uses_external_data(tensor):
            _read_external_data(tensor, folder)
    return _inline_functions(proto, label) if proto.functions else proto


def read_opsets(model: ModelProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


def domain_of(item: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def walk(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    if depth > MAX_NESTING:
        raise ValueError(f"subgraphs are nested more than {MAX_NESTING} deep")
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node, depth + 1)


def nodes_in_order(graph: GraphProto) -> list[NodeProto]:
    """The nodes that the outputs need, each after those it reads. Some exporters misorder them."""
    nodes = list(graph.node)
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    pending = [producers[output.name] for output in graph.output if output.name in producers]
    while pending:
        if (i := pending.pop()) not in needs:
            needs[i] = sorted(producers[name] for name in _reads(nodes[i]) if name in producers)
            pending += needs[i]
    if all(before < i for i, earlier in needs.items() for before in earlier):
        return [nodes[i] for i in sorted(needs)]
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ValueError(f"graph {graph.name!a} has a cycle") from None


def _reads(node: NodeProto) -> set[str]:
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {output.name for output in graph.output}.union(*map(_reads, graph.node))
        inner.difference_update(item.name for item in graph.input)
        inner.difference_update(item.name for item in graph.initializer)
        names |= inner.difference(*(child.output for child in graph.node))
    return names


def _parse(path: Path) -> ModelProto:
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ValueError(
            f"{str(path)!r} cannot be read as an ONNX model: it is truncated, of another format, "
            "or nested too deeply"
        ) from None


def _tensors(graph: GraphProto, nodes: list[NodeProto]) -> Iterator[TensorProto]:
    graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    sparse = [tensor for each in graphs for tensor in each.sparse_initializer]
    for each in graphs:
        yield from each.initializer
    for attribute in attributes:
        yield attribute.t
        yield from attribute.tensors
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _read_external_data(tensor: TensorProto, folder: Path | None) -> None:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    subject = f"the external data of tensor {tensor.name!a}, {location!a},"
    if folder is None:
        raise ValueError(f"{subject} is not loaded: pass the model's path instead of a ModelProto")
    if not (folder / location).resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{subject} lies outside the model's folder")
    if not (folder / location).is_file():
        raise FileNotFoundError(f"{subject} is missing")
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder.resolve()))
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{subject} cannot be read: {error}") from None


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _inline_functions(model: ModelProto, label: str) -> ModelProto:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    # Functions that call each other can stand for exponentially many nodes, so count them first.
    calls = {key: [_callee(node) for node in walk(f.node)] for key, f in functions.items()}
    counts: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            counts[key] = sum(counts[callee] for callee in calls[key]) if key in calls else 1
    except graphlib.CycleError:
        raise ValueError(f"the functions of {label} call themselves") from None
    if sum(counts.get(_callee(node), 1) for node in walk(model.graph.node)) > MAX_INLINED_NODES:
        raise ValueError(f"the functions of {label} expand to over {MAX_INLINED_NODES:,} nodes")
    try:
        inlined = onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the functions of {label} cannot be inlined: {error}") from None
    list(walk(inlined.graph.node))  # inlining can deepen the nesting
    return inlined
