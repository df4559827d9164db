"""Convolution and pooling."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..._graph.builder import Builder
from ..._graph.helpers import pad_constant
from ..._graph.operation import Operation
from ..._graph.values import Size, Unknown, dtype_of, is_static, known_shape
from .registry import handles


@dataclass
class _Window:
    """A sliding window's settings, with one entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Any]
    after: list[Any]
    auto_pad: str

    @classmethod
    def read(cls, op: Operation) -> "_Window":
        kernel = op.attribute("kernel_shape") or list(known_shape(op.inputs[1])[2:])
        if not is_static(*kernel):
            raise Unknown("the size of the kernel")
        rank = len(kernel)
        if not 1 <= rank <= 3:
            raise NotImplementedError(f"expected 1 to 3 spatial axes, got {rank}")
        auto_pad = op.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = op.attribute("pads") or [0] * 2 * rank
        if auto_pad != "NOTSET" and any(pads):  # ONNX forbids both at once
            op.read.remove("pads")
            pads = [0] * 2 * rank
        strides, dilations = (op.attribute(name) or [1] * rank for name in ("strides", "dilations"))
        return cls(kernel, strides, dilations, pads[:rank], pads[rank:], auto_pad)

    @property
    def axes(self) -> range:
        return range(len(self.kernel))

    @property
    def pads_evenly(self) -> bool:
        return self.before == self.after and is_static(*self.before) and min(self.before) >= 0

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def share_padding(self, b: Builder, axis: int, total: Size) -> None:
        less = b.floor_divide(total, 2)
        pair = less, b.subtract(total, less)
        self.before[axis], self.after[axis] = pair if self.auto_pad == "SAME_UPPER" else pair[::-1]

    def resolve_padding(self, b: Builder, x: Any) -> None:
        if self.auto_pad.startswith("SAME"):
            for axis, stride in enumerate(self.strides):
                total: Size = self.span(axis) - 1
                if stride > 1:
                    size = b.axis_size(x, 2 + axis)
                    covered = b.multiply(b.ceil_divide(size, stride), stride)
                    total = b.subtract(b.add(covered, self.span(axis) - stride), size)
                self.share_padding(b, axis, b.at_least_zero(total))


def _function(namespace: Any, name: str, window: _Window) -> Any:
    return getattr(namespace, f"{name}{len(window.kernel)}d")


@handles("Conv")
def convolution(b: Builder, op: Operation) -> Any:
    x, window = op.inputs[0], _Window.read(op)
    window.resolve_padding(b, x)
    padding = window.before
    if not window.pads_evenly:
        x, padding = pad_constant(b, x, window.before, window.after, 0), [0] * len(padding)
    settings = window.strides, padding, window.dilations, op.attribute("group", 1)
    return b.call(_function(torch, "conv", window), x, op.inputs[1], op.input(2), *settings)


@handles("ConvTranspose")
def transposed_convolution(b: Builder, op: Operation) -> Any:
    x, weight, bias = op.inputs[0], op.inputs[1], op.input(2)
    window, groups = _Window.read(op), op.attribute("group", 1)
    zeros = [0] * len(window.kernel)
    extra = op.attribute("output_padding") or zeros
    requested = (op.attribute("output_shape") or [])[-len(zeros) :]
    sizes = []
    for i, stride in enumerate(window.strides):
        size = b.axis_size(x, 2 + i)
        full = b.add(b.multiply(size, stride), window.span(i) + extra[i] - stride)
        if requested:
            excess = b.subtract(full, requested[i])
            window.share_padding(b, i, b.at_least_zero(excess))
            window.after[i] = b.subtract(excess, window.before[i])
        elif window.auto_pad.startswith("SAME"):
            window.share_padding(b, i, max(0, window.span(i) + extra[i] - stride))
        sizes.append(b.subtract(full, b.add(window.before[i], window.after[i])))

    function = _function(torch, "conv_transpose", window)
    if window.pads_evenly and all(extra[i] < window.strides[i] for i in window.axes):
        settings = window.strides, window.before, extra, groups, window.dilations
        result = b.call(function, x, weight, bias, *settings)
    else:
        result = b.call(
            function, x, weight, None, window.strides, zeros, zeros, groups, window.dilations
        )
        before = [b.subtract(0, amount) for amount in window.before]
        after = [b.subtract(extra[i], window.after[i]) for i in window.axes]
        result = pad_constant(b, result, before, after, 0)
        if bias is not None:
            result = b.call(torch.add, result, b.call("reshape", bias, [-1] + [1] * len(zeros)))
    channels = b.multiply(b.axis_size(weight, 1), groups)
    return b.typed(result, dtype_of(x), [b.axis_size(x, 0), channels, *sizes])


