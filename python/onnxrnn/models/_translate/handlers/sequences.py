"""Operators on sequences, which are Python lists of tensors."""

import operator
from typing import Any

import torch

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.operation import Operation
from ..._graph.values import known_shape, make_sizes
from .registry import handles


@handles("SplitToSequence")
def split_to_sequence(b: Builder, op: Operation) -> Any:
    x, sizes, axis = op.inputs[0], op.input(1), op.attribute("axis", 0)
    if sizes is None and not op.attribute("keepdims", 1):
        return b.emit(_runtime.as_sequence, b.emit(torch.unbind, x, axis))
    if sizes is not None:
        sizes = b.ints(sizes) if known_shape(sizes) else b.one_int(sizes)
    return b.emit(_runtime.as_sequence, b.emit(torch.split, x, 1 if sizes is None else sizes, axis))


@handles("SequenceAt")
def sequence_at(b: Builder, op: Operation) -> Any:
    return b.emit(operator.getitem, op.inputs[0], b.one_int(op.inputs[1]))


@handles("SequenceConstruct")
def sequence_construct(b: Builder, op: Operation) -> Any:
    return b.emit(_runtime.as_sequence, op.inputs)


@handles("SequenceEmpty")
def sequence_empty(b: Builder, op: Operation) -> Any:
    return b.emit(_runtime.empty_sequence)


@handles("SequenceInsert")
def sequence_insert(b: Builder, op: Operation) -> Any:
    sequence, tensor = op.inputs[:2]
    position = b.emit(len, sequence) if op.input(2) is None else b.one_int(op.inputs[2])
    return b.emit(_runtime.with_inserted, sequence, tensor, position)


@handles("SequenceErase")
def sequence_erase(b: Builder, op: Operation) -> Any:
    position = -1 if op.input(1) is None else b.one_int(op.inputs[1])
    return b.emit(_runtime.with_erased, op.inputs[0], position)


@handles("SequenceLength")
def sequence_length(b: Builder, op: Operation) -> Any:
    return make_sizes(b.size(len, op.inputs[0]), torch.int64)


@handles("ConcatFromSequence")
def concat_from_sequence(b: Builder, op: Operation) -> Any:
    sequence, axis = op.inputs[0], op.attribute("axis")
    if not op.attribute("new_axis"):
        return b.emit(torch.cat, sequence, axis)
    parts: Any = sequence.args[0] if sequence.target is _runtime.as_sequence else None
    if getattr(parts, "target", None) is torch.unbind:  # which torch.export gives a fixed length
        return b.emit(torch.movedim, *parts.args, axis)
    return b.emit(torch.stack, sequence, axis)
