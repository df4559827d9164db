"""Computes on shapes with Python ints, which stay symbolic where tensors would be read back."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from .. import _runtime
from .._graph.builder import Builder
from .._graph.operation import Operation
from .._graph.values import ShapeOf, Size, Sizes, is_nonnegative, is_static, make_sizes, shape_of
from .._read.tensors import torch_dtype
from .handlers import HANDLERS
from .type_inference import is_fully_known, least_bytes

_MOST_ITEMS = 64
_LARGEST_EXACT_FACTOR = 64  # times any usual size, still an integer that float32 holds exactly
_HOLD_SIZES = (torch.int64, torch.int32, torch.float32, torch.float64)

# Operators that only move elements, with the inputs that hold them.
_MOVERS = {
    "Concat": slice(None),
    **dict.fromkeys(
        "Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split(),  # noqa: SIM905
        slice(1),
    ),
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def compute(b: Builder, op: Operation) -> Any:
    """The results of a node that works on shapes; None for one that needs tensors."""
    if op.type in ("Shape", "Size"):
        return _measure(b, op)
    if isinstance(op.input(0), ShapeOf):
        return _read_unranked(b, op)
    if not any(isinstance(value, Sizes) for value in op.inputs):
        return None
    if op.type in _MOVERS:
        return _move(b, op)
    if op.type in ("Cast", "Floor", "Ceil"):
        return _round(b, op)
    if op.type in ("Mul", "Div") and (scaled := _scale(b, op)) is not None:
        return scaled
    operands = [_items(value) for value in op.inputs]
    if op.type == "ReduceProd" and operands[0] is not None and operands[0].ndim == 1:
        return _product(b, op, operands[0])
    function = _elementwise(b, op)
    if function is None or any(items is None for items in operands):
        return None
    dtype = torch.bool if op.type in _COMPARISONS else op.inputs[-1].dtype
    return make_sizes(np.frompyfunc(function, len(operands), 1)(*operands), dtype)


def _items(value: Any) -> Any:
    """An array of the value's elements, if they are few whole numbers."""
    if isinstance(value, Sizes):
        return value.items if value.divisor == 1 else None
    if not isinstance(value, Tensor) or value.numel() > _MOST_ITEMS:
        return None
    if value.is_floating_point():
        if not torch.equal(value.long().to(value.dtype), value):
            return None
        value = value.long()
    return np.array(value.tolist(), dtype=object).reshape(value.shape)


def _measure(b: Builder, op: Operation) -> Any:
    (value,) = op.inputs
    if isinstance(value, ShapeOf):
        rank = b.size("dim", value.tensor)
        return make_sizes([rank] if op.type == "Shape" else rank, torch.int64)
    shape = shape_of(value)
    if op.type == "Size":
        count = b.size("numel", value) if shape is None else b.multiply(*shape)
        return make_sizes(count, torch.int64)
    part = slice(op.attribute("start", 0), op.attribute("end"))
    if shape is not None:
        return make_sizes(shape[part], torch.int64)
    return (
        ShapeOf(value) if part == slice(0, None) else b.call(operator.getitem, ShapeOf(value), part)
    )


def _read_unranked(b: Builder, op: Operation) -> Any:
    axes = _items(op.input(1))
    if op.type != "Gather" or axes is None:
        return None
    tensor = op.inputs[0].tensor
    return make_sizes(np.frompyfunc(lambda i: b.axis_size(tensor, i), 1, 1)(axes), torch.int64)


def _move(b: Builder, op: Operation) -> Any:
    """Runs the operator on the elements' positions, then looks the elements up."""
    if not all(
        is_fully_known(result) and (least_bytes(result) or 0) <= 8 * _MOST_ITEMS
        for result in op.inferred
    ):
        return None
    inputs = list(op.inputs)
    table: list[Size] = []
    for i in range(len(inputs))[_MOVERS[op.type]]:
        if (items := _items(inputs[i])) is None:
            return None
        inputs[i] = torch.arange(items.size).reshape(items.shape) + len(table)
        table += items.flat
    if not all(value is None or isinstance(value, Tensor) for value in inputs):
        return None
    moved = HANDLERS[op.type](b, replace(op, inputs=inputs))
    elements = np.array(table, dtype=object)
    return [
        make_sizes(elements[positions.numpy()], op.inputs[0].dtype)
        for positions in (moved if isinstance(moved, list) else [moved])
    ]


