"""The places in which a model stores numbers."""

import hashlib
from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, ModelProto, SparseTensorProto, TensorProto
from onnx.numpy_helper import to_array

from .graphs import read_opsets, subgraphs, walk

Place = TensorProto | SparseTensorProto | AttributeProto  # the last holds a list of floats

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def places_in(model: ModelProto) -> Iterator[Place]:
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    nodes = [node for body in bodies for node in walk(body)]
    for graph in (model.graph, *(inner for node in nodes for inner in subgraphs(node))):
        yield from graph.initializer
        yield from graph.sparse_initializer
    for attributes in (
        *(x.attribute for x in nodes),
        *(x.attribute_proto for x in model.functions),
    ):
        for attribute in attributes:
            yield from _places_of(attribute)


def _places_of(attribute: AttributeProto) -> list[Place]:
    single = [getattr(attribute, x) for x in ("t", "sparse_tensor") if attribute.HasField(x)]
    listed = [attribute] * bool(attribute.floats)
    return [*single, *attribute.tensors, *attribute.sparse_tensors, *listed]


def tensors_in(model: ModelProto) -> Iterator[TensorProto]:
    for place in places_in(model):
        if isinstance(place, SparseTensorProto):
            yield from (place.values, place.indices)
        elif isinstance(place, TensorProto):
            yield place


def described(place: Place) -> TensorProto | AttributeProto:
    """The part of it that has a `doc_string`."""
    return place.values if isinstance(place, SparseTensorProto) else place


def fingerprint(model: ModelProto) -> str:
    """Of all that decides what it computes, but the values of weights. Saved modules hold it."""
    digest = hashlib.sha256(ascii(read_opsets(model)[""]).encode())
    for fact in _facts(model.graph):
        digest.update(fact if isinstance(fact, bytes) else ascii(fact).encode())
    return digest.hexdigest()[:32]


def _facts(graph: GraphProto) -> Iterator[object]:
    yield [info.name for info in (*graph.input, *graph.output)]
    for tensor in sorted(graph.initializer, key=lambda x: ascii(x.name)):
        yield tensor.name
        yield from _facts_of_tensor(tensor)
    for node in graph.node:
        yield node.domain, node.op_type, [*node.input], [*node.output]
        for a in node.attribute:
            floats = len(a.floats) if a.name == "value_floats" else [*a.floats]
            yield a.name, a.i, a.f, a.s, [*a.ints], floats, [*a.strings]
            yield from _facts_of_tensor(a.t)
        for inner in subgraphs(node):
            yield from _facts(inner)


def _facts_of_tensor(tensor: TensorProto) -> Iterator[object]:
    yield tensor.data_type, [*tensor.dims]
    is_setting = tensor.data_type in (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
    if is_setting or (tensor.data_type in _FLOATS and not tensor.dims):
        yield to_array(tensor).tobytes()
