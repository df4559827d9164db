"""Operators with indices. Constant ones make a move, and those from data are checked."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..builder import ZERO
from ..code import DOUBLE, NotHeld
from ..values import Value
from .moves import as_numbers, as_places
from .registry import lowers

_EXACT_IN_FLOAT32 = 2**24
_MOST_WRITES = 64  # by indices from data, as each is a pass over the whole tensor


def _out_of_range(size: int) -> str:
    return f"an index must be in range for an axis of size {size}"


def _take(table: Value, indices: Value) -> Value:
    """result[b, k] = table[b, indices[b, k]]"""
    b, (batch, entries, width) = table.builder, table.shape
    sources = [b.view(table.places, table.dtype, int(width > 1)), b.view(indices.places, DOUBLE)]
    places, target = b.result((batch, indices.shape[1], width), table.dtype, sources)
    fields = [table.dtype, places.shape, target, (entries,), *sources, _out_of_range(entries)]
    b.add("gather", fields, target)
    return table.at(places)


def _checked(index: Value, size: int, may_count_back: bool) -> Value:
    if may_count_back:
        index = (index < 0).where(index + size, index)
    ((index >= 0) & (index < size)).require(_out_of_range(size))
    return index


def _along(x: Value, axes: list[int], index: Value) -> Value:
    """The index's axes, and then those of `x` that it does not count through."""
    table = np.moveaxis(x.places, axes, range(len(axes)))
    rest = table.shape[len(axes) :]
    rows = _take(x.at(table.reshape(1, -1, math.prod(rest))), index.reshape(1, -1))
    return rows.reshape(*index.shape, *rest)


def _refuse_masks(indices: Iterable[Tensor]) -> None:
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise NotHeld("the size of what a mask selects depends on an input")


def _flat_index(lowering: Any, x: Tensor, indices: list[Any]) -> tuple[list[int], Value]:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    _refuse_masks([indices[axis] for axis in axes])
    flat: Any = None
    for axis in axes:
        own = _checked(lowering.value(indices[axis]), x.size(axis), may_count_back=True)
        flat = own if flat is None else flat * x.size(axis) + own
    return axes, flat


