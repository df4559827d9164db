"""Reductions, and what is made of them: norms, softmax and pooling."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..builder import ZERO
from ..code import NotHeld
from ..values import Value
from .pointwise import wrapped
from .registry import RULES, lowers


def _axes(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(axis % x.dim() for axis in dims) if x.dim() else []


def _reduction(name: str, lowering: Any, out: Tensor, x: Tensor, dim: Any = None, *_: Any) -> Value:
    value, axes = lowering.cast(x, out.dtype), _axes(x, dim)
    if name == "mean":
        return value.mean(axes).reshape(*out.shape)
    if out.dtype == torch.bool and name == "sum":
        name = "amax"
    if value.is_integer and name in ("sum", "prod"):
        abs(value).clamp(int(name == "prod")).reduce(
            name, axes
        ).exact()  # so is each partial result
    return wrapped(value.reduce(name, axes), out.dtype).reshape(*out.shape)


for _name in ("sum", "mean", "prod", "amax", "amin"):
    RULES[_name] = functools.partial(_reduction, _name)


def _truth(name: str, lowering: Any, out: Tensor, x: Tensor, dim: Any = None, *_: Any) -> Value:
    axes = [] if dim == [] else _axes(x, dim)
    return lowering.cast(x, torch.bool).reduce(name, axes).reshape(*out.shape)


def place_of_extreme(value: Value, extreme: Value, axes: list[int]) -> Value:
    """The first, and that of a NaN if there is one, as in torch."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(value.shape)]
    if (count := math.prod(shape)) > 2**24:
        raise NotHeld("it searches more than 2^24 elements")
    is_extreme = value.call("eq", extreme) | value.call("ne", value)
    return is_extreme.where(np.arange(count).reshape(shape), count).reduce("amin", axes)


def _arg_extreme(
    name: str, lowering: Any, out: Tensor, x: Tensor, dim: Any = None, *_: Any
) -> Value:
    value, axes = lowering.value(x), _axes(x, dim)
    return place_of_extreme(value, value.reduce(name, axes), axes).reshape(*out.shape)


def _extreme(name: str, lowering: Any, out: Any, x: Tensor, dim: Any = None, *_: Any) -> Any:
    if isinstance(dim, Tensor):
        return RULES[f"{name[1:]}imum"](lowering, out, x, dim)
    value, axes = lowering.value(x), _axes(x, dim)
    extreme = value.reduce(name, axes)
    if isinstance(out, Tensor):
        return extreme.reshape(*out.shape)
    return [
        each.reshape(*out[0].shape) for each in (extreme, place_of_extreme(value, extreme, axes))
    ]


for _truth_name, _name in [("any", "amax"), ("all", "amin")]:
    RULES[_truth_name] = functools.partial(_truth, _name)
    RULES[f"arg{_name[1:]}"] = functools.partial(_arg_extreme, _name)
    RULES[_name[1:]] = functools.partial(_extreme, _name)


def _running(name: str, lowering: Any, out: Tensor, x: Tensor, dim: int) -> np.ndarray:
    """Each pass doubles how many terms an element has taken in."""
    value = lowering.cast(torch.atleast_1d(x).movedim(dim, 0), out.dtype)
    distance = 1
    while distance < value.shape[0]:
        joined = value[distance:].call(name, value[:-distance]).exact()
        value = value.at(np.concatenate([value.places[:distance], joined.places]))
        distance *= 2
    return np.moveaxis(wrapped(value, out.dtype).places, 0, dim).reshape(out.shape)


RULES["cumsum"] = functools.partial(_running, "add")
RULES["cumprod"] = functools.partial(_running, "mul")


