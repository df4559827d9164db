"""Writes instructions for operands that are given element by element.

An operand is an array of *places*, each of which is a buffer's number and an offset in it. So
whatever only moves data needs no instruction: it moves the places. An instruction reads its operand
where it lies if strides can describe that, and otherwise gets a copy.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .code import (
    CONSTANT,
    DOUBLE,
    FLOAT,
    REDUCTIONS,
    Buffer,
    Code,
    Function,
    Instruction,
    NotHeld,
    Shape,
    View,
)
from .strides import Box, boxes_of, first_steps, memory_order, merged, strides_of

ZERO = 0  # the place of a zero, so that an operator which pads with zeros can move places
UNUSED = -1  # stands for an element that nothing will read
_SHIFT = 32
_OFFSET = 2**_SHIFT - 1
_MOST_ELEMENTS = 2**27  # of all values together, as lowering keeps a place for each


class Builder:
    def __init__(self) -> None:
        self.code: Code = []
        self.buffers = [Buffer(1, FLOAT, CONSTANT, np.zeros(1, FLOAT))]
        self.products: dict[Buffer, Instruction] = {}  # how to add what some buffers hold to a sum
        self.cuts: dict[bytes, np.ndarray] = {}  # the levels by which a weight's rows were split
        self._copies: dict[Any, View] = {}
        self._elements = 0

    def take_code(self) -> Code:
        """The code so far. What follows shares none of its copies."""
        code, self.code, self._copies = self.code, [], {}
        return code

    def new(self, shape: Shape, dtype: np.dtype, level: int, values: Any = None) -> np.ndarray:
        """The places of a new contiguous buffer."""
        size = math.prod(shape)
        self._elements += size
        if self._elements > _MOST_ELEMENTS or len(self.buffers) >= 2**20:
            raise NotHeld(f"the call computes more than {_MOST_ELEMENTS:,} elements")
        first = len(self.buffers) << _SHIFT
        self.buffers.append(Buffer(size, dtype, level, values))
        return np.arange(first, first + size).reshape(shape)

    def constant(self, values: np.ndarray) -> np.ndarray:
        once = _without_repeats(values)
        if once.size > 1 and not once.flat[0] and not once.tobytes().strip(b"\0"):
            once = np.zeros((1,) * once.ndim, once.dtype)
        places = self.new(once.shape, once.dtype, CONSTANT, once.flatten())
        return places if once.shape == values.shape else np.broadcast_to(places, values.shape)

    def result(
        self, shape: Shape, dtype: np.dtype, sources: Sequence[View], order: Any = None
    ) -> tuple[np.ndarray, View]:
        """A new buffer for what follows from `sources`, with its axes in `order` in memory."""
        order = range(len(shape)) if order is None else order
        level = max((view.buffer.level for view in sources), default=CONSTANT)
        places = self.new(tuple(shape[axis] for axis in order), dtype, level)
        places = places.transpose(np.argsort(order))
        return places, View(self.buffers[-1], 0, tuple(x // 8 for x in places.strides))

    def add(self, name: str, fields: list[Any], *targets: View) -> None:
        self.code.append(Instruction(name, fields, list(targets)))

    def buffers_of(self, places: np.ndarray) -> list[int]:
        low, high = places.min() >> _SHIFT, places.max() >> _SHIFT
        numbers = [int(low)] if low == high else np.unique(places >> _SHIFT).tolist()
        return [number for number in numbers if number >= 0]

    def level_of(self, places: np.ndarray) -> int:
        return max(self.buffers[number].level for number in self.buffers_of(places))

    def is_zero(self, places: np.ndarray) -> bool:
        values = (self.buffers[number].values for number in self.buffers_of(places))
        return all(each is not None and not each.any() for each in values)

    def levels(self, places: np.ndarray) -> np.ndarray:
        return np.array([buffer.level for buffer in self.buffers])[places >> _SHIFT]

    def view(
        self,
        places: np.ndarray,
        dtype: np.dtype,
        contiguous: int = 0,
        needed: np.ndarray | None = None,
    ) -> View:
        """The operand in `dtype`, with its last `contiguous` axes so. A copy has C's order, and
        holds only what is `needed`."""
        own = _without_repeats(places, places.ndim - contiguous)
        view = self.as_it_lies(own)
        wanted = [math.prod(own.shape[axis + 1 :]) for axis in range(own.ndim)]
        outer = own.ndim - contiguous
        if not (
            view
            and view.buffer.dtype == dtype
            and view.buffer.values is None
            and all(
                own.shape[i] == 1 or view.strides[i] == wanted[i] for i in range(outer, own.ndim)
            )
        ):
            view = self._copy(own if needed is None else np.where(needed, own, UNUSED), dtype)
        repeats = (a != b for a, b in zip(own.shape, places.shape, strict=True))
        strides = [0 if again else x for again, x in zip(repeats, view.strides, strict=True)]
        return View(view.buffer, view.offset, (*strides[:outer], *wanted[outer:]))

    def places_of(self, view: View, shape: Shape) -> np.ndarray:
        places = np.arange(view.buffer.size) + (self.buffers.index(view.buffer) << _SHIFT)
        strides = [8 * stride for stride in view.strides]
        return np.lib.stride_tricks.as_strided(places[view.offset :], shape, strides)

    def as_it_lies(self, places: np.ndarray) -> View | None:
        first, strides = places.item(0), strides_of(places)
        if strides is None or min(strides, default=0) < 0 or first < 0:
            return None
        if first >> _SHIFT != places.item(-1) >> _SHIFT:
            return None
        return View(self.buffers[first >> _SHIFT], first & _OFFSET, strides)

    def _copy(self, places: np.ndarray, dtype: np.dtype) -> View:
        key = places.shape, places.tobytes(), dtype
        if key not in self._copies:
            sources = [View(self.buffers[number], 0, ()) for number in self.buffers_of(places)]
            _, view = self.result(places.shape, dtype, sources)
            if all(source.buffer.values is not None for source in sources):
                view.buffer.values = self._values(places, dtype).reshape(-1)
            else:
                self.write(places, view.buffer)
            self._copies[key] = view
        return self._copies[key]

    def gather_part(self, number: int, operands: list[np.ndarray]) -> None:
        """Copies what they read of a buffer, unless that is all of it, and points them there."""
        buffer, is_read = self.buffers[number], np.zeros(self.buffers[number].size, bool)
        masks = [places >> _SHIFT == number for places in operands]
        for places, mask in zip(operands, masks, strict=True):
            is_read[places[mask] & _OFFSET] = True
        if not is_read.all():
            part = self.new((int(is_read.sum()),), buffer.dtype, buffer.level)
            self.write(np.flatnonzero(is_read) + (number << _SHIFT), self.buffers[-1])
            moved = part[0] + is_read.cumsum() - 1
            for places, mask in zip(operands, masks, strict=True):
                places[mask] = moved[places[mask] & _OFFSET]

    def _values(self, places: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = np.zeros(places.shape, dtype)
        for number in self.buffers_of(places):
            own = places >> _SHIFT == number
            given: Any = self.buffers[number].values
            given = given[places[own] & _OFFSET]
            if given.dtype == np.int64 and dtype == DOUBLE and (abs(given / 2**53) >= 1).any():
                raise NotHeld("an integer constant is 2^53 or more in size")
            with np.errstate(over="ignore"):
                values[own] = given
        return values

    def write(self, places: np.ndarray, target: Buffer) -> None:
        """Copies the elements into `target`, in C's order."""
        if view := self.as_it_lies(places) if places.size else None:
            strides = [math.prod(places.shape[axis + 1 :]) for axis in range(places.ndim)]
            axes = tuple(zip(places.shape, strides, view.strides, strict=True))
            return self._copy_box(Box(0, view.offset, axes), target, view.buffer)
        flat = places.reshape(-1)
        for number in self.buffers_of(flat) if flat.size else ():
            targets = np.flatnonzero(flat >> _SHIFT == number)
            self._write_some(targets, flat[targets] & _OFFSET, target, self.buffers[number])

    def _write_some(
        self, targets: np.ndarray, sources: np.ndarray, target: Buffer, source: Buffer
    ) -> None:
        # An instruction costs about as much as moving 64 elements one by one.
        if boxes := boxes_of(targets, sources, 1 + min(len(targets) // 64, 256)):
            for box in boxes:
                self._copy_box(box, target, source)
            return
        if source.dtype != target.dtype:
            used, sources = np.unique(sources, return_inverse=True)
            self.new(used.shape, source.dtype, source.level)
            picked, converted = self.buffers[-1], Buffer(len(used), target.dtype, source.level)
            self._write_some(np.arange(len(used)), used, picked, source)
            self._copy_box(Box(0, 0, ((len(used), 1, 1),)), converted, picked)
            source = converted
        table = np.stack([sources, targets], 1).astype(np.uint32)
        to = View(target, 0, (1,))
        self.add("shuffle", [(source.size,), View(source, 0, (1,)), (target.size,), to, table], to)

    def _copy_box(self, box: Box, target: Buffer, source: Buffer) -> None:
        sizes, *strides = zip((1, 0, 0), *sorted(box.axes, key=lambda x: -x[1]), strict=True)
        shape, strides = merged(sizes, strides)
        # The kernel takes the last two axes. It can transpose if one is contiguous on each side.
        *outer, inner = zip(shape, *strides, strict=True)
        outer.sort(
            key=lambda axis: (
                inner[2] > 1 and axis[2] == 1 and min(axis[0], inner[0]) >= 4,
                axis[0],
            )
        )
        shape, to, start = zip(*outer, inner, strict=True)
        view = View(target, box.target, to)
        self.add("copy", [shape, View(source, box.source, start), view], view)

    def apply(self, name: str, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
        """A pointwise function. Its result lies in memory as its largest computed operand does."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        whole = [
            np.broadcast_to(x, shape).reshape([shape[axis] for axis in axes]) for x in operands
        ]

        def weight(places: np.ndarray) -> tuple[int, bool]:
            is_computed = self.buffers[places.item(0) >> _SHIFT].values is None
            steps = first_steps(places)
            return sum(step != 0 for step in steps) * is_computed, is_computed

        order = memory_order(first_steps(max(whole, key=weight)))
        sources = [self.view(x.transpose(order), dtype) for x in whole]
        sizes = tuple(shape[axes[axis]] for axis in order)
        places, target = self.result(sizes, dtype, sources)
        self.code.append(Function(name, sizes, [target], sources))
        return places.transpose(np.argsort(order)).reshape(shape)

    def reduce(
        self, name: str, dtype: np.dtype, places: np.ndarray, count: int, scale: float = 1.0
    ) -> np.ndarray:
        """Over the last `count` axes."""
        kept = places.ndim - count
        steps = first_steps(places)
        order = memory_order(steps[:kept]) + [kept + axis for axis in memory_order(steps[kept:])]
        places = places.transpose(order)
        as_stored = memory_order(first_steps(places))  # so that a copy does not transpose
        source = self.view(places.transpose(as_stored), dtype)
        source = source._replace(strides=tuple(source.strides[i] for i in np.argsort(as_stored)))
        sizes, (strides,) = merged(places.shape[kept:], [source.strides[kept:]], 1)
        if len(sizes) > 1:
            places = self.places_of(source, places.shape).reshape(
                *places.shape[:kept], -1, sizes[-1]
            )
            partial = self.reduce(name, dtype, places, 1)
            result = self.reduce("sum" if name == "squares" else name, dtype, partial, 1, scale)
        else:
            result, target = self.result(places.shape[:kept], dtype, [source])
            shape, (start, to) = merged(result.shape, [source.strides[:kept], target.strides], 1)
            source, target = source._replace(strides=start + strides), target._replace(strides=to)
            fields = [dtype, shape + sizes, source, target, REDUCTIONS.index(name), float(scale)]
            self.add("reduce", fields, target)
        return result.transpose(np.argsort(order[:kept]))

    def check(self, truths: np.ndarray, dtype: np.dtype, message: str) -> None:
        flat = truths.transpose(memory_order(first_steps(truths))).reshape(-1)
        self.add("check", [dtype, flat.shape, self.view(flat, dtype), message])


def _without_repeats(array: np.ndarray, axes: int | None = None) -> np.ndarray:
    """With one element for each broadcast axis among the first."""
    return array[(*(slice(None if stride else 1) for stride in array.strides[:axes]), ...)]
