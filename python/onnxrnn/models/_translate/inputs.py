"""Begins the model's graph."""

from onnx import GraphProto, TypeProto
from torch import fx

from .. import _runtime
from .._graph.builder import Builder
from .._graph.values import OTHER_TYPE, Value
from .._read.names import Namespace
from .._read.signature import Port, Signature


def declare_inputs(b: Builder, graph: GraphProto, signature: Signature) -> dict[str, Value]:
    """Adds the module's arguments and their checks. Returns each graph input's value."""
    names = Namespace(for_arguments=True)
    identifiers = [names.claim(port.name) for port in signature.inputs]
    arguments = [b.graph.create_node("placeholder", name, name=name) for name in identifiers]
    types = {info.name: info.type for info in graph.input}
    inputs: dict[str, Value] = dict(signature.constants)
    for port, argument in zip(signature.inputs, arguments, strict=True):
        inputs[port.name] = _checked(b, port, types[port.name], argument)
    return inputs


def _checked(b: Builder, port: Port, declared: TypeProto, argument: fx.Node) -> fx.Node:
    if declared.HasField("sequence_type"):
        argument.meta[OTHER_TYPE] = declared
        return argument
    if port.dtype is None:
        raise NotImplementedError(f"input {port.name!a} must be a numeric tensor or a sequence")
    if port.shape is None:
        return b.typed(argument, port.dtype, None)
    sizes = [axis if isinstance(axis, int) else None for axis in port.shape]
    pattern = [-1 if size is None else size for size in sizes]
    checked = b.emit(_runtime.check_input, argument, argument.target, pattern)
    return b.typed(checked, port.dtype, sizes)
