"""Small steps that several handlers and passes take."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from onnx import TensorProto

from .builder import Builder
from .values import Size, dtype_of, is_static, known_shape, shape_of

TO_THE_END = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64
_PRECISIONS: dict[int, str] = {
    TensorProto.FLOAT: "float",
    TensorProto.FLOAT16: "half",
    TensorProto.DOUBLE: "double",
    TensorProto.BFLOAT16: "bfloat16",
}


def positive_axes(axes: Sequence[int], rank: int) -> list[int]:
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"axes must lie in [{-rank}, {rank - 1}], got {list(axes)}")
    return [axis % rank for axis in axes]


def broadcast_shapes(*shapes: Sequence[Size]) -> list[Size | None]:
    """None for a size that is not known, as either of two free ones may be 1."""
    result: list[Size | None] = []
    for aligned in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = set(aligned) - {1} or {1}
        fixed = (size for size in sizes if isinstance(size, int))
        result.append(sizes.pop() if len(sizes) == 1 else next(fixed, None))
    return result[::-1]


def cast(b: Builder, x: Any, dtype: torch.dtype) -> Any:
    return x if dtype_of(x) == dtype else b.call("to", x, b.like(dtype))


def in_precision(code: int) -> str:
    """The method that casts to an ONNX type, whatever type the module is moved to."""
    if code not in _PRECISIONS:
        raise NotImplementedError(
            f"the precision must be one of the ONNX types {sorted(_PRECISIONS)}, got {code}"
        )
    return _PRECISIONS[code]


def with_size(shape: Sequence[Any], axis: int, size: Size | None) -> list[Any]:
    sizes = list(shape)
    sizes[axis] = size
    return sizes


def along(b: Builder, x: Any, axis: int, index: Any) -> Any:
    """x[:, ..., index], with the index on the given axis."""
    if axis < 0 and shape_of(x) is None and isinstance(index, slice):
        return b.call(operator.getitem, x, (Ellipsis, index, *[slice(None)] * (-1 - axis)))
    if axis < 0:
        (axis,) = positive_axes([axis], len(known_shape(x)))
    return b.call(operator.getitem, x, (*[slice(None)] * axis, index) if axis else index)


def cut(b: Builder, x: Any, axis: int, start: Size, end: Size | None, step: int = 1) -> Any:
    """A slice by Python's rules, with a positive step."""
    shape = shape_of(x)
    if isinstance(end, int) and end >= TO_THE_END:
        end = None
    if (start, step) == (0, 1) and (end is None or (shape is not None and end == shape[axis])):
        return x
    if shape is None:
        return b.typed(along(b, x, axis, slice(start, end, step)), dtype_of(x), None)
    size: Any = shape[axis]
    if not is_static(size, start, end or 0):
        part = along(b, x, axis, slice(start, end, step))
        return b.typed(part, dtype_of(x), with_size(shape, axis, None))
    kept = range(size)[start:end:step]  # type: ignore[index]
    if len(kept) == size:
        return x
    if step == 1:
        part = b.call("narrow", x, axis, kept.start, len(kept))
    else:
        part = along(b, x, axis, slice(kept.start, kept.stop, step))
    return b.typed(part, dtype_of(x), with_size(shape, axis, len(kept)))


def pad_constant(
    b: Builder, x: Any, before: Sequence[Size], after: Sequence[Size], fill: Any
) -> Any:
    """Pads the last axes; a negative amount crops."""
    amounts = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    return b.call(torch.constant_pad_nd, x, amounts, fill) if amounts else x
