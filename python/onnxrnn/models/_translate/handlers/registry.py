"""The table of handlers."""

from collections.abc import Callable
from typing import Any

from ..._graph.builder import Builder
from ..._graph.operation import Operation

Handler = Callable[[Builder, Operation], Any]

HANDLERS: dict[str, Handler] = {}

# Operators that onnx2fx computes wrongly for some valid node.
# They get our handler or ONNX's definition, or else are refused.
WRONG_IN_ONNX2FX = {
    "Attention",
    "Bernoulli",
    "ConvInteger",
    "DynamicQuantizeLinear",
    "HammingWindow",
    "MaxUnpool",
    "MeanVarianceNormalization",
    "Multinomial",
    "NonMaxSuppression",
    "Optional",
    "OptionalGetElement",
    "OptionalHasElement",
    "QLinearConv",
    "QLinearMatMul",
    "SoftmaxCrossEntropyLoss",
    "SpaceToDepth",
    "Unique",
}


def handles(*op_types: str, onnx2fx_is_wrong: bool = False) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(op_types, handler))
        if onnx2fx_is_wrong:
            WRONG_IN_ONNX2FX.update(op_types)
        return handler

    return register
