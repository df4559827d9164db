"""Operators that pick or replace elements."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.helpers import TO_THE_END, along, cast, cut, positive_axes, with_size
from ..._graph.operation import Operation
from ..._graph.values import (
    Size,
    Sizes,
    Unknown,
    dtype_of,
    is_nonnegative,
    is_static,
    known_shape,
    shape_of,
)
from .registry import handles

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@handles("Slice", "DynamicSlice")  # the second was experimental, but exporters of opset 9 wrote it
def slice_(b: Builder, op: Operation) -> Any:
    try:
        return _slice(b, op)
    except Unknown:
        x = op.inputs[0]
        rank = None if (shape := shape_of(x)) is None else [None] * len(shape)
        return b.typed(b.emit(_runtime.slice_by_data, *map(op.input, range(5))), dtype_of(x), rank)


def _slice(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    if len(op.inputs) == 1:
        starts, ends = op.attribute("starts"), op.attribute("ends")
    else:
        starts, ends = b.ints(op.inputs[1]), b.ints(op.inputs[2])
    axes = op.fixed_ints("axes", 3) or range(len(starts))
    steps = op.fixed_ints("steps", 4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:  # PyTorch has no negative steps, so flip, where position i becomes -1 - i
            size = b.axis_size(x, axis)
            x = b.typed(b.call(torch.flip, x, [axis]), dtype_of(x), shape_of(x))
            if start != -1 and not is_nonnegative(start):  # ONNX clamps it to the first element
                start = b.size(_runtime.maximum, start, b.subtract(0, size))
            start = b.subtract(-1, start)
            end = None if is_static(end) and end >= TO_THE_END else b.subtract(-1, end)
        if is_static(start):
            start = max(-TO_THE_END, min(start, TO_THE_END))
        x = cut(b, x, axis, start, end, abs(step))
    return x


def _wrapped(b: Builder, indices: Any, size: Size) -> Any:
    """int64 indices, with the negative ones counted from the end."""
    indices = cast(b, indices, torch.int64)
    if isinstance(indices, Tensor) and not (indices < 0).any():
        return indices
    is_negative = b.call(torch.lt, indices, 0)
    return b.call(torch.where, is_negative, b.call(torch.add, indices, size), indices)


@handles("Gather")
def gather(b: Builder, op: Operation) -> Any:
    x, indices = op.inputs
    axis, shape = op.attribute("axis", 0), shape_of(x)
    if indices is b.step and isinstance(x, fx.Node) and x.graph is not b.graph:
        return b.at_step(x, axis)
    if shape_of(indices) == ():
        if not isinstance(indices, Tensor | Sizes):  # selecting would read the index back
            position = b.call("reshape", _wrapped(b, indices, b.axis_size(x, axis)), [1])
            return b.call("squeeze", b.call(torch.index_select, x, axis, position), axis)
        if shape is not None and shape[axis] == 1 and b.one_int(indices) in (0, -1):
            (axis,) = positive_axes([axis], len(shape))
            return b.reshape(x, shape[:axis] + shape[axis + 1 :], "squeeze", axis)
        return b.call("select", x, axis, b.one_int(indices))
    if isinstance(indices, Tensor) and indices.numel() and shape is not None:
        (axis,) = positive_axes([axis], len(shape))
        flat = indices.reshape(-1).long()
        first, count = int(flat[0]), len(flat)
        if first >= 0 and torch.equal(flat, torch.arange(first, first + count)):
            part = (
                x if (first, count) == (0, shape[axis]) else b.call("narrow", x, axis, first, count)
            )
            part = b.typed(part, dtype_of(x), with_size(shape, axis, count))
            return b.reshape(part, [*shape[:axis], *indices.shape, *shape[axis + 1 :]])
    return along(b, x, axis, cast(b, indices, torch.int64))


@handles("GatherElements")
def gather_elements(b: Builder, op: Operation) -> Any:
    x, axis = op.inputs[0], op.attribute("axis", 0)
    return b.call(torch.gather, x, axis, _wrapped(b, op.inputs[1], b.axis_size(x, axis)))


@handles("Compress", after_users=True)
def compress(b: Builder, op: Operation) -> Any:
    x, axis = op.inputs[0], op.attribute("axis")
    call = b.call if b.folds(op.inputs) else b.emit
    kept = call("flatten", call(torch.nonzero, op.inputs[1]))
    return call(torch.index_select, call("flatten", x) if axis is None else x, axis or 0, kept)


@handles("NonZero")
def nonzero(b: Builder, op: Operation) -> Any:
    return b.call("t", b.call(torch.nonzero, op.inputs[0]))


def _coordinates(b: Builder, indices: Any) -> list[Any]:
    """One index tensor for each axis that the last dimension of `indices` addresses."""
    count = known_shape(indices)[-1]
    if not isinstance(count, int):
        raise Unknown("the last size of indices")
    if count == 0:
        raise NotImplementedError("the last size of indices must be at least 1, got 0")
    indices = cast(b, indices, torch.int64)
    return [b.call("select", indices, -1, i) for i in range(count)]


def _flat_positions(b: Builder, x: Any, indices: Any) -> tuple[Any, int]:
    """Row numbers in x with its addressed axes flattened, and the number of those axes."""
    coordinates = _coordinates(b, indices)
    rows = None
    for axis, coordinate in enumerate(coordinates):
        size = b.axis_size(x, axis)
        position = _wrapped(b, coordinate, size)
        rows = (
            position if rows is None else b.call(torch.add, b.call(torch.mul, rows, size), position)
        )
    return b.call("reshape", rows, [-1]), len(coordinates)


@handles("GatherND")
def gather_nd(b: Builder, op: Operation) -> Any:
    x, indices = op.inputs
    rank = len(known_shape(indices))
    if rank == 1:  # a 0-d index would be read back
        shape = known_shape(indices)
        indices = b.typed(b.call("unsqueeze", indices, 0), dtype_of(indices), [1, *shape])
    batch = [
        b.call("reshape", b.arange(b.axis_size(x, axis)), [-1] + [1] * (rank - 2 - axis))
        for axis in range(op.attribute("batch_dims", 0))
    ]
    picked = b.call(operator.getitem, x, (*batch, *_coordinates(b, indices)))
    return b.call("squeeze", picked, 0) if rank == 1 else picked


@handles("ScatterElements", "Scatter")
def scatter_elements(b: Builder, op: Operation) -> Any:
    x, indices, updates = op.inputs
    axis = op.attribute("axis", 0)
    arguments = x, axis, _wrapped(b, indices, b.axis_size(x, axis)), updates
    if (reduction := op.choice("reduction", "none", *_SCATTER_REDUCTIONS)) == "none":
        return b.call(torch.scatter, *arguments)
    return b.call(torch.scatter_reduce, *arguments, _SCATTER_REDUCTIONS[reduction])


@handles("ScatterND")
def scatter_nd(b: Builder, op: Operation) -> Any:
    x, indices, updates = op.inputs
    reduction = op.choice("reduction", "none", *_SCATTER_REDUCTIONS)
    shape = known_shape(x)
    if reduction == "none" and (box := _as_box(indices, shape)) is not None:
        sizes = [len(span) for span in box]
        return _replace_box(b, x, box, b.reshape(updates, [*sizes, *shape[len(box) :]]))
    if reduction in ("none", "add") and len(known_shape(indices)) > 1:
        return b.call(torch.index_put, x, _coordinates(b, indices), updates, reduction == "add")
    rows, addressed = _flat_positions(b, x, indices)
    width = b.multiply(*shape[addressed:])
    updates = b.call("reshape", updates, [-1, width])
    rows = b.call("expand_as", b.call("unsqueeze", rows, 1), updates)
    arguments = b.call("reshape", x, [-1, width]), 0, rows, updates
    if reduction == "none":
        return b.call("reshape", b.call(torch.scatter, *arguments), list(shape))
    reduced = b.call(torch.scatter_reduce, *arguments, _SCATTER_REDUCTIONS[reduction])
    return b.call("reshape", reduced, list(shape))


def _as_box(indices: Any, shape: Sequence[Size]) -> list[range] | None:
    """The block that constant indices list in order, which is how `x[a:b] = y` is exported."""
    if not isinstance(indices, Tensor) or indices.numel() == 0:
        return None
    rows = indices.reshape(-1, indices.shape[-1])
    box = [range(a, z + 1) for a, z in zip(rows[0].tolist(), rows[-1].tolist(), strict=True)]
    for span, size in zip(box, shape, strict=False):
        if not (isinstance(size, int) and 0 <= span.start < span.stop <= size):
            return None
    if torch.Size(map(len, box)).numel() != len(rows):
        return None
    grid = torch.cartesian_prod(*(torch.arange(span.start, span.stop) for span in box))
    return box if torch.equal(grid.reshape(rows.shape), rows) else None


def _replace_box(b: Builder, x: Any, box: list[range], updates: Any, axis: int = 0) -> Any:
    if axis == len(box):
        return updates
    start, stop = box[axis].start, box[axis].stop
    part = cut(b, x, axis, start, stop)
    replaced = _replace_box(b, part, box, updates, axis + 1)
    return replaced if part is x else b.call(torch.slice_scatter, x, replaced, axis, start, stop)


@handles("ReverseSequence")
def reverse_sequence(b: Builder, op: Operation) -> Any:
    x, lengths = op.inputs
    time_axis = op.attribute("time_axis", 0)
    trailing = [1] * (len(known_shape(x)) - 2)
    steps, lengths = (
        b.call("reshape", each, [*([-1, 1] if axis == 0 else [1, -1]), *trailing])
        for each, axis in (
            (b.arange(b.axis_size(x, time_axis)), time_axis),
            (lengths, 1 - time_axis),
        )
    )
    mirrored = b.call(torch.sub, b.call(torch.sub, lengths, 1), steps)
    sources = b.call(torch.where, b.call(torch.lt, steps, lengths), mirrored, steps)
    return b.call(torch.gather, x, time_axis, b.call("expand_as", sources, x))


@handles("OneHot")
def one_hot(b: Builder, op: Operation) -> Any:
    indices, depth, values = op.inputs
    axis, count = op.attribute("axis", -1), b.one_int(depth)
    indices = _wrapped(b, indices, count) if op.opset >= 11 else cast(b, indices, torch.int64)
    is_on = b.call(torch.eq, b.call("unsqueeze", indices, -1), b.arange(count))
    off, on = (b.call("select", values, 0, i) for i in (0, 1))
    result = b.call(torch.where, is_on, on, off)
    return result if axis == -1 else b.call(torch.movedim, result, -1, axis)
