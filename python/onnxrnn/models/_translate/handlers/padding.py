"""Pad."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._graph.builder import Builder
from ..._graph.helpers import pad_constant, positive_axes
from ..._graph.operation import Operation
from ..._graph.values import (
    Size,
    dtype_of,
    is_static,
    known_shape,
    make_sizes,
)
from .registry import handles


@handles("Pad")
def pad(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    pads = op.attribute("pads") if op.opset < 11 else b.ints(op.inputs[1])
    half = len(pads) // 2
    axes = op.fixed_ints("axes", 3)
    rank = half if axes is None else len(known_shape(x))
    before: list[Size] = [0] * rank
    after: list[Size] = [0] * rank
    for i, axis in enumerate(positive_axes(axes or range(half), rank)):
        before[axis], after[axis] = pads[i], pads[half + i]
    shape = [b.add(b.axis_size(x, i), before[i], after[i]) for i in range(rank)]

    mode = op.choice("mode", "constant", "reflect", "edge", "wrap")
    fill = op.attribute("value", 0) if op.input(2) is None else op.inputs[2]
    if mode != "constant":
        padded = _pad_from_contents(b, x, before, after, mode)
    elif isinstance(fill, int | float | Tensor):
        number = fill if not isinstance(fill, Tensor) else fill.item() if fill.numel() else 0
        padded = pad_constant(b, x, before, after, number)
    else:
        inside = b.call("expand_as", b.scalar(True, torch.bool), x)
        inside, padded = (pad_constant(b, each, before, after, 0) for each in (inside, x))
        padded = b.call(torch.where, inside, padded, fill)
    return b.typed(padded, dtype_of(x), shape)


def _pad_from_contents(b: Builder, x: Any, before: list[Size], after: list[Size], mode: str) -> Any:
    rank, dtype = len(before), dtype_of(x)
    sizes = [b.axis_size(x, axis) for axis in range(rank)]
    for axis, (left, right, size) in enumerate(zip(before, after, sizes, strict=True)):
        if (left, right) == (0, 0):
            continue
        amounts: Any = [left, right]
        is_direct = (  # what PyTorch's own padding can do
            mode != "wrap"
            and axis == rank - 1
            and dtype is not None
            and dtype.is_floating_point
            and is_static(left, right)
            and min(amounts) >= 0
            and not (isinstance(size, int) and max(amounts) >= size)
        )
        if is_direct:
            rows = x if rank in (2, 3) else b.call("reshape", x, [1, -1, size])
            x = b.call(F.pad, rows, amounts, "reflect" if mode == "reflect" else "replicate")
            if rank not in (2, 3):
                x = b.call("reshape", x, [*sizes[:-1], b.add(size, left, right)])
        else:
            x = b.call(torch.index_select, x, axis, _sources(b, size, left, right, mode))
        sizes[axis] = b.add(size, left, right)
    return x


def _sources(b: Builder, size: Size, left: Size, right: Size, mode: str) -> Any:
    """For each padded position, the position that it copies. Cropping comes before padding."""
    first = b.at_least_zero(b.subtract(0, left))
    kept = b.subtract(b.subtract(size, first), b.at_least_zero(b.subtract(0, right)))
    last = b.subtract(kept, 1)
    positions = b.call(torch.sub, b.arange(b.add(size, left, right)), b.add(left, first))
    if mode == "edge":
        positions = b.call(torch.clamp, positions, 0, last)
    elif mode == "wrap":  # the ONNX exporter needs a free divisor to be a tensor
        positions = b.call(torch.remainder, positions, make_sizes(kept, torch.int64))
    else:
        period = b.add(b.at_least_zero(b.subtract(b.multiply(2, last), 1)), 1)
        divisor = make_sizes(period, torch.int64)
        shifted = b.call(torch.remainder, b.call(torch.add, positions, last), divisor)
        positions = b.call(torch.abs, b.call(torch.sub, shifted, last))
    return b.call(torch.add, positions, first)