def _first_axis(axes: list[int]) -> int:
    """Where torch puts the indices' axes in the result."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


@lowers("index", "_unsafe_index")
def index(lowering: Any, out: Tensor, x: Tensor, indices: list[Any]) -> Any:
    if not out.numel():
        return _refuse_masks(filter(lowering.varies, indices))
    if not any(map(lowering.varies, indices)):
        return as_places(torch.ops.aten.index(as_numbers(lowering, x, x.dtype), indices))
    axes, flat = _flat_index(lowering, x, indices)
    own = np.arange(len(flat.shape))
    return np.moveaxis(_along(lowering.value(x), axes, flat).places, own, own + _first_axis(axes))


@lowers("index_select")
def index_select(lowering: Any, out: Tensor, x: Tensor, dim: int, indices: Tensor) -> np.ndarray:
    if not lowering.varies(indices):
        return as_places(as_numbers(lowering, x, x.dtype).index_select(dim, indices))
    rows = _along(lowering.value(torch.atleast_1d(x)), [dim], lowering.value(indices).reshape(-1))
    return np.moveaxis(rows.places, 0, dim).reshape(out.shape)


@lowers("embedding")
def embedding(lowering: Any, out: Tensor, table: Tensor, indices: Tensor, *_: Any) -> np.ndarray:
    return index_select(
        lowering, out.flatten(0, -2) if out.dim() > 1 else out[None], table, 0, indices.flatten()
    ).reshape(out.shape)


@lowers("gather")
def gather(
    lowering: Any, out: Tensor, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False
) -> np.ndarray:
    if not lowering.varies(indices):
        return as_places(as_numbers(lowering, x, x.dtype).gather(dim, indices))
    table, wanted = (
        lowering.value(torch.atleast_1d(each).movedim(dim, -1)) for each in (x, indices)
    )
    table = table[tuple(map(slice, wanted.shape[:-1]))]
    rows = _take(table.reshape(-1, table.shape[-1], 1), wanted.reshape(-1, wanted.shape[-1]))
    return np.moveaxis(rows.places.reshape(wanted.shape), -1, dim).reshape(out.shape)


def _spread(rows: Value, indices: Value, entries: int) -> Value:
    """result[b, indices[b, k]] += rows[b, k], from zeros."""
    b, (batch, _, width) = rows.builder, rows.shape
    sources = [b.view(rows.places, rows.dtype), b.view(indices.places, DOUBLE)]
    places, target = b.result((batch, entries, width), rows.dtype, sources)
    fields = [rows.dtype, rows.shape, *sources, (entries,), target, _out_of_range(entries), 1]
    b.add("scatter", fields, target)
    return rows.at(places)


@lowers("embedding_dense_backward")
def embedding_backward(
    lowering: Any, out: Tensor, gradient: Tensor, indices: Tensor, *rest: Any
) -> Any:
    entries, padding, scales_by_frequency = rest
    if scales_by_frequency:
        return NotImplemented
    rows = lowering.value(gradient).reshape(1, -1, out.size(1))
    places = _spread(rows, lowering.value(indices).reshape(1, -1), entries).places[0].copy()
    if padding >= 0:
        places[padding] = ZERO
    return places


@lowers("one_hot")
def one_hot(lowering: Any, out: Tensor, indices: Tensor, classes: int) -> Value:
    checked = _checked(lowering.value(indices), classes, may_count_back=False)
    return checked[..., None].call("eq", np.arange(classes))


def _added(x: Value, indices: Value, sources: Value) -> Value:
    count, entries = indices.shape[-1], x.shape[-1]
    if len(indices.shape) == 1:  # all lines have the same indices
        rows = sources.at(sources.places.reshape(-1, count).T[None])
        places = _spread(rows, indices[None], entries).places[0].T
    else:
        places = _spread(sources.reshape(-1, count, 1), indices.reshape(-1, count), entries).places
    added = x.at(places.reshape(x.shape))
    return added if x.builder.is_zero(x.places) else x + added


def _written(x: Value, indices: Value, sources: Value, adds: bool) -> Value:
    """x[..., indices[..., k]] = sources[..., k], or +=, for each k in turn."""
    if adds and indices.places.size:
        return _added(x, indices, sources[..., : indices.shape[-1]])
    if indices.shape[-1] > _MOST_WRITES:
        raise NotHeld(f"it writes by more than {_MOST_WRITES} indices that depend on an input")
    indices = _checked(indices, x.shape[-1], may_count_back=False)
    if x.shape[-1] <= _EXACT_IN_FLOAT32:  # in x's type, comparing and choosing are one instruction
        indices = x.at(indices.places)
    for k in range(indices.shape[-1]):
        is_hit = x.at(indices[..., k : k + 1].call("eq", np.arange(x.shape[-1])).places)
        x = is_hit.where(sources[..., k : k + 1], x)
    return x


def _scatter(lowering: Any, x: Tensor, dim: int, indices: Tensor, source: Any, adds: bool) -> Any:
    source = source if isinstance(source, Tensor) else x.new_full([], source).expand(indices.shape)
    if not adds and not lowering.varies(indices):
        numbers = (as_numbers(lowering, each, x.dtype) for each in (x, source))
        return as_places(next(numbers).scatter(dim, indices, next(numbers)))
    if not x.is_floating_point() and adds:
        raise NotHeld("it has an instruction only for floats")
    whole, wanted, sources = (
        lowering.value(torch.atleast_1d(each).movedim(dim, -1)) for each in (x, indices, source)
    )
    part, places = tuple(map(slice, wanted.shape[:-1])), whole.places.copy()
    places[part] = _written(whole[part], wanted, sources[part], adds).places
    return np.moveaxis(places, -1, dim).reshape(x.shape)


@lowers("scatter")
def scatter(lowering: Any, out: Tensor, *args: Any, reduce: str | None = None) -> Any:
    if reduce not in (None, "add"):
        raise NotHeld(f"it has no instruction for reduce={reduce!r}")
    return _scatter(lowering, *args, adds=reduce == "add")  # type: ignore[misc]


@lowers("scatter_add")
def scatter_add(lowering: Any, out: Tensor, *args: Any) -> Any:
    return _scatter(lowering, *args, adds=True)  # type: ignore[misc]


@lowers("index_add")
def index_add(
    lowering: Any, out: Tensor, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Any = 1
) -> np.ndarray:
    if not x.is_floating_point():
        raise NotHeld("it has an instruction only for floats")
    whole, sources = (lowering.value(torch.atleast_1d(y).movedim(dim, -1)) for y in (x, source))
    wanted = lowering.value(indices).reshape(-1)
    added = _written(whole, wanted, sources if alpha == 1 else sources * alpha, adds=True)
    return np.moveaxis(added.places, -1, dim).reshape(x.shape)


@lowers("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(
    lowering: Any,
    out: Tensor,
    x: Tensor,
    indices: list[Any],
    source: Tensor,
    adds: bool = False,
    *_: Any,
) -> Any:
    if not adds and not any(map(lowering.varies, indices)):
        numbers = [as_numbers(lowering, each, x.dtype) for each in (x, source)]
        return as_places(torch.ops.aten.index_put(numbers[0], indices, numbers[1]))
    if not x.is_floating_point() and adds:
        raise NotHeld("it has an instruction only for floats")
    whole, filling = lowering.value(x), lowering.cast(source, x.dtype)
    *skipped, mask = indices
    if (
        mask is not None
        and mask.dtype == torch.bool
        and source.numel() == 1
        and all(each is None for each in skipped)
    ):
        is_hit = lowering.value(mask, x.dtype).reshape(
            *mask.shape, *[1] * (x.dim() - len(skipped) - mask.dim())
        )
        return is_hit.where(whole + filling.reshape() if adds else filling.reshape(), whole)
    axes, flat = _flat_index(lowering, x, indices)
    table = np.moveaxis(whole.places, axes, range(-len(axes), 0))
    rest, first, count = table.shape[: -len(axes)], _first_axis(axes), len(flat.shape)
    shape = (*rest[:first], *flat.shape, *rest[first:])
    sources = np.broadcast_to(
        filling.places.reshape(source.shape[-len(shape) :] if shape else ()), shape
    )
    sources = np.moveaxis(sources, range(first, first + count), range(-count, 0))
    written = _written(
        whole.at(table.reshape(*rest, -1)),
        flat.reshape(-1),
        whole.at(sources.reshape(*rest, -1)),
        adds,
    )
    return np.moveaxis(written.places.reshape(table.shape), range(-len(axes), 0), axes)
