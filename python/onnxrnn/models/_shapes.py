"""`infer_shapes`."""

import numbers
from collections.abc import Sequence

from onnx import NodeProto

from .. import _C
from ..importers import read_node

Dimension = int | str | None
Shape = tuple[Dimension, ...]


def infer_shapes(
    node: NodeProto,
    x_shape: Sequence[Dimension],
    opset: int,
    *,
    r_shape: Sequence[Dimension] | None = None,
) -> tuple[Shape, ...]:
    """The shapes of an ONNX LSTM, GRU or RNN node's outputs.

    Args:
        node: The node.
        x_shape: The shape of its input X. A dimension is an int, a name, or None if unknown.
        opset: The version of the default ONNX domain that the model imports.
        r_shape: The shape of its input R, for a node without the `hidden_size` attribute.

    Returns:
        The shapes of Y, Y_h and, for an LSTM, Y_c, even those that the node leaves blank.

    Raises:
        TypeError, ValueError: The node or a shape is invalid, or the hidden size is not given.
    """
    keywords = read_node(node, opset).kwargs
    direction = keywords.get("direction", "forward")
    hidden_size = keywords.get("hidden_size")
    if r_shape is not None:
        r_shape = _read_shape("r_shape", r_shape)
        hidden_size = r_shape[2] if hidden_size is None else hidden_size
        _check_r_shape(r_shape, _C.gates(node.op_type), direction, hidden_size)
    elif hidden_size is None:
        raise ValueError(f"r_shape must be given, as the {node.op_type} node has no hidden_size")
    sequence, state = _C.output_shapes(
        _read_shape("x_shape", x_shape), hidden_size, direction, keywords.get("layout", 0)
    )
    return (sequence, state, state) if node.op_type == "LSTM" else (sequence, state)


def _read_shape(argument: str, shape: Sequence[Dimension]) -> Shape:
    if isinstance(shape, str | bytes) or not isinstance(shape, Sequence):
        raise TypeError(f"{argument} must be a sequence of sizes and names, got {shape!r}")
    if len(shape) != 3:
        raise ValueError(f"{argument} must have 3 dimensions, got {tuple(shape)}")
    return tuple(_read_dimension(argument, size) for size in shape)


def _read_dimension(argument: str, size: object) -> Dimension:
    if size is None or isinstance(size, str):
        return size
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"{argument} must hold ints, names or None, got {size!r}")
    if int(size) < 0:
        raise ValueError(f"{argument} must hold sizes of 0 or more, got {size}")
    return int(size)


def _check_r_shape(r_shape: Shape, gates: int, direction: str, hidden_size: Dimension) -> None:
    rows = gates * hidden_size if isinstance(hidden_size, int) else None
    expected = (2 if direction == "bidirectional" else 1, rows, hidden_size)
    for size, wanted in zip(r_shape, expected, strict=True):
        if isinstance(size, int) and isinstance(wanted, int) and size != wanted:
            raise ValueError(f"r_shape must be [D, {gates}*H, H] = {expected}, got {r_shape}")
