"""LSTM, GRU and RNN."""

from typing import Any

from .... import _C
from ....importers import read_node
from ..._graph.builder import Builder
from ..._graph.operation import Operation
from ..._graph.values import dtype_of, shape_of
from .registry import handles


@handles("LSTM", "GRU", "RNN")
def recurrent(b: Builder, op: Operation) -> Any:
    function, _, keywords = read_node(op.hand_over(), op.opset)
    results = b.unpack(b.call(function, *op.inputs, **keywords), len(op.node.output))

    # ONNX's own rule needs hidden_size, and reads layout in opsets that have none.
    x, _, r = op.inputs[:3]
    x_shape = shape_of(x) or ()
    sequence, state = _C.output_shapes(
        x_shape if len(x_shape) == 3 else (None, None, None),
        keywords.get("hidden_size") or b.axis_size(r, -1),
        keywords.get("direction", "forward"),
        keywords.get("layout", 0),
    )
    return [b.typed(y, dtype_of(x), state if i else sequence) for i, y in enumerate(results)]
