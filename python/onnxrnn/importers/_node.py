"""Reads one ONNX LSTM, GRU or RNN node into a call of the matching operator."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from onnx import AttributeProto, NodeProto, helper

from .. import _C


class NodeCall(NamedTuple):
    """How to compute one node: `op(*tensors, **kwargs)`, with a tensor for each input name."""

    op: Callable[..., tuple[torch.Tensor, ...]]
    inputs: tuple[str | None, ...]
    kwargs: dict[str, Any]


class _Signature(NamedTuple):
    max_inputs: int
    max_outputs: int
    flags: tuple[str, ...]  # integer attributes that the operator takes as bool


_SIGNATURES = {
    "LSTM": _Signature(max_inputs=8, max_outputs=3, flags=("input_forget",)),
    "GRU": _Signature(max_inputs=6, max_outputs=2, flags=("linear_before_reset",)),
    "RNN": _Signature(max_inputs=6, max_outputs=2, flags=()),
}
OP_TYPES = tuple(_SIGNATURES)
INPUT_ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
ONNX_DOMAINS = ("", "ai.onnx")

_REQUIRED_INPUTS = INPUT_ROLES[:3]
_FIRST_OPSET_WITH_LAYOUT = 14
_COMMON_ATTRIBUTES = {
    "activation_alpha": AttributeProto.FLOATS,
    "activation_beta": AttributeProto.FLOATS,
    "activations": AttributeProto.STRINGS,
    "clip": AttributeProto.FLOAT,
    "direction": AttributeProto.STRING,
    "hidden_size": AttributeProto.INT,
    "layout": AttributeProto.INT,
    "output_sequence": AttributeProto.INT,
}


def read_node(node: NodeProto, opset: int) -> NodeCall:
    """Translate an ONNX LSTM, GRU or RNN node into a call of the matching operator.

    Args:
        node: The node. It is not changed.
        opset: The version of the default ONNX domain that the model imports.

    Returns:
        A named tuple `(op, inputs, kwargs)`. `op` is `torch.ops.onnxrnn.lstm`, `.gru` or `.rnn`,
        `inputs` names its positional arguments, with None for a blank, and `kwargs` holds its
        keyword arguments. Result i of the call is the node's output i. If the node leaves Y
        blank, the call does not compute it.

    Raises:
        TypeError: `node` is not a `NodeProto`, or `opset` is not an int.
        ValueError: The node is of another type, or its inputs, outputs or attributes are invalid.
    """
    if not isinstance(node, NodeProto):
        raise TypeError(f"node must be an onnx.NodeProto, got {type(node).__name__}")
    if not isinstance(opset, int):
        raise TypeError(f"opset must be an int, got {type(opset).__name__}")
    if opset < 1:
        raise ValueError(f"opset must be at least 1, got {opset}")
    if node.op_type not in _SIGNATURES or node.domain not in ONNX_DOMAINS:
        raise ValueError(
            "node must be an LSTM, GRU or RNN of the default ONNX domain, "
            f"got {node.op_type!r} of domain {node.domain!r}"
        )
    _check_inputs_and_outputs(node)

    attributes = _read_attributes(node)
    if "layout" in attributes and opset < _FIRST_OPSET_WITH_LAYOUT:
        warnings.warn(
            f"{_describe(node)}: layout={attributes.pop('layout')} is ignored, as the attribute "
            f"exists from opset {_FIRST_OPSET_WITH_LAYOUT} and the model has opset {opset}",
            stacklevel=2,
        )
    call = NodeCall(
        op=getattr(torch.ops.onnxrnn, node.op_type.lower()),
        inputs=tuple(name or None for name in node.input),
        kwargs=_to_keywords(node, attributes),
    )
    _check_keywords(node, call)
    return call


def _describe(node: NodeProto) -> str:
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    return f"{node.op_type} node with outputs {list(node.output)}"


def _invalid(node: NodeProto, problem: str) -> ValueError:
    return ValueError(f"{_describe(node)}: {problem}")


def _check_inputs_and_outputs(node: NodeProto) -> None:
    signature = _SIGNATURES[node.op_type]
    for position, role in enumerate(_REQUIRED_INPUTS):
        if position >= len(node.input) or not node.input[position]:
            raise _invalid(node, f"input {role} is required, got inputs {list(node.input)}")
    for kind, names, most in (
        ("inputs", node.input, signature.max_inputs),
        ("outputs", node.output, signature.max_outputs),
    ):
        if len(names) > most:
            raise _invalid(node, f"expected at most {most} {kind}, got {len(names)}")


def _read_attributes(node: NodeProto) -> dict[str, Any]:
    types = _COMMON_ATTRIBUTES | dict.fromkeys(_SIGNATURES[node.op_type].flags, AttributeProto.INT)
    type_name = AttributeProto.AttributeType.Name
    values: dict[str, Any] = {}
    for attribute in node.attribute:
        name = attribute.name
        if name not in types:
            raise _invalid(node, f"unknown attribute {name!r}, expected one of {sorted(types)}")
        if name in values:
            raise _invalid(node, f"attribute {name} is given twice")
        if attribute.ref_attr_name:
            raise _invalid(
                node,
                f"attribute {name} must have a value, got a reference to the function attribute "
                f"{attribute.ref_attr_name!r}; inline the function first",
            )
        if attribute.type != types[name]:
            raise _invalid(
                node,
                f"attribute {name} must have type {type_name(types[name])}, "
                f"got {type_name(attribute.type)}",
            )
        values[name] = helper.get_attribute_value(attribute)
    return values


def _read_word(node: NodeProto, attribute: str, word: bytes) -> str:
    """Admit only letters: nothing else can split the joined list or upset generated code."""
    if not word.isalpha():
        text = word.decode(errors="backslashreplace")
        raise _invalid(node, f"a name in {attribute} must consist of letters, got {text!r}")
    return word.decode()


def _to_keywords(node: NodeProto, attributes: dict[str, Any]) -> dict[str, Any]:
    kwargs: dict[str, Any] = {}
    for name, value in attributes.items():
        # TorchScript cannot type an empty list, and AOTInductor cannot load an infinite clip.
        if name == "output_sequence" or value == [] or (name == "clip" and value == math.inf):
            continue
        if name == "direction":
            kwargs[name] = _read_word(node, name, value)
        elif name == "activations":
            kwargs[name] = ",".join(_read_word(node, name, word) for word in value)
        elif name in _SIGNATURES[node.op_type].flags:
            kwargs[name] = bool(value)
        else:
            kwargs[name] = value
    if not node.output or not node.output[0]:
        kwargs["return_sequences"] = False
    return kwargs


def _check_keywords(node: NodeProto, call: NodeCall) -> None:
    """Have the operator judge the values now, while the error can still name the node."""
    hidden_size = call.kwargs.get("hidden_size", 1)
    if hidden_size < 0:
        raise _invalid(node, f"hidden_size must not be negative, got {hidden_size}")
    directions = 2 if call.kwargs.get("direction") == "bidirectional" else 1
    x = torch.empty(1, 1, 1, dtype=torch.float32, device="meta")
    weights = x.new_empty(directions, _C.gates(node.op_type), 1)
    try:
        call.op(x, weights, weights, **(call.kwargs | {"hidden_size": 1}))
    except RuntimeError as error:
        raise _invalid(node, str(error)) from None
