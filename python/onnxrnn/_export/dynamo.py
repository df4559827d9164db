"""The translations as `torch.onnx.export(..., dynamo=True)` calls them."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import evaluator, ir, opset18

from .._torch.operators import by_name, parameters_of
from .graph import Graph, Value
from .nodes import TRANSLATIONS


class _RecordedGraph(Graph):
    """The exporter records each call of an onnxscript operator, and converts the opset later."""

    opset = opset18.version

    def node(self, op_type: str, *inputs: Value | None, outputs: int = 1, **attributes: Any) -> Any:
        return getattr(opset18, op_type)(*inputs, **attributes)

    def constant(self, tensor: torch.Tensor) -> Value:
        return self.node("Constant", value=ir.tensor(tensor.numpy()))

    def scan(self, body: Any, states: list[Value], sequences: list[Value], reverse: bool) -> Any:
        # The recorder cannot tell how many results a Scan has, so it is only given the node.
        node = ir.node(
            "Scan",
            [*states, *sequences],
            {
                "body": ir.serde.deserialize_graph(body),
                "num_scan_inputs": len(sequences),
                "scan_input_directions": [int(reverse)] * len(sequences),
                "scan_output_directions": [int(reverse)],
            },
            num_outputs=len(states) + 1,
            version=self.opset,
        )
        evaluator.default().nodes.append(node)  # type: ignore[attr-defined]
        return node.outputs

    def dtype(self, argument: Value) -> int | None:
        return argument.dtype

    def last_size(self, argument: Value) -> int | None:
        size = argument.shape[-1] if argument.shape else None
        return size if isinstance(size, int) else None


def translation_table() -> dict[Any, Callable[..., Any]]:
    operators = {name: getattr(torch.ops.onnxrnn, name).default for name in TRANSLATIONS}
    return {operator: _translation(name, operator) for name, operator in operators.items()}


def _translation(name: str, operator: Any) -> Callable[..., Any]:
    defaults = {argument.name: argument.default_value for argument in parameters_of(operator)}

    def translate(*args: Any, **kwargs: Any) -> Any:
        arguments = defaults | by_name(operator, args, kwargs)
        results = tuple(TRANSLATIONS[name](_RecordedGraph(), arguments))
        return results if len(results) > 1 else results[0]

    translate.__name__ = translate.__qualname__ = f"onnxrnn_{name}"  # for the exporter's messages
    return translate
