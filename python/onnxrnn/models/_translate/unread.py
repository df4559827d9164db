"""Finds what a model says and the conversion does not heed."""

from collections.abc import Iterator

import onnx
from onnx import AttributeProto, helper

from .._graph.operation import Operation
from .._read.graphs import RANDOM_OPERATORS, name_of_operator

# Before raising one, compare each changed operator's definition with its handler.
CHECKED_OPSETS = {"": 29, "com.microsoft": 1}

# Attributes that a handler leaves unread only where they cannot change its result.
_WITHOUT_EFFECT = {
    "BatchNormalization": "momentum",
    **dict.fromkeys(["Cast", "CastLike"], "round_mode saturate"),  # for 8-bit floats
    "Concat": "axis",
    "DequantizeLinear": "axis",
    "Dropout": "ratio seed",
    "Gather": "axis",
    "MaxPool": "storage_order",
    "QuantizeLinear": "axis output_dtype saturate",
    "Range": "stash_type",
    "ReduceProd": "axes",
    "Resize": "cubic_coeff_a exclude_outside extrapolation_value nearest_mode",
    "ReverseSequence": "batch_axis",
    "SequenceEmpty": "dtype",
    "SimplifiedLayerNormalization": "stash_type",
    "Split": "num_outputs",
    "SplitToSequence": "keepdims",
    "TopK": "sorted",
    **dict.fromkeys(RANDOM_OPERATORS, "seed"),  # they draw from PyTorch's generator
}


def newer_opsets(opsets: dict[str, int]) -> Iterator[str]:
    """A warning for each."""
    for domain, checked in CHECKED_OPSETS.items():
        if opsets.get(domain, 0) > checked:
            yield (
                f"the model has opset {opsets[domain]} of {domain or 'ai.onnx'}, and onnxrnn has "
                f"been checked up to {checked}: compare the results with onnxrnn.verify"
            )


def unread_attributes(op: Operation) -> list[str]:
    """Of a node that has been converted. ONNX leaves names that begin with __ to tools."""
    settled = op.read.union(_WITHOUT_EFFECT.get(op.type, "").split())
    unread = (a for a in op.node.attribute if a.name not in settled and a.name[:2] != "__")
    return [attribute.name for attribute in unread if not is_default(op, attribute)]


def is_default(op: Operation, attribute: AttributeProto) -> bool:
    name = name_of_operator(op.node)
    if not onnx.defs.has(name, op.opset):
        return False
    known = onnx.defs.get_schema(name, op.opset).attributes.get(attribute.name)
    if known is None or not known.default_value.name:
        return False
    return helper.get_attribute_value(known.default_value) == helper.get_attribute_value(attribute)