def _pooled_sizes(b: Builder, op: Operation, window: _Window) -> tuple[list[Size], list[Size]]:
    """The output's sizes, and how far the last window reaches beyond the padding."""
    sizes, overhang = [], []
    for i, stride in enumerate(window.strides):
        size = b.add(b.axis_size(op.inputs[0], 2 + i), window.before[i])
        room = b.subtract(b.add(size, window.after[i]), window.span(i))
        steps, beyond = b.floor_divide(room, stride), 0
        if op.attribute("ceil_mode"):  # but no window may start in the padding at the end
            steps, most = b.ceil_divide(room, stride), b.floor_divide(b.subtract(size, 1), stride)
            steps = b.subtract(steps, b.at_least_zero(b.subtract(steps, most)))
            beyond = b.subtract(b.multiply(steps, stride), room)  # type: ignore[assignment]
        sizes.append(b.add(steps, 1))
        overhang.append(beyond)
    return sizes, overhang  # type: ignore[return-value]


@handles("MaxPool", "AveragePool", "LpPool")
def pool(b: Builder, op: Operation) -> Any:
    x, window = op.inputs[0], _Window.read(op)
    window.resolve_padding(b, x)
    sizes, overhang = _pooled_sizes(b, op, window)
    shape = [b.axis_size(x, 0), b.axis_size(x, 1), *sizes]
    # PyTorch pads by at most half a window, the same on both sides.
    is_direct = window.pads_evenly and all(
        2 * window.before[i] <= window.kernel[i] for i in window.axes
    )
    settings = window.kernel, window.strides, window.before
    ceil_mode = bool(op.attribute("ceil_mode"))
    counts_padding = bool(op.attribute("count_include_pad"))
    after = [b.add(*pair) for pair in zip(window.after, overhang, strict=True)]

    if op.type == "MaxPool":
        if op.wants(1):
            raise NotImplementedError("the output Indices is not supported")
        if not is_direct:
            dtype = dtype_of(x) or torch.float32
            lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
            x = pad_constant(b, x, window.before, after, lowest)
            settings, ceil_mode = (*settings[:2], [0] * len(sizes)), False
        result = _max_pool(b, x, window, [*settings, window.dilations], ceil_mode)
    elif op.type == "LpPool":
        power = op.attribute("p", 2)
        terms = pad_constant(
            b, b.call(torch.pow, b.call(torch.abs, x), power), window.before, after, 0
        )
        result = b.call(torch.pow, _window_sums(b, terms, window, shape), 1 / power)
    elif is_direct and max(window.dilations) == 1:
        result = b.call(_function(F, "avg_pool", window), x, *settings, ceil_mode, counts_padding)
    else:
        ones = b.call("new_ones", x, [1, 1, *(b.axis_size(x, 2 + i) for i in window.axes)])
        ones = pad_constant(b, ones, window.before, window.after, int(counts_padding))
        ones = pad_constant(b, ones, [0] * len(sizes), overhang, 0)
        wide = b.call("float", x) if dtype_of(x) == torch.float16 else x  # or the sums overflow
        sums = _window_sums(b, pad_constant(b, wide, window.before, after, 0), window, shape)
        result = b.call(torch.div, sums, _window_sums(b, ones, window, [1, 1, *sizes]))
        result = result if wide is x else b.call("to", result, x)
    return b.typed(result, dtype_of(op.inputs[0]), shape)


def _max_pool(b: Builder, x: Any, window: _Window, settings: list[Any], ceil_mode: bool) -> Any:
    if len(window.kernel) > 1:
        return b.call(_function(torch, "max_pool", window), x, *settings, ceil_mode)
    # torch.export fixes the length of whatever max_pool1d is given.
    settings = [[first, *rest] for first, rest in zip((1, 1, 0, 1), settings, strict=True)]
    pooled = b.call(torch.max_pool2d, b.call("unsqueeze", x, 2), *settings, ceil_mode)
    return b.call("squeeze", pooled, 2)


def _window_sums(b: Builder, x: Any, window: _Window, shape: list[Size]) -> Any:
    planes = b.call("unsqueeze", b.call("flatten", x, 0, 1), 1)
    ones = b.call("new_ones", x, [1, 1, *window.kernel])
    settings = window.strides, [0] * len(window.kernel), window.dilations, 1
    return b.call(
        "reshape", b.call(_function(torch, "conv", window), planes, ones, None, *settings), shape
    )


@handles("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    reduction = torch.mean if op.type == "GlobalAveragePool" else torch.amax
    return b.call(reduction, x, list(range(2, len(known_shape(x)))), True)
