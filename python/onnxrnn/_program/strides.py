"""Finds the strides, if there are any, that describe a list of places."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .code import NotHeld, Shape

MOST_AXES = 8


class Box(NamedTuple):
    """A strided copy. Each axis is a size, the target's stride and the source's."""

    target: int
    source: int
    axes: tuple[tuple[int, int, int], ...]


def first_steps(places: np.ndarray) -> Shape:
    """From the first element to its neighbour on each axis."""
    first, origin = places.item(0), (0,) * places.ndim
    return tuple(
        places.item((*origin[:axis], 1, *origin[axis + 1 :])) - first if size > 1 else 0
        for axis, size in enumerate(places.shape)
    )


def spread(first: int, shape: Shape, strides: Sequence[int]) -> np.ndarray:
    places = np.array(first, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + np.arange(size) * stride if size != 1 else places[..., None]
    return places


def strides_of(places: np.ndarray) -> Shape | None:
    strides = first_steps(places)
    return strides if (places == spread(places.item(0), places.shape, strides)).all() else None


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in memory to the innermost. Broadcast ones come first."""
    return sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -abs(strides[axis])))


def merged(shape: Shape, strides: Sequence[Shape], least: int = 2) -> tuple[Shape, list[Shape]]:
    """The same walk through several views, on as few axes as can be but at least `least`."""
    axes: list[tuple[int, ...]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and all(x == size * step for x, step in zip(axes[-1][1:], steps, strict=True)):
            size *= axes.pop()[0]
        axes.append((size, *steps))
    if len(axes) > MOST_AXES:
        raise NotHeld(f"an operand has more than {MOST_AXES} axes that cannot be joined")
    axes = [(1, *[1] * len(strides))] * (least - len(axes)) + axes
    sizes, *own = zip(*axes, strict=True) if axes else [()] * (1 + len(strides))
    return sizes, own


def boxes_of(targets: np.ndarray, sources: np.ndarray, most: int) -> list[Box] | None:
    """Strided copies that do `target[targets] = source[sources]`, or None if that takes too many.

    Evenly spaced elements make a line, evenly spaced lines of one kind a matrix, and so on.
    """
    boxes: list[Box] = []
    pending: list[tuple[np.ndarray, tuple[tuple[int, int, int], ...]]] = [
        (np.stack([targets, sources], 1), ())
    ]
    while pending:
        starts, axes = pending.pop()
        if len(starts) == 1 or len(axes) == MOST_AXES:
            boxes += [Box(target, source, axes) for target, source in starts.tolist()]
            continue
        for axis, firsts in _runs(starts).items():
            pending.append((starts[firsts], (axis, *axes) if axis[0] > 1 else axes))
        if len(boxes) + len(pending) > most:
            return None
    return boxes


def _runs(starts: np.ndarray) -> dict[tuple[int, int, int], list[int]]:
    """Cuts the pairs into evenly spaced runs, and groups those by their length and steps."""
    steps = np.diff(starts, axis=0)
    lasts = [*(np.flatnonzero((steps[1:] != steps[:-1]).any(1)) + 1).tolist(), len(steps)]
    runs: dict[Any, list[int]] = defaultdict(list)
    first = 0
    for last, following in zip(lasts, [*lasts[1:], len(steps)], strict=True):
        if last < first:
            continue
        # A lone pair does not take the start of the longer run that follows it.
        if last == first + 1 and following > last + 1:
            runs[1, 0, 0].append(first)
            first = last
        elif last > first:
            runs[last - first + 1, *steps[first].tolist()].append(first)
            first = last + 1
    if first < len(starts):
        runs[1, 0, 0].append(first)
    return runs
