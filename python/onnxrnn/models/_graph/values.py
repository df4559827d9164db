"""What conversion knows about each ONNX value.

A value is a `Tensor` if it is constant, `Sizes` or `ShapeOf` if it follows from shapes alone, and
otherwise the FX node that computes it. A node's `meta` holds what is known of its result.
"""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

Size = int | fx.Node  # the node computes a Python int
Shape = tuple[Size, ...]

# Keys of `Node.meta`, all removed when conversion ends.
TYPE = "onnxrnn.type"  # the dtype and shape; either may be None
OTHER_TYPE = "onnxrnn.other_type"  # the TypeProto of what is not a tensor
IS_SIZE = "onnxrnn.is_size"  # the result is a Python int or bool, or a list of them
NONNEGATIVE = "onnxrnn.nonnegative"
EXTERNAL = "onnxrnn.external"  # the constant, parameter or outer node that this one stands for
INITIAL = "onnxrnn.initial"  # the result before training, if it follows from weights alone
RESHAPES = "onnxrnn.reshapes"  # a node with the same elements in the same order


@dataclass(frozen=True, eq=False)
class Sizes:
    """A small tensor held as Python numbers, so that sizes stay symbolic in a captured graph."""

    items: np.ndarray  # of Size
    dtype: torch.dtype
    divisor: int = 1  # for floats: the values are the integer items over this


@dataclass(frozen=True)
class ShapeOf:
    """The shape of a tensor of unknown rank."""

    tensor: fx.Node


Value = torch.Tensor | Sizes | ShapeOf | fx.Node
Scope = ChainMap[str, Value]  # by ONNX name; a subgraph adds a link


def make_sizes(items: Any, dtype: torch.dtype, divisor: int = 1) -> Sizes | torch.Tensor:
    array = np.array(items, dtype=object)
    if any(isinstance(item, fx.Node) for item in array.flat):
        return Sizes(array, dtype, divisor)
    tensor = torch.tensor(array.tolist(), dtype=dtype).reshape(array.shape)
    return tensor if divisor == 1 else tensor / divisor


def dtype_of(value: Value) -> torch.dtype | None:
    if isinstance(value, fx.Node):
        return value.meta.get(TYPE, (None, None))[0]
    return torch.int64 if isinstance(value, ShapeOf) else value.dtype


def shape_of(value: Value) -> Shape | None:
    if isinstance(value, fx.Node):
        return value.meta.get(TYPE, (None, None))[1]
    if isinstance(value, ShapeOf):
        return None
    return tuple(value.items.shape if isinstance(value, Sizes) else value.shape)


def static_shape_of(value: Value) -> tuple[int, ...] | None:
    shape = shape_of(value)
    return shape if shape is not None and is_static(*shape) else None  # type: ignore[return-value]


def is_static(*sizes: Size) -> bool:
    return not any(isinstance(size, fx.Node) for size in sizes)


def is_nonnegative(size: Size) -> bool:
    return size.meta.get(NONNEGATIVE, False) if isinstance(size, fx.Node) else size >= 0


def initial_of(value: Any) -> torch.Tensor | None:
    """A constant's contents, or those that a trainable value starts with."""
    if isinstance(value, fx.Node):
        return value.meta.get(INITIAL)
    return value if isinstance(value, torch.Tensor) else None


def constant_of(node: Any) -> torch.Tensor | None:
    """The constant that an argument in an FX graph stands for."""
    external = node.meta.get(EXTERNAL) if isinstance(node, fx.Node) else None
    return external if type(external) is torch.Tensor else None


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that are the same view of the same memory."""
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


class Unknown(Exception):
    """A handler needs a rank or value that is not known at conversion."""


def known_shape(value: Value) -> Shape:
    if (shape := shape_of(value)) is None:
        raise Unknown("the rank of an input")
    return shape


def known_constant(value: Value) -> torch.Tensor:
    if (tensor := initial_of(value)) is None:
        raise Unknown("the value of a shape, axis or scale input")
    return tensor