@lowers("linalg_vector_norm")
def norm(
    lowering: Any, out: Tensor, x: Tensor, order: float = 2, dim: Any = None, *_: Any
) -> Value:
    value, axes = lowering.cast(x, out.dtype), _axes(x, dim)
    if order == 2:
        result = value.reduce("squares", axes).call("sqrt")
    elif order in (0, 1):
        result = (abs(value) if order else value.call("ne", 0)).reduce("sum", axes)
    elif math.isinf(order):
        result = abs(value).reduce("amax" if order > 0 else "amin", axes)
    else:
        result = abs(value).call("pow", order).reduce("sum", axes).call("pow", 1 / order)
    return result.reshape(*out.shape)


def _spread(
    is_root: bool,
    lowering: Any,
    out: Any,
    x: Tensor,
    dim: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> list[Value]:
    value, axes = lowering.value(x), _axes(x, dim)
    freedom = math.prod(x.size(axis) for axis in axes) - (1 if correction is None else correction)
    mean = value.mean(axes)
    variance = (value - mean).reduce("squares", axes) / max(freedom, 0)
    shape = (out if isinstance(out, Tensor) else out[0]).shape
    return [(variance.call("sqrt") if is_root else variance).reshape(*shape), mean.reshape(*shape)]


for _name in ("var", "var_mean", "std", "std_mean"):
    RULES[_name] = functools.partial(_spread, _name.startswith("std"))


def _shifted(lowering: Any, x: Tensor, dim: int) -> tuple[Value, list[int]]:
    value, axes = lowering.value(x), _axes(x, dim)
    return value - value.reduce("amax", axes), axes


@lowers("_softmax")
def softmax(lowering: Any, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Value:
    shifted, axes = _shifted(lowering, x, dim)
    powers = shifted.call("exp")
    return powers / powers.reduce("sum", axes)


@lowers("_log_softmax")
def log_softmax(lowering: Any, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Value:
    shifted, axes = _shifted(lowering, x, dim)
    return shifted - shifted.call("exp").reduce("sum", axes).call("log")


def _standardised(x: Value, axes: list[int], eps: float) -> tuple[Value, Value, Value]:
    """Also the mean, and the reciprocal of the deviation."""
    mean = x.mean(axes)
    centred = x - mean
    factor = 1 / (centred.mean(axes, "squares") + eps).call("sqrt")
    return centred * factor, mean, factor


def _affine(lowering: Any, x: Value, scale: Any, shift: Any, shape: Any) -> Value:
    a, b = (None if y is None else lowering.value(y).reshape(*shape) for y in (scale, shift))
    if a is not None and b is not None:
        return x.call("fma", a, b)
    return x * a if a is not None else x if b is None else x + b


def _by_channel(x: Tensor) -> list[int]:
    return [-1, *[1] * (x.dim() - 2)]


@lowers("native_layer_norm")
def layer_norm(
    lowering: Any, outs: Any, x: Tensor, shape: list[int], scale: Any, shift: Any, eps: float
) -> list[Value]:
    y, *statistics = _standardised(lowering.value(x), list(range(x.dim()))[-len(shape) :], eps)
    return [_affine(lowering, y, scale, shift, shape), *statistics]


@lowers("native_group_norm")
def group_norm(
    lowering: Any, outs: Any, x: Tensor, scale: Any, shift: Any, *rest: Any
) -> list[Value]:
    batch, channels, _, groups, eps = rest
    grouped = lowering.value(x).reshape(batch, groups, channels // groups, *x.shape[2:])
    y, *statistics = _standardised(grouped, list(range(2, x.dim() + 1)), eps)
    y = _affine(lowering, y.reshape(*x.shape), scale, shift, _by_channel(x))
    return [y, *(each.reshape(batch, groups) for each in statistics)]


@lowers("native_batch_norm")
def batch_norm(
    lowering: Any, outs: Any, x: Tensor, scale: Any, shift: Any, *rest: Any
) -> list[Any]:
    mean, variance, is_training, _, eps = rest
    value, shape = lowering.value(x), _by_channel(x)
    if is_training:
        if mean is not None:
            raise NotHeld("it updates its running statistics")
        y, *statistics = _standardised(value, [0, *range(2, x.dim())], eps)
        return [
            _affine(lowering, y, scale, shift, shape),
            *(each.reshape(-1) for each in statistics),
        ]
    if any(map(lowering.varies, (scale, variance))):
        factor = 1 / (lowering.value(variance).reshape(*shape) + eps).call("sqrt")
        value = (value - lowering.value(mean).reshape(*shape)) * factor
        return [_affine(lowering, value, scale, shift, shape)]
    factor = (1 if scale is None else scale) / (variance + eps).sqrt()
    return [_affine(lowering, value - lowering.value(mean).reshape(*shape), factor, shift, shape)]


def windows(places: np.ndarray, filling: int, outputs: Any, *settings: Any) -> np.ndarray:
    """[..., *outputs, *kernel], from the kernel, stride, padding and dilation of the last axes."""
    rank = len(outputs)
    kernel, stride, padding, dilation = (np.broadcast_to(each, rank) for each in settings)
    ends = (np.array(outputs) - 1) * stride + (kernel - 1) * dilation + 1
    after = np.maximum(ends - padding - places.shape[-rank:], 0)
    margins = [*[(0, 0)] * (places.ndim - rank), *zip(padding, after, strict=True)]
    padded = np.pad(places, margins, constant_values=filling)
    steps = padded.strides[-rank:]
    strides = [*padded.strides[:-rank], *(stride * steps), *(dilation * steps)]
    return np.lib.stride_tricks.as_strided(
        padded, (*places.shape[:-rank], *outputs, *kernel), strides
    )


def _pooled(name: str, x: Value, filling: int, outputs: Any, *settings: Any) -> Value:
    axes = list(range(len(x.shape), len(x.shape) + len(outputs)))
    value = x.at(windows(x.places, filling, outputs, *settings))
    for axis in axes:
        value = value.reduce(name, [axis])
    return value.reshape(*value.shape[: len(x.shape)])


def _max_pool(
    rank: int,
    lowering: Any,
    outs: Any,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
) -> list[Any]:
    value = lowering.value(x)
    filling = value.like(-math.inf).places.item()
    return [
        _pooled(
            "amax",
            value,
            filling,
            outs[0].shape[-rank:],
            kernel,
            stride or kernel,
            padding,
            dilation,
        ),
        None,
    ]


def _adaptive_max_pool(lowering: Any, outs: Any, x: Tensor, sizes: list[int]) -> Any:
    if math.prod(sizes) == 1 and torch.__version__ >= "2.15":  # whose formula also has the indices
        return NotImplemented
    value = lowering.value(x)
    for axis, count in enumerate(sizes, x.dim() - len(sizes)):
        bounds = np.arange(count + 1) * x.size(axis)
        first, last = bounds[:-1, None] // count, (bounds[1:, None] - 1) // count
        taps = np.minimum(first + np.arange((last - first).max() + 1), last)
        value = value.at(value.places.take(taps, axis)).reduce("amax", [axis + 1])
        value = value.at(value.places.squeeze(axis + 1))
    return [value, None]


def _average_pool(
    rank: int,
    lowering: Any,
    out: Tensor,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    *rest: Any,
) -> Value:
    if not x.is_floating_point():
        raise NotHeld("it has an instruction only for floats")
    settings = out.shape[-rank:], kernel, stride or kernel, padding, 1
    ones = torch.ones(1, 1, *x.shape[-rank:], dtype=torch.float64, device="cpu")
    terms = windows(ones.numpy()[0, 0], 0, *settings).sum(tuple(range(-rank, 0)))
    averages = getattr(torch.ops.aten, f"avg_pool{rank}d")(ones, kernel, stride, padding, *rest)
    return _pooled("sum", lowering.value(x), ZERO, *settings) * (averages.numpy()[0, 0] / terms)


for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"] = functools.partial(_max_pool, _rank)
    RULES[f"adaptive_max_pool{_rank}d"] = _adaptive_max_pool
    RULES[f"avg_pool{_rank}d"] = functools.partial(_average_pool, _rank)