def _round(b: Builder, op: Operation) -> Any:
    sizes = op.inputs[0]
    dtype = torch_dtype(op.attribute("to")) if op.type == "Cast" else sizes.dtype
    function: Callable[[Size], Size]
    if op.type == "Floor":
        function = lambda item: b.floor_divide(item, sizes.divisor)  # noqa: E731
    elif op.type == "Ceil":
        function = lambda item: b.ceil_divide(item, sizes.divisor)  # noqa: E731
    elif dtype == sizes.dtype:
        return sizes
    elif dtype == torch.bool:
        function = lambda item: _compare(b, operator.ne, item, 0)  # noqa: E731
    elif sizes.dtype == torch.bool or dtype not in _HOLD_SIZES:
        return None
    elif dtype.is_floating_point:
        return replace(sizes, dtype=dtype)
    else:
        function = lambda item: _truncating_divide(b, item, sizes.divisor)  # noqa: E731
    return make_sizes(np.frompyfunc(function, 1, 1)(sizes.items), dtype)


def _scale(b: Builder, op: Operation) -> Any:
    """Floats times or over a constant, where rounding the result gives what float32 would."""
    sizes, factor = op.inputs
    if op.type == "Mul" and isinstance(sizes, Tensor):
        factor, sizes = sizes, factor
    if not (isinstance(factor, Tensor) and factor.is_floating_point() and factor.numel() == 1):
        return None
    if sizes.divisor != 1 or not 0 < factor.item() < 2**24:
        return None
    above, below = factor.item().as_integer_ratio()
    if op.type == "Div":
        above, below = below, above
    if above > _LARGEST_EXACT_FACTOR:
        return None
    factors = np.full(factor.shape, above, dtype=object)
    return make_sizes(np.frompyfunc(b.multiply, 2, 1)(sizes.items, factors), sizes.dtype, below)


def _product(b: Builder, op: Operation, items: np.ndarray) -> Any:
    if op.attribute("noop_with_empty_axes"):
        return None
    product = b.multiply(*items)
    return make_sizes([product] if op.attribute("keepdims", 1) else product, op.inputs[0].dtype)


def _elementwise(b: Builder, op: Operation) -> Callable[..., Any] | None:
    if op.type in _COMPARISONS:
        return lambda x, y: _compare(b, _COMPARISONS[op.type], x, y)
    if op.type == "Where" and getattr(op.inputs[1], "dtype", None) != torch.bool:
        return lambda flag, x, y: (
            b.size(_runtime.choose, flag, x, y) if isinstance(flag, fx.Node) else x if flag else y
        )
    functions: dict[str, Callable[..., Any]] = {
        "Add": b.add,
        "Sub": b.subtract,
        "Mul": b.multiply,
        "Neg": lambda x: b.subtract(0, x),
        "Abs": lambda x: b.size(_runtime.maximum, x, b.subtract(0, x)),
        "Not": lambda x: b.size(operator.eq, x, False),
        "And": lambda x, y: b.size(operator.and_, x, y),
        "Or": lambda x, y: b.size(operator.or_, x, y),
    }
    if len(op.inputs) == 2:
        functions["Max"] = lambda x, y: b.size(_runtime.maximum, x, y)
        functions["Min"] = lambda x, y: b.subtract(b.add(x, y), b.size(_runtime.maximum, x, y))
    if getattr(op.inputs[0], "dtype", None) in (torch.int64, torch.int32):
        functions["Div"] = lambda x, y: _truncating_divide(b, x, y)
        if not op.attribute("fmod"):
            functions["Mod"] = lambda x, y: b.size(operator.mod, x, y)
    return functions.get(op.type)


def _compare(b: Builder, compare: Callable[[Any, Any], Any], x: Size, y: Size) -> Any:
    if x is y:
        return compare(0, 0)
    if is_static(y) and not is_nonnegative(y):
        # Exporters test shapes for -1, the mark of a size to keep. Sizes 0 and 1 are no issue here.
        return compare(0, y) if is_nonnegative(x) and not is_static(x) else b.size(compare, x, y)
    return b.size(compare, b.size(_runtime.comparable, x), b.size(_runtime.comparable, y))


def _truncating_divide(b: Builder, x: Size, y: Size) -> Size:
    """ONNX rounds an integer quotient toward zero, and Python down."""
    if y == 1 or (is_nonnegative(x) and is_nonnegative(y)):
        return b.floor_divide(x, y)
    return b.size(_runtime.truncating_divide, x, y)
