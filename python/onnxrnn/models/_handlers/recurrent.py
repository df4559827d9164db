"""LSTM, GRU and RNN."""

from typing import Any

from ...importers import read_node
from .._builder import Builder
from .._operation import Operation
from .._values import dtype_of, shape_of
from .registry import handles


@handles("LSTM", "GRU", "RNN")
def recurrent(b: Builder, op: Operation) -> Any:
    function, _, keywords = read_node(op.node, op.opset)
    results = b.unpack(b.call(function, *op.inputs, **keywords), len(op.node.output))

    # ONNX's own rule needs hidden_size, and reads layout in opsets that have none.
    x, _, r = op.inputs[:3]
    x_shape = shape_of(x)
    batch_first = keywords.get("layout") == 1
    steps, batch = x_shape[:2] if x_shape and len(x_shape) == 3 else (None, None)
    if batch_first:
        steps, batch = batch, steps
    directions = 2 if keywords.get("direction") == "bidirectional" else 1
    hidden = keywords.get("hidden_size") or b.axis_size(r, -1)
    state = [batch, directions, hidden] if batch_first else [directions, batch, hidden]
    sequence = [batch, steps, directions, hidden] if batch_first else [steps, *state]
    return [b.typed(y, dtype_of(x), state if i else sequence) for i, y in enumerate(results)]
