"""What a translation needs from an exporter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch

Value = Any  # the exporter's own handle for a tensor

FLOAT, INT32, FLOAT16, BFLOAT16 = 1, 6, 10, 16  # from TensorProto.DataType
_FIRST_OPSET_WITH_AXES_INPUT = 13


class NoOnnxNodeError(NotImplementedError):
    """The call computes something that ONNX's recurrent nodes cannot express."""


class Graph(ABC):
    """The ONNX graph under construction."""

    opset: int

    @abstractmethod
    def node(self, op_type: str, *inputs: Value | None, outputs: int = 1, **attributes: Any) -> Any:
        """Adds a node. Returns its output, or a sequence of them if it has several."""

    @abstractmethod
    def constant(self, tensor: torch.Tensor) -> Value: ...

    @abstractmethod
    def dtype(self, argument: Value) -> int | None:
        """The ONNX element type of one of the operator's arguments, if it is known."""

    @abstractmethod
    def last_size(self, argument: Value) -> int | None:
        """The size of the last axis of one of the operator's arguments, if it is fixed."""

    def scan(self, body: Any, states: list[Value], sequences: list[Value], reverse: bool) -> Any:
        """A Scan with one collected result, whose body is a `GraphProto`."""
        raise NoOnnxNodeError(
            "resets and mask, and a projection with initial states or in half precision, cannot be "
            "exported with dynamo=False: use onnxrnn.to_onnx"
        )

    def ints(self, values: Iterable[int]) -> Value:
        return self.constant(torch.tensor(list(values), dtype=torch.int64, device="cpu"))

    def transpose(self, value: Value | None, *order: int) -> Value | None:
        return None if value is None else self.node("Transpose", value, perm=list(order))

    def take(self, value: Value, indices: Iterable[int]) -> Value:
        return self.node("Gather", value, self.ints(indices), axis=0)

    def concat(self, values: list[Value], axis: int = 0) -> Value:
        return values[0] if len(values) == 1 else self.node("Concat", *values, axis=axis)

    def stack(self, values: list[Value]) -> Value:
        if self.opset < _FIRST_OPSET_WITH_AXES_INPUT:
            return self.concat([self.node("Unsqueeze", value, axes=[0]) for value in values])
        return self.concat([self.node("Unsqueeze", value, self.ints([0])) for value in values])
