"""Matrix products and convolutions. One with constant weights becomes a packed layer."""

import functools
import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxrnn._packed.feedforward import Feedforward, by_outputs

from ..builder import UNUSED, ZERO
from ..code import ONCE, Instruction
from ..values import Value
from .layers import packed_once, run_feedforward
from .pointwise import wrapped
from .reductions import windows
from .registry import lowers

_PANEL = 16


def multiply(a: Value, b: Value) -> Value:
    """[batch, lines, depth] by [batch, depth, columns]"""
    if a.shape[2] == 0:
        return a.at(np.full((*a.shape[:2], b.shape[2]), ZERO))
    if a.builder.level_of(a.places) <= ONCE or a.is_integer:
        return _multiply(a, b)
    if a.builder.level_of(b.places) <= ONCE:
        return _by_levels(a, b)
    result = _multiply(a, b)
    _note_adding_form(a, b, result)
    return result


def _by_levels(a: Value, weights: Value) -> Value:
    """In a loop, a product on `cat([x, h])` is two, of which one need not wait for the state. Its
    gradient, which multiplies by the same weights transposed, is then two as well."""
    builder = a.builder
    if (cut := builder.cuts.get(weights.places[0, 0].tobytes())) is not None:
        places = np.empty((*a.shape[:2], len(cut)), np.int64)
        for level in np.unique(cut):
            places[..., cut == level] = _multiply(a, weights[..., cut == level]).places
        return a.at(places)
    cut = builder.levels(a.places).max((0, 1)).clip(ONCE)
    if len(levels := np.unique(cut)) == 1:
        return _multiply(a, weights)
    builder.cuts[weights.places[0, :, 0].tobytes()] = cut
    parts = (_multiply(a[..., cut == level], weights[:, cut == level]) for level in levels)
    return functools.reduce(operator.add, parts)


def _note_adding_form(a: Value, b: Value, result: Value) -> None:
    """For a weight's gradient, which is summed over time."""
    builder, target = a.builder, a.builder.as_it_lies(result.places)
    if target and target.strides[2] != 1 and (target.strides[1] == 1 or result.shape[2] > 1):
        a, b, result = (x.at(x.places.swapaxes(1, 2)) for x in (b, a, result))
        target = builder.as_it_lies(result.places)
    if target and (target.strides[2] == 1 or result.shape[2] == 1):
        target = target._replace(strides=(*target.strides[:2], 1))
        sources = [builder.view(x.places, a.dtype) for x in (a, b)]
        fields = [a.dtype, result.shape, target, (a.shape[2],), *sources]
        builder.products[target.buffer] = Instruction("add_product", fields, [target])


def _multiply(a: Value, b: Value) -> Value:
    (batch, lines, depth), columns, builder = a.shape, b.shape[2], a.builder
    # B has to be rearranged, so it should be the operand that changes less often.
    levels = builder.level_of(a.places), builder.level_of(b.places)
    if (levels[0], columns) < (levels[1], min(lines, 2)):
        product = _multiply(b.at(b.places.swapaxes(1, 2)), a.at(a.places.swapaxes(1, 2)))
        return a.at(product.places.swapaxes(1, 2))
    if depth == 1 or columns == 1 or (lines == 1 and levels[0] == levels[1]) or a.is_integer:
        terms = a[..., None] * b[:, None]
        if a.is_integer:
            abs(terms).reduce("sum", [2]).exact()
        return terms.reduce("sum", [2])[:, :, 0]
    padded = np.pad(b.places, [(0, 0), (0, 0), (0, -columns % _PANEL)], constant_values=UNUSED)
    panels = padded.reshape(batch, depth, -1, _PANEL).swapaxes(1, 2)
    sources = [builder.view(a.places, a.dtype, 1), builder.view(panels, a.dtype, 2)]
    places, target = builder.result((batch, lines, padded.shape[2]), a.dtype, sources)
    builder.add("product", [a.dtype, places.shape, target, (depth,), *sources], target)
    return a.at(places[..., :columns])


