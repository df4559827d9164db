"""Gemm, Einsum and the normalisations."""

import re
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.helpers import broadcast_shapes, cast
from ..._graph.operation import Operation
from ..._graph.values import dtype_of, initial_of, known_shape, shape_of
from .registry import handles


@handles("Gemm")
def gemm(b: Builder, op: Operation) -> Any:
    x, weight, bias = op.inputs[0], op.inputs[1], op.input(2)
    alpha, beta = op.attribute("alpha", 1.0), op.attribute("beta", 1.0)
    x = _transposed(b, x) if op.attribute("transA") else x
    if bias is not None and beta != 1:
        finite = bias if beta else b.call(torch.nan_to_num, bias)  # with beta = 0 it is not read
        bias = b.call("to", b.call(torch.mul, finite, beta), bias)
    if alpha != 1 and dtype_of(op.inputs[0]) == torch.float16:  # the product alone may overflow
        x, alpha = b.call(torch.mul, x, alpha), 1
    if len(shape_of(weight) or ()) > 2:
        weight = _transposed(b, weight) if op.attribute("transB") else weight
        product = b.call(torch.matmul, x, weight)
    else:
        weight = weight if op.attribute("transB") else b.call("t", weight)
        # From opset 29 x may have more axes, which F.linear joins before it adds the bias.
        is_matrix = op.opset < 29 or len(shape_of(op.inputs[0]) or ()) == 2
        if alpha == 1 and (is_matrix or bias is None or len(shape_of(bias) or ()) == 1):
            return b.call(F.linear, x, weight, bias)
        product = b.call(F.linear, x, weight)
    product = b.call("to", b.call(torch.mul, product, alpha), x)
    return product if bias is None else b.call(torch.add, product, bias)


def _transposed(b: Builder, x: Any) -> Any:
    """A vector stays as it is."""
    return x if len(shape_of(x) or ()) == 1 else b.call("transpose", x, -2, -1)


@handles("Einsum")
def einsum(b: Builder, op: Operation) -> Any:
    equation = op.attribute("equation")
    if not re.fullmatch(r"[A-Za-z,.> -]*", equation):
        raise ValueError(f"equation must hold only letters, commas, ... and ->, got {equation!a}")
    result = b.call(torch.einsum, equation, op.inputs)
    return b.typed(result, dtype_of(op.inputs[0]), _einsum_shape(equation, op.inputs))


def _einsum_shape(equation: str, operands: list[Any]) -> list[Any] | None:
    """ONNX's own rule takes each size from the first operand, where it may be a broadcast 1."""
    terms, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    runs = defaultdict(list)  # for each letter, and for the dots, the sizes in each operand
    for term, operand in zip(terms.split(","), operands, strict=True):
        if (shape := shape_of(operand)) is None:
            return None
        for letter in term:
            count = len(known_shape(operand)) - len(term) + 1 if letter == "." else 1
            runs[letter].append(shape[:count])
            shape = shape[count:]
    if not arrow:
        result = "." + "".join(sorted(x for x in runs if x != "." and len(runs[x]) == 1))
    return [size for letter in result for size in broadcast_shapes(*runs[letter])]


@handles("BatchNormalization")
def batch_norm(b: Builder, op: Operation) -> Any:
    if op.attribute("training_mode") or op.wants(1) or not op.attribute("spatial", 1):
        raise NotImplementedError("only the spatial inference form is supported")
    x = op.inputs[0]
    dtype = dtype_of(x) or torch.float32
    if dtype.itemsize < 4 and not all(_survives(value, dtype) for value in op.inputs[1:]):
        dtype = torch.float32
    scale, shift, mean, variance = (cast(b, value, dtype) for value in op.inputs[1:])
    is_stored = isinstance(mean, Tensor) and isinstance(variance, Tensor)
    function = F.batch_norm if is_stored else _runtime.normalise
    return b.call(function, x, mean, variance, scale, shift, eps=op.attribute("epsilon", 1e-5))


def _survives(value: Any, dtype: torch.dtype) -> bool:
    """Whether a statistic of a wider type keeps its magnitude in this one."""
    if dtype_of(value) == dtype or (tensor := initial_of(value)) is None:
        return dtype_of(value) == dtype
    return torch.allclose(tensor.to(dtype).to(tensor), tensor, torch.finfo(dtype).eps, 1e-7)


@handles("InstanceNormalization")
def instance_norm(b: Builder, op: Operation) -> Any:
    x, scale, shift = op.inputs
    groups = b.axis_size(scale, 0)
    return b.call(torch.group_norm, x, groups, scale, shift, op.attribute("epsilon", 1e-5))


@handles("GroupNormalization")
def group_norm(b: Builder, op: Operation) -> Any:
    x, *affine = op.inputs
    groups = op.attribute("num_groups")
    if op.opset < 21:  # one scale and shift for each group, not each channel
        channels = b.floor_divide(b.axis_size(x, 1), b.axis_size(affine[0], 0))
        affine = [b.call("repeat_interleave", each, channels) for each in affine]
    return b.call(torch.group_norm, x, groups, *affine, op.attribute("epsilon", 1e-5))


@handles("LayerNormalization", "RMSNormalization")
@handles(
    "SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization", after_users=True
)
def layer_norm(b: Builder, op: Operation) -> Any:
    x, scale, shift = op.inputs[0], op.inputs[1], op.input(2)
    axis, epsilon = op.attribute("axis", -1), op.attribute("epsilon", 1e-5)
    if axis >= 0:
        axis -= len(known_shape(x))
    sizes = [b.axis_size(x, each) for each in range(axis, 0)]
    if op.type != "LayerNormalization":
        if op.wants(1):
            raise NotImplementedError("only its first output is supported")
        return b.call(torch.mul, b.call(torch.rms_norm, x, sizes, None, epsilon), scale)

    if all(each is None or shape_of(each) == tuple(sizes) for each in (scale, shift)):
        results = [b.call(torch.layer_norm, x, sizes, scale, shift, epsilon)]
    else:
        scaled = b.call(torch.mul, b.call(torch.layer_norm, x, sizes, None, None, epsilon), scale)
        results = [scaled if shift is None else b.call(torch.add, scaled, shift)]
    if len(op.node.output) > 1:
        wide, axes = cast(b, x, torch.float32), list(range(axis, 0))
        variance = b.call(torch.var, wide, axes, False, True)
        results.append(b.call(torch.mean, wide, axes, True))
        results.append(b.call(torch.rsqrt, b.call(torch.add, variance, epsilon)))
    return results


@handles("LpNormalization")
def lp_norm(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    norm = b.call(
        torch.linalg.vector_norm, x, op.attribute("p", 2), [op.attribute("axis", -1)], True
    )
    return b.call(torch.div, x, b.call("masked_fill", norm, b.call(torch.eq, norm, 0), 1))
