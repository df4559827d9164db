"""Operators that make, reshape, join or cut tensors."""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.helpers import cast, in_precision, positive_axes, with_size
from ..._graph.operation import Operation
from ..._graph.values import (
    Size,
    Sizes,
    Unknown,
    dtype_of,
    initial_of,
    is_nonnegative,
    is_static,
    known_shape,
    shape_of,
    static_shape_of,
)
from ..._read.tensors import from_proto, torch_dtype
from .registry import handles


@handles("Identity")
def identity(b: Builder, op: Operation) -> Any:
    return op.inputs[0]


@handles("Dropout")
def dropout(b: Builder, op: Operation) -> Any:
    x, training = op.inputs[0], op.input(2)
    if training is not None and (initial_of(training) is None or bool(training)):
        raise NotImplementedError("training_mode must be the constant false; export in eval mode")
    if not op.wants(1):
        return x
    return [x, b.call("expand_as", b.scalar(True, torch.bool), x)]


@handles("Cast", "CastLike")
def convert_elements(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    dtype = torch_dtype(op.attribute("to")) if op.type == "Cast" else dtype_of(op.inputs[1])
    if dtype is None:
        return b.call("to", x, op.inputs[1])
    return b.typed(cast(b, x, dtype), dtype, shape_of(x))


@handles("Reshape")
def reshape(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    shape = b.ints(op.inputs[1])
    if not op.attribute("allowzero"):
        if not isinstance(op.inputs[1], Sizes) and not is_static(*shape):  # read from data
            return b.typed(_reshape_by_data(b, x, shape), dtype_of(x), [None] * len(shape))
        shape = [b.axis_size(x, axis) if size == 0 else size for axis, size in enumerate(shape)]
    if -1 in shape and (current := shape_of(x)) is not None:
        shape[shape.index(-1)] = _remaining_size(current, [size for size in shape if size != -1])
    return b.reshape(x, shape)


def _reshape_by_data(b: Builder, x: Any, shape: list[Size]) -> Any:
    for axis, current in enumerate(known_shape(x)[: len(shape)]):
        shape[axis] = b.size(_runtime.size_or, shape[axis], current)
    return b.call("reshape", x, shape)


def _remaining_size(shape: Sequence[Size], others: Sequence[Size]) -> int:
    """The size that -1 stands for, if the free sizes on both sides cancel; else -1."""
    free, fixed = [], []
    for sizes in (shape, others):
        factors = [factor for size in sizes for factor in _factors(size)]
        free.append(Counter(size for size in factors if not isinstance(size, int)))
        fixed.append(math.prod(size for size in factors if isinstance(size, int)))
    divides = free[0] == free[1] and fixed[1] > 0 and fixed[0] % fixed[1] == 0
    return fixed[0] // fixed[1] if divides else -1


def _factors(size: Any) -> Iterator[Size]:
    pending = [size]
    while pending:
        size = pending.pop()
        if isinstance(size, int) or size.target is not operator.mul:
            yield size
        else:
            pending += size.args


@handles("Flatten")
def flatten(b: Builder, op: Operation) -> Any:
    x, axis = op.inputs[0], op.attribute("axis", 1)
    if shape_of(x) is None and axis >= 0:
        return b.reshape(x, [b.multiply(*(b.axis_size(x, i) for i in range(axis))), -1])
    shape = known_shape(x)
    return b.reshape(x, [b.multiply(*shape[:axis]), b.multiply(*shape[axis:])])


@handles("Squeeze")
def squeeze(b: Builder, op: Operation) -> Any:
    if op.input(1) is not None and initial_of(op.inputs[1]) is None:
        return b.emit(_runtime.squeeze_by_data, *op.inputs)
    x, axes = op.inputs[0], op.fixed_ints("axes", 1)
    shape = shape_of(x)
    if not axes:
        if (static := static_shape_of(x)) is not None:
            return b.reshape(x, [size for size in static if size != 1])
        return b.call("squeeze", x)
    if shape is None or not all(-len(shape) <= axis < len(shape) for axis in axes):
        return b.call("squeeze", x, axes)
    axes = positive_axes(axes, len(shape))
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    # Unlike reshape, torch.squeeze passes over an axis that is not 1 without a word.
    is_safe = len(axes) == 1 and shape[axes[0]] == 1
    return b.reshape(x, kept, *(("squeeze", axes[0]) if is_safe else ()))


@handles("Unsqueeze")
def unsqueeze(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    axes: Any = op.attribute("axes", []) if op.input(1) is None else b.ints(op.inputs[1])
    if (shape := shape_of(x)) is None or not is_static(*axes):
        rank = None if shape is None else [None] * (len(shape) + len(axes))
        return b.typed(b.emit(_runtime.unsqueeze, x, axes), dtype_of(x), rank)
    sizes = list(shape)
    for axis in sorted(positive_axes(axes, len(shape) + len(axes))):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes, *(("unsqueeze", axes[0]) if len(axes) == 1 else ()))


@handles("Transpose")
def transpose(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    order = op.attribute("perm") or list(reversed(range(len(known_shape(x)))))
    if (shape := shape_of(x)) is None or len(shape) != len(order):
        return b.typed(b.call("permute", x, order), dtype_of(x), [None] * len(order))
    moved = [axis for axis in order if shape[axis] != 1]
    if moved == sorted(moved):
        return b.reshape(x, [shape[axis] for axis in order], "permute", order)
    return b.call("permute", x, order)


@handles("Concat")
def concat(b: Builder, op: Operation) -> Any:
    if len(op.inputs) == 1:
        return op.inputs[0]
    return b.call(torch.cat, op.inputs, op.attribute("axis"))


@handles("Split")
def split(b: Builder, op: Operation) -> Any:
    x, axis, count = op.inputs[0], op.attribute("axis", 0), len(op.node.output)
    given = op.input(1)
    if given is not None and static_shape_of(given) is None:  # it has a size for each output
        given = b.reshape(given, [count])
    sizes = op.attribute("split") if given is None else b.ints(given)
    if not sizes:
        whole = b.axis_size(x, axis)
        part = b.ceil_divide(whole, count)
        sizes = [part] * (count - 1) + [b.subtract(whole, b.multiply(part, count - 1))]
    parts = b.unpack(b.call(torch.split, x, sizes, axis), count)
    if (shape := shape_of(x)) is not None:
        for part, size in zip(parts, sizes, strict=True):
            b.typed(part, dtype_of(x), with_size(shape, axis, size))
    return parts


@handles("Expand")
def expand(b: Builder, op: Operation) -> Any:
    if _has_unknown_length(op.inputs[1]):
        return b.call_module("node", _runtime.Repeated(tiles=False), *op.inputs)
    x, target = op.inputs[0], b.ints(op.inputs[1])
    if (current := shape_of(x)) is None:
        return b.call(torch.where, b.call("expand", b.scalar(True, torch.bool), target), x, x)
    rank = max(len(current), len(target))
    padded = ([*[1] * (rank - len(sizes)), *sizes] for sizes in (current, target))
    shape = [_broadcast(b, *pair) for pair in zip(*padded, strict=True)]
    if tuple(shape) == current:
        return x
    return b.typed(b.call("expand", x, shape), dtype_of(x), shape)


def _has_unknown_length(sizes: Any) -> bool:
    return initial_of(sizes) is None and static_shape_of(sizes) is None


def _broadcast(b: Builder, current: Size, target: Size) -> Size:
    if target in (1, -1, current):
        return current
    if current == 1 or is_static(target):
        return target
    return current if is_static(current) else b.size(_runtime.broadcast, current, target)


@handles("Tile")
def tile(b: Builder, op: Operation) -> Any:
    if _has_unknown_length(op.inputs[1]):
        return b.call_module("node", _runtime.Repeated(tiles=True), *op.inputs)
    x, repeats = op.inputs[0], b.ints(op.inputs[1])
    shape = [b.multiply(b.axis_size(x, axis), count) for axis, count in enumerate(repeats)]
    return b.typed(b.call("repeat", x, repeats), dtype_of(x), shape)


@handles("ConstantOfShape")
def constant_of_shape(b: Builder, op: Operation) -> Any:
    proto = op.attribute("value")
    value = torch.zeros((), dtype=torch.float32) if proto is None else from_proto(proto)
    shape = b.ints(op.inputs[0])
    filled = b.call("expand", b.scalar(value.item(), value.dtype), shape)
    return b.typed(filled, value.dtype, shape)


@handles("Range")
def number_range(b: Builder, op: Operation) -> Any:
    start, limit, delta = op.inputs
    if (dtype := dtype_of(start)) is None:
        raise Unknown("the type of start")
    call = b.call if b.folds(op.inputs) else b.emit  # so that the module holds the model's tensors

    def wide(x: Any) -> Any:
        is_half = dtype in (torch.float16, torch.bfloat16)
        return call(in_precision(op.attribute("stash_type", 1)), x) if is_half else x

    is_whole = not dtype.is_floating_point or all(map(_is_whole, op.inputs))
    if is_whole and isinstance(delta, Tensor):
        step = int(delta)
        first, last = (b.one_int(end) for end in ((start, limit) if step > 0 else (limit, start)))
        count = b.ceil_divide(b.subtract(last, first), abs(step))
    else:
        span = b.call("double", b.call(torch.sub, wide(limit), wide(start)))
        count = b.one_int(b.call(torch.ceil, b.call(torch.div, span, delta)))
    count = b.at_least_zero(count)
    like = b.like(dtype)
    numbers = b.call(_runtime.arange, wide_like := wide(like), count)
    for function, operand, neutral in ((torch.mul, delta, 1), (torch.add, start, 0)):
        if not (isinstance(operand, Tensor) and operand.item() == neutral):
            numbers = b.call(function, numbers, operand)
    numbers = numbers if wide_like is like else b.call("to", numbers, like)
    return b.typed(numbers, dtype, [count if is_nonnegative(count) else None])


def _is_whole(value: Any) -> bool:
    if isinstance(value, Sizes):
        return value.divisor == 1
    return isinstance(value, Tensor) and float(value).is_integer()


@handles("EyeLike")
def eye_like(b: Builder, op: Operation) -> Any:
    x, code = op.inputs[0], op.attribute("dtype")
    rows = b.call(torch.add, b.arange(b.axis_size(x, 0)), op.attribute("k", 0))
    eye = b.call(torch.eq, b.call("unsqueeze", rows, 1), b.arange(b.axis_size(x, 1)))
    return b.call("to", eye, x if code is None else b.like(torch_dtype(code)))


@handles("Trilu")
def triangle(b: Builder, op: Operation) -> Any:
    diagonal = 0 if op.input(1) is None else b.one_int(op.inputs[1])
    return b.call(torch.triu if op.attribute("upper", 1) else torch.tril, op.inputs[0], diagonal)
