"""The Fourier transforms."""

from typing import Any

import torch

from ..._graph.builder import Builder
from ..._graph.helpers import positive_axes
from ..._graph.operation import Operation
from ..._graph.values import Unknown, dtype_of, known_shape
from .registry import handles


def _as_signal(b: Builder, x: Any) -> Any:
    """ONNX holds real and imaginary parts along a last axis of size 1 or 2."""
    parts = b.axis_size(x, -1)
    if not isinstance(parts, int):
        raise Unknown("the last size of the signal")
    real = b.call("select", x, -1, 0)
    return real if parts == 1 else b.call(torch.complex, real, b.call("select", x, -1, 1))


@handles("STFT")
def short_time_transform(b: Builder, op: Operation) -> Any:
    x, window = op.inputs[0], op.input(2)
    signal = x if len(known_shape(x)) == 2 else _as_signal(b, x)
    length = b.axis_size(window, 0) if op.input(3) is None else b.one_int(op.inputs[3])
    frames = b.call("unfold", signal, 1, length, b.one_int(op.inputs[1]))
    frames = frames if window is None else b.call(torch.mul, frames, window)
    is_onesided = op.attribute("onesided", 1)
    spectra = b.call(torch.fft.rfft if is_onesided else torch.fft.fft, frames)
    bins = b.add(b.floor_divide(length, 2), 1) if is_onesided else length
    shape = [b.axis_size(x, 0), None, bins, 2]
    return b.typed(b.call(torch.view_as_real, spectra), dtype_of(x), shape)


@handles("DFT")
def fourier_transform(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    rank = len(known_shape(x))
    default_axis = op.attribute("axis", 1) if op.opset < 20 else -2
    (axis,) = positive_axes(op.fixed_ints("", 2) or [default_axis], rank)
    length = None if op.input(1) is None else b.one_int(op.inputs[1])
    is_inverse, is_onesided = op.attribute("inverse"), op.attribute("onesided")
    transform = getattr(torch.fft, f"{'i' if is_inverse else ''}{'r' if is_onesided else ''}fft")
    result = b.call(transform, _as_signal(b, x), length, axis)
    if is_inverse and is_onesided:
        result, parts = b.call("unsqueeze", result, -1), 1
    else:
        result, parts = b.call(torch.view_as_real, b.call("resolve_conj", result)), 2
    shape = [None if i == axis else size for i, size in enumerate(known_shape(x)[:-1])]
    return b.typed(result, dtype_of(x), [*shape, parts])
