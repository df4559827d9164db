"""The translations as `torch.onnx.export(..., dynamo=False)` calls them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._torch.operators import parameters_of
from .graph import BFLOAT16, FLOAT16, INT32, Graph, NoOnnxNodeError, Value
from .nodes import TRANSLATIONS

_BASE_OPSET = 9  # what is registered for it serves every opset
_ATTRIBUTE_SUFFIXES = {int: "i", float: "f", str: "s", torch.Tensor: "t"}
_DTYPES = {
    "BFloat16": BFLOAT16,
    "Half": FLOAT16,
    "Int": INT32,
}  # those that the translations treat specially


def register(register_symbolic: Callable[[str, Callable[..., Any], int], None]) -> None:
    for name in TRANSLATIONS:
        register_symbolic(f"onnxrnn::{name}", partial(_translate, name), _BASE_OPSET)


class _SymbolicGraph(Graph):
    def __init__(self, context: Any) -> None:
        self.opset = context.opset
        self._context = context
        self._traced_types: dict[Value, Any] = {}

    def read(self, parameter: Any, original: Value, converted: Value) -> Any:
        """One argument, from its value in the TorchScript graph and that in the ONNX graph."""
        if original.node().mustBeNone():
            return None
        if str(parameter.type) == "List[Tensor]":
            if original.node().kind() != "prim::ListConstruct":
                raise NoOnnxNodeError(f"{parameter.name} must be a list of fixed length")
            pairs = zip(original.node().inputs(), converted.node().inputs(), strict=True)
            return [self._tensor(*pair) for pair in pairs]
        if "Tensor" in str(parameter.type):
            return self._tensor(original, converted)
        return _constant(parameter.name, original)

    def _tensor(self, original: Value, converted: Value) -> Value:
        self._traced_types[converted] = original.type()
        return converted

    def _types(self, argument: Value) -> list[Any]:
        """ONNX's shape inference gives up on some values that the tracer has seen."""
        types = argument.type(), self._traced_types[argument]
        return [each for each in types if isinstance(each, torch.TensorType)]

    def node(self, op_type: str, *inputs: Value | None, outputs: int = 1, **attributes: Any) -> Any:
        typed = {}
        for name, value in attributes.items():
            kind = type(value[0] if isinstance(value, list) else value)
            typed[f"{name}_{_ATTRIBUTE_SUFFIXES[kind]}"] = value
        values = (self._blank() if value is None else value for value in inputs)
        return self._context.op(op_type, *values, outputs=outputs, **typed)

    def _blank(self) -> Value:
        return self._context.op("prim::Constant").setType(torch.OptionalType.ofTensor())

    def constant(self, tensor: torch.Tensor) -> Value:
        return self.node("Constant", value=tensor)

    def dtype(self, argument: Value) -> int | None:
        names = (each.scalarType() for each in self._types(argument))
        return _DTYPES.get(next(filter(None, names), ""))

    def last_size(self, argument: Value) -> int | None:
        shapes = (each.varyingSizes() for each in self._types(argument))
        return next((shape[-1] for shape in shapes if shape and shape[-1] is not None), None)


def _constant(name: str, value: Value) -> Any:
    if value.node().kind() == "prim::ListConstruct":
        return [_constant(name, item) for item in value.node().inputs()]
    if value.node().kind() != "prim::Constant":
        raise NoOnnxNodeError(
            f"{name} must be a constant, as it becomes an ONNX attribute, got a computed value"
        )
    constant = value.toIValue()
    # The exporter has turned numbers into tensors.
    return constant.tolist() if isinstance(constant, torch.Tensor) else constant


def _translate(name: str, context: Any, *inputs: Value) -> Any:
    graph = _SymbolicGraph(context)
    parameters = parameters_of(getattr(torch.ops.onnxrnn, name).default)
    triples = zip(parameters, context.original_node.inputs(), inputs, strict=True)
    arguments = {triple[0].name: graph.read(*triple) for triple in triples}
    results = tuple(TRANSLATIONS[name](graph, arguments))
    return results if len(results) > 1 else results[0]
