"""Operators on quantised tensors."""

from dataclasses import replace
from typing import Any

import torch

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.helpers import cast, in_precision
from ..._graph.operation import Operation
from ..._graph.values import dtype_of, known_shape, shape_of
from ..._read.quantised import WEIGHTS
from ..._read.tensors import ONNX_DTYPES, torch_dtype
from .registry import handles
from .windows import convolution


def _per_slice(b: Builder, op: Operation, setting: Any) -> Any:
    """A scale or zero point, shaped to broadcast along the node's axis."""
    if op.attribute("block_size"):
        raise NotImplementedError("block_size is not supported")
    if known_shape(setting) in ((), (1,)):
        return b.call("reshape", setting, [])
    rank = len(known_shape(op.inputs[0]))
    return b.call("reshape", setting, [-1] + [1] * (rank - 1 - op.attribute("axis", 1) % rank))


@handles("QuantizeLinear")
def quantize(b: Builder, op: Operation) -> Any:
    x, scale, zero = op.inputs[0], op.inputs[1], op.input(2)
    dtype = dtype_of(zero) if zero is not None else None
    dtype = dtype or torch_dtype(op.attribute("output_dtype") or ONNX_DTYPES[torch.uint8])
    scale = _per_slice(b, op, scale)
    if code := op.attribute("precision"):
        x, scale = (b.call(in_precision(code), each) for each in (x, scale))
    steps = b.call(torch.round, b.call(torch.div, x, scale))
    steps = b.call("float", steps) if code else steps  # a half type cannot hold the sum below
    if zero is not None:
        steps = b.call(torch.add, steps, _per_slice(b, op, zero))
    limits = torch.iinfo(dtype)
    steps = b.call(torch.nan_to_num, steps, float(limits.min))  # as ONNX Runtime has it
    return b.call("to", b.call(torch.clamp, steps, limits.min, limits.max), b.like(dtype))


@handles("DequantizeLinear")
def dequantize(b: Builder, op: Operation) -> Any:
    x, scale, zero = op.inputs[0], op.inputs[1], op.input(2)
    steps = cast(b, x, torch.int32)
    if zero is not None:
        steps = b.call(torch.sub, steps, b.call("to", _per_slice(b, op, zero), steps))
    scale, code = _per_slice(b, op, scale), op.attribute("output_dtype")
    if dtype_of(op.inputs[1]) in (torch.float16, torch.bfloat16):  # which cannot hold the steps
        result = b.call(torch.mul, b.call("float", steps), scale)
        result = result if code else b.call("to", result, scale)
    else:
        result = b.call(torch.mul, steps, scale)
    return cast(b, result, torch_dtype(code)) if code else result


@handles("MatMulInteger", after_users=True)
def integer_product(b: Builder, op: Operation) -> Any:
    return b.call(_runtime.integer_product, *map(op.input, range(4)))


@handles("ConvInteger", after_users=True)
def integer_convolution(b: Builder, op: Operation) -> Any:
    """In float64, which holds the sums exactly. The weights stay integers between calls."""
    operands = []
    for x, zero in ((op.inputs[0], op.input(2)), (op.inputs[1], op.input(3))):
        wide = b.emit("double", x)
        if zero is not None:
            by_channel = b.call("reshape", zero, [-1] + [1] * (len(known_shape(op.inputs[1])) - 1))
            wide = b.emit(torch.sub, wide, by_channel)
        operands.append(b.typed(wide, torch.float64, shape_of(x)))
    return b.call("int", b.call("long", convolution(b, replace(op, inputs=operands))))


@handles(WEIGHTS)
def quantised_weights(b: Builder, op: Operation) -> Any:
    integers, scale, zero = op.inputs
    kinds = [x if x is None else dtype_of(x) for x in op.inputs]
    if (
        kinds[0] not in (torch.int8, torch.uint8)
        or kinds[1] != torch.float32
        or kinds[2] not in (None, kinds[0])
    ):
        raise ValueError(
            "expected int8 or uint8 weights, a float32 scale and a zero point of the weights' "
            f"type, got {kinds}"
        )
    shape, b.folding = known_shape(integers), True  # nothing here is larger than its float form
    zero = b.like(dtype_of(integers) or torch.int8) if zero is None else zero
    if op.attribute("kind") == "recurrent":
        if (
            len(shape) != 3
            or shape_of(scale) not in (shape[:1], shape[::2])
            or shape_of(zero) not in ((), shape[:1], shape[::2])
        ):
            raise ValueError(
                "expected weights [D, inputs, 4*H] with zero points and scales [D] or [D, 4*H], "
                f"got {[list(shape_of(x) or ()) for x in (integers, zero, scale)]}"
            )
        integers, shape = b.call("transpose", integers, 1, 2), (shape[0], shape[2], shape[1])
        scale, zero = (
            b.call("reshape", x, [shape[0], -1, 1]) if shape_of(x) else x for x in (scale, zero)
        )
    call = b.call if op.trainable else b.emit
    return b.typed(call(_runtime.dequantise, integers, scale, zero), dtype_of(op.inputs[1]), shape)
