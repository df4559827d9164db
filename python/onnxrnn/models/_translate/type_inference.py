"""The types of one node's outputs, by ONNX's own rules, from what is known of its inputs.

The shapes that a model declares for inner values and outputs are never used: exporters often write
those of the example that they traced.
"""

from typing import Any

import onnx
import torch
from onnx import NodeProto, TypeProto, helper, numpy_helper
from torch import fx

from .._graph.builder import Builder
from .._graph.values import OTHER_TYPE, ShapeOf, Size, Value, dtype_of, initial_of, shape_of
from .._read.graphs import domain_of, name_of_operator
from .._read.tensors import ONNX_DTYPES, TORCH_DTYPES, to_numpy

_MOST_ELEMENTS_READ = 1024  # rules read only shapes, axes and scales
# ONNX Runtime's operators whose results have the type of a standard one's, on so many inputs.
_LIKE_STANDARD = {
    "com.microsoft.FusedConv": ("Conv", 3),
    "com.microsoft.FusedGemm": ("Gemm", 3),
    **{f"com.microsoft.{kind}Gelu": ("Identity", 1) for kind in ("", "Bias", "Fast", "Quick")},
    "com.microsoft.SimplifiedLayerNormalization": ("Identity", 1),
    "SimplifiedLayerNormalization": ("Identity", 1),
}


class TypeInference:
    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._symbols: dict[str, fx.Node] = {}

    def infer(self, node: NodeProto, inputs: list[Any]) -> list[TypeProto | None]:
        """None where nothing is known. An invalid node is no error here: it may never run."""
        named = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        if stand_in := _LIKE_STANDARD.get(name_of_operator(node)):
            node = _as_standard(node, *stand_in)
        types = self._apply_rule(node, named, shapes=True)
        types = types or self._apply_rule(node, named, shapes=False)
        return [types.get(name) for name in node.output]

    def record(self, builder: Builder, value: Any, inferred: TypeProto | None) -> None:
        if not isinstance(value, fx.Node) or inferred is None:
            return
        if not inferred.HasField("tensor_type"):
            value.meta[OTHER_TYPE] = inferred
            return
        tensor = inferred.tensor_type
        shape = [self._size(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
        builder.typed(value, TORCH_DTYPES.get(tensor.elem_type), shape)

    def _apply_rule(
        self, node: NodeProto, inputs: dict[str, Value], shapes: bool
    ) -> dict[str, Any]:
        types = {name: self.type_of(value, shapes) for name, value in inputs.items()}
        if any(each is None for each in types.values()):
            return {}
        data = {
            name: numpy_helper.from_array(to_numpy(tensor))
            for name, value in inputs.items()
            if shapes
            and (tensor := initial_of(value)) is not None
            and tensor.numel() <= _MOST_ELEMENTS_READ
        }
        imports = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opsets[""], domain_of(node))
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types, data, opset_imports=imports
            )
        except (
            onnx.defs.SchemaError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
        ):
            return {}

    def type_of(self, value: Value, with_shape: bool = True) -> Any:
        if isinstance(value, fx.Node) and OTHER_TYPE in value.meta:
            return value.meta[OTHER_TYPE]
        if isinstance(value, ShapeOf):
            return helper.make_tensor_type_proto(ONNX_DTYPES[torch.int64], [None])
        dtype, shape = dtype_of(value), shape_of(value)
        if dtype is None:
            return None
        dims = [self._dim(size) for size in shape] if with_shape and shape is not None else None
        return helper.make_tensor_type_proto(ONNX_DTYPES[dtype], dims)

    def _dim(self, size: Size) -> int | str:
        if not isinstance(size, fx.Node):
            return size
        self._symbols[name := f"size{id(size)}"] = size
        return name

    def _size(self, dim: onnx.TensorShapeProto.Dimension) -> Size | None:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return self._symbols.get(dim.dim_param)


def _as_standard(node: NodeProto, op_type: str, inputs: int) -> NodeProto:
    standard = helper.make_node(op_type, node.input[:inputs], node.output)
    known = onnx.defs.get_schema(op_type).attributes
    standard.attribute.extend(each for each in node.attribute if each.name in known)
    return standard


def least_bytes(inferred: TypeProto | None) -> int | None:
    """The size of a tensor, with each unknown dimension taken as 1; None if the rank is unknown."""
    if inferred is None or not inferred.tensor_type.HasField("shape"):
        return None
    size = TORCH_DTYPES.get(inferred.tensor_type.elem_type, torch.int64).itemsize
    for dim in inferred.tensor_type.shape.dim:
        size *= abs(dim.dim_value) if dim.HasField("dim_value") else 1
    return size


def is_fully_known(inferred: TypeProto | None) -> bool:
    return (
        inferred is not None
        and inferred.tensor_type.HasField("shape")
        and all(dim.HasField("dim_value") for dim in inferred.tensor_type.shape.dim)
    )
