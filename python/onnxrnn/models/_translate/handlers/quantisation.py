"""Operators on quantised tensors."""

from typing import Any

import torch

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.helpers import cast
from ..._graph.operation import Operation
from ..._graph.values import dtype_of, known_shape
from ..._read.tensors import ONNX_DTYPES, torch_dtype
from .registry import handles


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
    steps = b.call(torch.round, b.call(torch.div, x, _per_slice(b, op, scale)))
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
