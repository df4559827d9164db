"""Elementwise operators and softmax."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.operation import Operation
from ..._graph.values import Unknown, dtype_of, shape_of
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
    may_be_minus_one = not isinstance(divisor := op.inputs[1], Tensor) or (divisor == -1).any()
    if dtype in (torch.int32, torch.int64) and may_be_minus_one:
        return b.call(_runtime.divide_integers, *op.inputs)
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
    elif dtype is not None and not dtype.is_floating_point and _is_float(exponent):
        return b.call("to", _integer_power(b, base, exponent), base)
    if isinstance(exponent, float) and 0 < exponent < 1:
        return _root(b, op, torch.pow, base, exponent)
    result = b.call(torch.pow, base, exponent)
    keeps_type = isinstance(exponent, int | float) or dtype == dtype_of(exponent)
    return result if keeps_type else b.call("to", result, base)


def _is_float(value: Any) -> bool:
    return (dtype := dtype_of(value)) is not None and dtype.is_floating_point


def _integer_power(b: Builder, base: Any, exponent: Any) -> Any:
    """PyTorch would compute it in float32, which loses digits."""
    call = b.call if b.folds([base, exponent]) else b.emit
    if isinstance(exponent, Tensor) and torch.equal(exponent.abs().round(), exponent):
        return call(torch.pow, call("long", base), call("long", exponent))
    return call(torch.pow, call("double", base), call("double", exponent))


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
    return bounded(b, op.inputs[0], dtype_of(op.inputs[0]), *bounds)


def bounded(b: Builder, x: Any, dtype: torch.dtype | None, *bounds: Any) -> Any:
    """Exporters write "no bound" as the largest float32, which PyTorch refuses for a half type."""
    if dtype in (torch.float16, torch.bfloat16):
        largest = torch.finfo(dtype).max
        bounds = tuple(
            each * math.inf if isinstance(each, float) and abs(each) > largest else each
            for each in bounds
        )
    return b.call(torch.clamp, x, *bounds)


@handles("PRelu")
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


@handles("Expm1", "Log1p")  # from opset 29
def near_zero(b: Builder, op: Operation) -> Any:
    return b.call(getattr(torch, op.type.lower()), op.inputs[0])


@handles("Sign", after_users=True)
def sign(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]  # torch.sign makes 0 of NaN
    return b.call(torch.where, b.call(torch.isnan, x), x, b.call(torch.sign, x))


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
