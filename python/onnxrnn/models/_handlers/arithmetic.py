"""Elementwise operators, quantisation among them, and softmax."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._builder import Builder
from .._operation import Operation
from .._tensors import ONNX_DTYPES, torch_dtype
from .._values import Unknown, dtype_of, known_shape, shape_of
from .layout import cast
from .registry import handles


def _number(value: Any) -> Any:
    """The number in a constant that broadcasting treats as one; else the value itself."""
    return value.item() if isinstance(value, Tensor) and value.dim() == 0 else value


@handles("Div")
def divide(b: Builder, op: Operation) -> Any:
    dtype = dtype_of(op.inputs[0]) or dtype_of(op.inputs[1])
    if dtype is None:
        raise Unknown("the type of the operands")
    if dtype.is_floating_point:
        return b.call(torch.div, *op.inputs)
    return b.call(torch.div, *op.inputs, rounding_mode="trunc")


def _root(b: Builder, op: Operation, function: Any, x: Any, *arguments: Any) -> Any:
    """A root's slope is infinite at 0, so training on a silent spectrum would make weights NaN."""
    if not op.trainable:
        return b.call(function, x, *arguments)
    is_zero = b.call(torch.eq, x, 0)
    root = b.call(function, b.call("masked_fill", x, is_zero, 1), *arguments)
    return b.call("masked_fill", root, is_zero, 0)


@handles("Sqrt")
def square_root(b: Builder, op: Operation) -> Any:
    return _root(b, op, torch.sqrt, op.inputs[0])


@handles("Pow")
def power(b: Builder, op: Operation) -> Any:
    base, exponent = op.inputs
    dtype = dtype_of(base)
    if dtype is not None and dtype.is_floating_point and not isinstance(base, Tensor):
        exponent = _number(exponent)  # for a number, PyTorch has fast squares and roots
    if isinstance(exponent, float) and 0 < exponent < 1:
        return _root(b, op, torch.pow, base, exponent)
    result = b.call(torch.pow, base, exponent)
    keeps_type = isinstance(exponent, int | float) or dtype == dtype_of(exponent)
    return result if keeps_type else b.call("to", result, base)


@handles("Mean")
def mean(b: Builder, op: Operation) -> Any:
    total = functools.reduce(functools.partial(b.call, torch.add), op.inputs)
    return b.call(torch.div, total, len(op.inputs))


@handles("Clip")
def clip(b: Builder, op: Operation) -> Any:
    bounds = [op.attribute(name, op.input(i)) for i, name in enumerate(("min", "max"), 1)]
    if all(bound is None for bound in bounds):
        return op.inputs[0]
    if all(bound is None or isinstance(bound, Tensor) for bound in bounds):
        bounds = [bound if bound is None else bound.item() for bound in bounds]
    return b.call(torch.clamp, op.inputs[0], *bounds)


@handles("PRelu", onnx2fx_is_wrong=True)
def prelu(b: Builder, op: Operation) -> Any:
    x, slope = op.inputs
    shape, slopes, dtype = shape_of(x), shape_of(slope), dtype_of(x)
    if (
        shape
        and slopes is not None
        and len(slopes) <= len(shape)
        and dtype
        and dtype.is_floating_point
    ):
        aligned = [1] * (len(shape) - len(slopes)) + list(slopes)
        if all(size == 1 for axis, size in enumerate(aligned) if axis != 1):
            return b.call(torch.prelu, x, b.call("reshape", slope, [-1]))
    return b.call(torch.where, b.call(torch.lt, x, 0), b.call(torch.mul, x, slope), x)


@handles("HardSigmoid")
def hard_sigmoid(b: Builder, op: Operation) -> Any:
    scaled = b.call(torch.mul, op.inputs[0], op.attribute("alpha", 0.2))
    return b.call(torch.clamp, b.call(torch.add, scaled, op.attribute("beta", 0.5)), 0.0, 1.0)


@handles("Selu")
def selu(b: Builder, op: Operation) -> Any:
    elu = b.call(F.elu, op.inputs[0], op.attribute("alpha", 1.6732631921768188))
    return b.call(torch.mul, elu, op.attribute("gamma", 1.0507010221481323))


@handles("Swish")
def swish(b: Builder, op: Operation) -> Any:
    x, alpha = op.inputs[0], op.attribute("alpha", 1.0)
    if alpha == 1:
        return b.call(F.silu, x)
    return b.call(torch.mul, x, b.call(torch.sigmoid, b.call(torch.mul, x, alpha)))


@handles("Expm1", "Log1p")
def near_zero(b: Builder, op: Operation) -> Any:
    return b.call(getattr(torch, op.type.lower()), op.inputs[0])


@handles("IsInf")
def is_infinite(b: Builder, op: Operation) -> Any:
    positive, negative = (op.attribute(f"detect_{sign}", 1) for sign in ("positive", "negative"))
    if positive and negative:
        return b.call(torch.isinf, op.inputs[0])
    sought = math.inf if positive else -math.inf if negative else math.nan
    return b.call(torch.eq, op.inputs[0], sought)


@handles("Softmax", "LogSoftmax", "Hardmax")
def softmax(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    axis = op.attribute("axis", -1 if op.opset >= 13 else 1)
    # Before opset 13 the operator spans all axes from this one on.
    flattens = op.opset < 13 and axis != -1 and axis != len(shape_of(x) or ()) - 1
    rows, axis = (b.call("flatten", x, axis), -1) if flattens else (x, axis)
    if op.type == "Hardmax":
        best = b.call(torch.argmax, rows, axis, True)
        result = b.call(torch.scatter, b.call(torch.zeros_like, rows), axis, best, 1)
    else:
        result = b.call(torch.softmax if op.type == "Softmax" else torch.log_softmax, rows, axis)
    return b.call("reshape_as", result, x) if flattens else result


def _per_slice(b: Builder, op: Operation, setting: Any) -> Any:
    """A scale or zero point, shaped to broadcast along the node's axis."""
    if op.attribute("block_size"):
        raise NotImplementedError("block_size is not supported")
    if known_shape(setting) in ((), (1,)):
        return b.call("reshape", setting, [])
    rank = len(known_shape(op.inputs[0]))
    return b.call("reshape", setting, [-1] + [1] * (rank - 1 - op.attribute("axis", 1) % rank))


@handles("QuantizeLinear", onnx2fx_is_wrong=True)
def quantize(b: Builder, op: Operation) -> Any:
    x, scale, zero = op.inputs[0], op.inputs[1], op.input(2)
    dtype = dtype_of(zero) if zero is not None else None
    dtype = dtype or torch_dtype(op.attribute("output_dtype") or ONNX_DTYPES[torch.uint8])
    steps = b.call(torch.round, b.call(torch.div, x, _per_slice(b, op, scale)))
    if zero is not None:
        steps = b.call(torch.add, steps, _per_slice(b, op, zero))
    limits = torch.iinfo(dtype)
    return b.call("to", b.call(torch.clamp, steps, limits.min, limits.max), b.like(dtype))


@handles("DequantizeLinear", onnx2fx_is_wrong=True)
def dequantize(b: Builder, op: Operation) -> Any:
    x, scale, zero = op.inputs[0], op.inputs[1], op.input(2)
    steps = cast(b, x, torch.int32)
    if zero is not None:
        steps = b.call(torch.sub, steps, b.call("to", _per_slice(b, op, zero), steps))
    result = b.call(torch.mul, steps, _per_slice(b, op, scale))
    code = op.attribute("output_dtype")
    return cast(b, result, torch_dtype(code)) if code else result
