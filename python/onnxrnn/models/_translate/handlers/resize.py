"""Resize and Upsample."""

from fractions import Fraction
from typing import Any

import torch

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.helpers import cast, positive_axes
from ..._graph.operation import Operation
from ..._graph.values import (
    Size,
    dtype_of,
    known_constant,
    known_shape,
    make_sizes,
    shape_of,
)
from .registry import handles

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)


@handles("Resize", "Upsample")
def resize(b: Builder, op: Operation) -> Any:
    """Resamples one axis after another, at positions computed in float32, as ONNX's are."""
    x = op.inputs[0]
    shape = list(known_shape(x))
    mode = op.choice("mode", "nearest", "linear", "bilinear", "cubic")
    for name, plain in (
        ("antialias", 0),
        ("keep_aspect_ratio_policy", "stretch"),
        ("coordinate_transformation_mode", None),
    ):
        value = op.attribute(name, plain)
        if value != plain and value not in _COORDINATES:
            raise NotImplementedError(f"{name}={value!a} is not supported")

    dtype = dtype_of(x)
    # A cubic overshoots, so whole numbers are rounded and bounded, once, at the end.
    rounds = mode == "cubic" and dtype is not None and not dtype.is_floating_point
    x = b.call("float", x) if rounds else x
    for axis, size, scale in _targets(b, op, shape):
        if size == shape[axis] and scale in (None, 1):
            continue
        positions = _positions(b, op, shape[axis], size, scale)
        if mode == "nearest":
            x = _pick(b, x, axis, _nearest(b, op, positions, scale), shape[axis])
        else:
            x = _interpolate(b, op, x, axis, positions, shape)
        shape[axis] = size
    if rounds:
        limits = torch.iinfo(dtype)  # type: ignore[arg-type]
        x = b.call(torch.clamp, b.call(torch.round, x), limits.min, limits.max)
        x = b.call("to", x, op.inputs[0])
    return b.typed(x, dtype, shape)


def _targets(b: Builder, op: Operation, shape: list[Size]) -> list[tuple[int, Size, float | None]]:
    """Each axis with its new size and, if the node gives one, its scale."""
    axes = positive_axes(op.attribute("axes") or range(len(shape)), len(shape))
    if op.input(3) is not None and shape_of(op.inputs[3]) != (0,):
        return [(axis, size, None) for axis, size in zip(axes, b.ints(op.inputs[3]), strict=True)]
    scales = op.attribute("scales") or known_constant(op.inputs[1 if op.opset < 11 else 2]).tolist()
    targets: list[tuple[int, Size, float | None]] = []
    for axis, scale in zip(axes, scales, strict=True):
        ratio = Fraction(scale)
        if ratio.denominator <= 64:  # the product is exact
            size = b.floor_divide(b.multiply(shape[axis], ratio.numerator), ratio.denominator)
        else:
            size = b.one_int(b.call(torch.mul, _as_float(b, shape[axis]), scale))
        targets.append((axis, size, scale))
    return targets


def _as_float(b: Builder, size: Size) -> Any:
    """Positions stay float32 when the module is moved to a half type, which could not hold them."""
    return b.call("float", make_sizes(size, torch.int64))


def _positions(b: Builder, op: Operation, old: Size, new: Size, scale: float | None) -> Any:
    """Where in the input each output element lies."""
    rule = (
        "asymmetric"
        if op.opset < 11
        else op.choice("coordinate_transformation_mode", *_COORDINATES)
    )
    steps = b.call("float", b.arange(new))
    if rule == "align_corners":
        gaps = b.add(b.at_least_zero(b.subtract(new, 2)), 1)
        return b.call(torch.div, b.call(torch.mul, steps, b.subtract(old, 1)), gaps)
    factor = b.call(torch.div, _as_float(b, new), old) if scale is None else scale
    if rule == "asymmetric":
        return b.call(torch.div, steps, factor)
    positions = b.call(torch.div, b.call(torch.add, steps, 0.5), factor)
    if rule == "tf_half_pixel_for_nn":
        return positions
    positions = b.call(torch.sub, positions, 0.5)
    if rule == "half_pixel_symmetric":
        unused = b.call(torch.sub, _as_float(b, old), b.call(torch.div, _as_float(b, new), factor))
        return b.call(torch.add, positions, b.call(torch.div, unused, 2))
    if rule == "pytorch_half_pixel":
        return b.call(torch.mul, positions, b.call(torch.gt, _as_float(b, new), 1))
    return positions


def _nearest(b: Builder, op: Operation, positions: Any, scale: float | None) -> Any:
    if op.opset < 11:
        rule = "ceil" if scale is not None and scale < 1 else "floor"
    else:
        rule = op.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    function, shift = {
        "round_prefer_floor": (torch.ceil, -0.5),
        "round_prefer_ceil": (torch.floor, 0.5),
        "floor": (torch.floor, 0.0),
        "ceil": (torch.ceil, 0.0),
    }[rule]
    return b.call(function, b.call(torch.add, positions, shift))


def _pick(b: Builder, x: Any, axis: int, positions: Any, size: Size) -> Any:
    indices = b.call(torch.clamp, cast(b, positions, torch.int64), 0, b.subtract(size, 1))
    return b.call(_runtime.pick_pixels, x, axis, indices)


def _interpolate(
    b: Builder, op: Operation, x: Any, axis: int, positions: Any, shape: list[Size]
) -> Any:
    is_cubic = op.attribute("mode") == "cubic"
    below = b.call(torch.floor, positions)
    taps = [b.call(torch.add, below, offset) for offset in (range(-1, 3) if is_cubic else range(2))]
    weights = []
    for tap in taps:
        distance = b.call(torch.abs, b.call(torch.sub, positions, tap))
        if is_cubic:
            weight = _cubic_weight(b, distance, op.attribute("cubic_coeff_a", -0.75))
        else:
            weight = b.call(torch.rsub, distance, 1)
        if op.attribute("exclude_outside"):
            inside = b.call(torch.ge, tap, 0), b.call(torch.lt, tap, shape[axis])
            weight = b.call(torch.mul, weight, b.call(torch.logical_and, *inside))
        weights.append(weight)
    stacked = b.call(torch.stack, weights)
    shares = b.call(torch.div, stacked, b.call(torch.sum, stacked, [0]))
    shares = b.call("reshape", shares, [len(taps), -1] + [1] * (len(shape) - 1 - axis))
    total = None
    for i, tap in enumerate(taps):
        term = b.call(
            torch.mul, _pick(b, x, axis, tap, shape[axis]), b.call("select", shares, 0, i)
        )
        total = term if total is None else b.call(torch.add, total, term)
    return b.call("to", total, x)


def _cubic_weight(b: Builder, distance: Any, a: float) -> Any:
    """Keys' cubic kernel."""
    pieces = []
    for highest, *rest in ((a + 2, -(a + 3), 0, 1), (a, -5 * a, 8 * a, -4 * a)):
        value = highest
        for coefficient in rest:
            value = b.call(torch.add, b.call(torch.mul, distance, value), coefficient)
        pieces.append(value)
    return b.call(torch.where, b.call(torch.le, distance, 1), *pieces)
