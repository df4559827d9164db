"""A delay line's contents in every frame are a shifted view of the values that enter it."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import fx

from .._runtime.blocks import last_frames
from .elements import Elements
from .recording import Value
from .writing import Writer

_SHALLOW = 8  # frames, up to which lines share a table

NodeOf = Callable[[Value], fx.Node]


def gathered(w: Writer, elements: Elements, numbers: np.ndarray, node_of: NodeOf) -> fx.Node:
    """Elements that their owners hold now, as one row."""
    return w.join(
        [
            (w.take(node_of(source), source.example.numel(), numbers.flat[places] - first), places)
            for source, first, places in elements.by_source(numbers)
        ]
    )


def delayed(
    w: Writer,
    elements: Elements,
    numbers: np.ndarray,
    frames_of: NodeOf,
    initial_of: NodeOf,
    only_last: bool = False,
) -> fx.Node:
    """The elements as a row for each frame, or for the last alone."""
    parts = []
    for source, first, places in _alike_in_depth(elements, numbers):
        table, offsets = _lines(elements, numbers.flat[places])
        window, width = table.shape
        rows = frames_of(source)
        if only_last:
            rows = w.call(last_frames, rows, window)
        rows = w.take(rows, source.example.numel(), table[-1] - first)
        if window > 1:
            past = w.reshape(gathered(w, elements, table[:-1], initial_of), [-1, width])
            rows = w.call(torch.cat, [past, rows])
            if only_last:
                rows = w.call("narrow", rows, 0, -window, window)
            else:
                rows = w.call("unfold", w.reshape(rows, [-1]), 0, table.size, width)
        parts.append((w.take(rows, table.size, offsets), places))
    return w.join(parts)


def _alike_in_depth(
    elements: Elements, numbers: np.ndarray
) -> Iterator[tuple[Value, int, np.ndarray]]:
    """As `by_source` of their roots, in groups, as a table is as deep as its deepest line."""
    roots, depths = elements.roots(numbers).ravel(), elements.depths(numbers).ravel()
    for source, first, places in elements.by_source(roots):
        deepest = np.zeros(source.example.numel(), np.int64)
        np.maximum.at(deepest, roots[places] - first, depths[places])
        groups = np.log2(deepest[roots[places] - first] // _SHALLOW + 1).astype(int)
        for group in np.unique(groups):
            yield source, first, places[groups == group]


def _lines(elements: Elements, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A table whose columns are the ways from an element up to its root, and the numbers' places.

    Two lines with one root stay apart, as their initial values may differ.
    """
    wanted = np.unique(numbers)
    depths = elements.depths(wanted)
    levels = np.split(wanted[depths.argsort(kind="stable")], np.bincount(depths).cumsum()[:-1])
    rows = [levels.pop()]
    while levels:
        continued = elements.following[rows[-1]]
        rows.append(np.concatenate([continued, np.setdiff1d(levels.pop(), continued)]))
    table = np.full((len(rows), len(rows[-1])), -1)
    for row, known in zip(table, rows, strict=True):
        row[: len(known)] = known
    table = table[:, table[-1].argsort(kind="stable")]
    known, places = np.unique(table, return_index=True)
    return np.where(table < 0, rows[0][0], table), places[np.searchsorted(known, numbers)]