def _is_packable(lowering: Any, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_constant = not lowering.varies(weight) and not lowering.varies(bias)
    return is_constant and weight.dtype == torch.float32 and weight.numel() > 0


def _linear(lowering: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Value | None:
    def pack() -> Any:
        shift = weight.new_zeros(len(weight)) if bias is None else bias
        return Feedforward(weight, shift).pack(lowering.weights, False)

    layer = packed_once(lowering, pack, weight, bias) if _is_packable(lowering, weight) else None
    return layer and run_feedforward(lowering, lowering.value(x), layer.packed, layer.form)


@lowers("mm", "bmm", "mv", "dot")
def product(lowering: Any, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Value:
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    if a.dim() == 2 or len(a) == 1:
        left, right = a.flatten(0, -2), b.flatten(0, -2)
        if result := _linear(lowering, left, right.t(), bias):
            return result.reshape(*out.shape)
        if bias is None and (result := _linear(lowering, right.t(), left, None)):
            return result.at(result.places.T).reshape(*out.shape)
        a, b = left[None], right[None]
    result = multiply(lowering.value(a), lowering.value(b)).reshape(*out.shape)
    return wrapped(result if bias is None else result + lowering.value(bias), out.dtype)


@lowers("addmm", "baddbmm", "addmv")
def product_and_sum(
    lowering: Any, out: Tensor, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Value:
    if not out.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    is_bias = b.dim() == 2 and c.shape in ((b.size(1),), (1, b.size(1))) and not lowering.varies(c)
    if is_bias and alpha == beta == 1:
        return product(lowering, out, a, b, c.flatten())
    result = product(lowering, out, a, b)
    result = result if alpha == 1 else result * alpha
    if beta != 0:
        result = result + (lowering.value(c) if beta == 1 else lowering.value(c) * beta)
    return wrapped(result, out.dtype)


@lowers("convolution", "_convolution")
def convolution(
    lowering: Any, out: Tensor, x: Tensor, weight: Tensor, bias: Any, *rest: Any
) -> Value:
    rank, (is_transposed, groups) = x.dim() - 2, (rest[3], rest[5])
    stride, before, dilation, extra = (
        np.broadcast_to(rest[i] or 0, rank).tolist() for i in (0, 1, 2, 4)
    )

    def pack() -> Any:
        after = [size - more for size, more in zip(before, extra, strict=True)]
        kernel = by_outputs(weight, groups) if is_transposed else weight
        shift = weight.new_zeros(out.size(1)) if bias is None else bias
        layer = Feedforward(kernel, shift, groups, is_transposed, stride, dilation, before, after)
        return layer.pack(torch.float32, True)

    is_packable = rank <= 2 and _is_packable(lowering, weight, bias)
    if is_packable and (layer := packed_once(lowering, pack, weight, bias, repr(rest))):
        return run_feedforward(lowering, lowering.value(x), layer.packed, layer.form)

    value, kernel = lowering.value(x), lowering.value(weight)
    result = convolve(value, kernel, out.shape[2:], groups, is_transposed, stride, before, dilation)
    if bias is not None:
        result = result + lowering.value(bias).reshape(-1, *[1] * rank)
    return wrapped(result, out.dtype)


def convolve(
    x: Value, kernel: Value, sizes: Any, groups: int, is_transposed: bool, *settings: list[int]
) -> Value:
    """`sizes` are the result's last. The settings are the stride, padding and dilation."""
    stride, before, dilation = settings
    if is_transposed:
        x, kernel, before = _as_plain(x, kernel, groups, stride, before, dilation)
        stride = [1] * len(sizes)
    taps = windows(x.places, ZERO, sizes, kernel.shape[2:], stride, before, dilation)
    batch, positions, depth = x.shape[0], math.prod(sizes), math.prod(kernel.shape[1:])
    rows = taps.reshape(batch, groups, kernel.shape[1], positions, -1).transpose(1, 0, 3, 2, 4)
    columns = kernel.places.reshape(groups, -1, depth).swapaxes(1, 2)
    sums = multiply(x.at(rows.reshape(groups, -1, depth)), x.at(columns)).places
    by_channel = sums.reshape(groups, batch, positions, -1).transpose(1, 0, 3, 2)
    return x.at(by_channel.reshape(batch, -1, *sizes))


def _as_plain(
    x: Value, kernel: Value, groups: int, stride: list[int], cut: list[int], dilation: list[int]
) -> tuple[Value, Value, list[int]]:
    """A transposed convolution is a plain one with a flipped kernel, on an input with gaps."""
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True)]
    spread: Any = np.full((*x.shape[:2], *sizes), ZERO)
    spread[(..., *(slice(None, None, step) for step in stride))] = x.places
    before = (np.array(kernel.shape[2:]) - 1) * dilation - cut
    spread = spread[
        (
            ...,
            *(slice(max(-size, 0), None) for size in before),
        )
    ]
    flipped = by_outputs(torch.tensor(kernel.places), groups).flip(
        list(range(2, len(kernel.shape)))
    )
    return x.at(spread), x.at(flipped.numpy()), np.maximum(before, 0).tolist()
