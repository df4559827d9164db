"""Operators that reduce, accumulate or rank along axes."""

from typing import Any

import torch

from ... import _runtime
from ..._graph.builder import Builder
from ..._graph.helpers import positive_axes, with_size
from ..._graph.operation import Operation
from ..._graph.values import dtype_of, known_shape, shape_of
from .registry import handles

# For each reduction: what comes before it, the reduction itself, and what comes after.
_REDUCTIONS: dict[str, tuple[Any, Any, Any]] = {
    "ReduceSum": (None, torch.sum, None),
    "ReduceMean": (None, torch.mean, None),
    "ReduceMax": (None, torch.amax, None),
    "ReduceMin": (None, torch.amin, None),
    "ReduceProd": (None, torch.prod, None),
    "ReduceL1": (torch.abs, torch.sum, None),
    "ReduceL2": (torch.square, torch.sum, torch.sqrt),
    "ReduceSumSquare": (torch.square, torch.sum, None),
    "ReduceLogSum": (None, torch.sum, torch.log),
    "ReduceLogSumExp": (None, torch.logsumexp, None),
}


@handles(*_REDUCTIONS)
def reduce(b: Builder, op: Operation) -> Any:
    x = op.inputs[0]
    before, reduction, after = _REDUCTIONS[op.type]
    axes, keep = op.fixed_ints("axes", 1), bool(op.attribute("keepdims", 1))
    if not op.attribute("noop_with_empty_axes") and not axes:
        if shape_of(x) is None and not keep:
            x = b.reshape(x, [-1])
        axes = list(range(len(known_shape(x))))
    shape = shape_of(x)
    if axes and shape and (before, after) == (None, None) and all(shape[i] == 1 for i in axes):
        dropped = () if keep else positive_axes(axes, len(shape))
        return b.reshape(x, [size for i, size in enumerate(shape) if i not in dropped])
    dtype = dtype_of(x)
    is_integral = dtype is not None and not dtype.is_floating_point

    result = x if before is None else b.call(before, x)
    # PyTorch has no integer mean, and its float16 sum of exponentials overflows.
    widens = (reduction is torch.mean and is_integral) or (
        reduction is torch.logsumexp and dtype == torch.float16
    )
    if widens:
        result = b.call("double", result)
    if reduction is torch.prod:  # takes one axis at a time
        for axis in sorted(positive_axes(axes or [], len(known_shape(x))), reverse=True):
            result = b.call(reduction, result, axis, keep)
    elif axes and op.type == "ReduceL2" and not is_integral:  # has a gradient at zero
        return b.call(torch.linalg.vector_norm, x, 2, axes, keep)
    elif axes:
        if reduction in (torch.amax, torch.amin) and not _has_elements(shape, axes):
            result = b.call(_runtime.not_empty, result, axes, reduction is torch.amin)
        result = b.call(reduction, result, axes, keep)
    result = result if after is None else b.call(after, result)
    return b.call("to", result, x) if is_integral or widens else result


def _has_elements(shape: Any, axes: list[int]) -> bool:
    return shape is not None and all(isinstance(shape[i], int) and shape[i] > 0 for i in axes)


@handles("ArgMax", "ArgMin")
def position_of_extreme(b: Builder, op: Operation) -> Any:
    x, axis = op.inputs[0], op.attribute("axis", 0)
    find = torch.argmax if op.type == "ArgMax" else torch.argmin
    keep = bool(op.attribute("keepdims", 1))
    if not op.attribute("select_last_index"):
        return b.call(find, x, axis, keep)
    from_end = b.call(find, b.call(torch.flip, x, [axis]), axis, keep)
    return b.call(torch.add, b.call(torch.neg, from_end), b.subtract(b.axis_size(x, axis), 1))


@handles("CumSum", "CumProd")
def accumulate(b: Builder, op: Operation) -> Any:
    x, axis = op.inputs[0], b.one_int(op.inputs[1])
    function, neutral = (torch.cumsum, 0) if op.type == "CumSum" else (torch.cumprod, 1)
    result = b.call(torch.flip, x, [axis]) if op.attribute("reverse") else x
    if op.attribute("exclusive"):
        rows = b.call(torch.movedim, result, axis, -1)
        shifted = b.call(torch.constant_pad_nd, rows, [1, -1], neutral)
        result = b.call(torch.movedim, shifted, -1, axis)
    result = b.call("to", b.call(function, result, axis), x)
    return b.call(torch.flip, result, [axis]) if op.attribute("reverse") else result


@handles("TopK")
def top_k(b: Builder, op: Operation) -> Any:
    x, axis = op.inputs[0], op.attribute("axis", -1)
    count = op.attribute("k") if op.opset < 10 else b.one_int(op.inputs[1])
    # ONNX breaks ties by position, which torch.topk does not promise.
    ranked = b.call(
        torch.sort, x, stable=True, dim=axis, descending=bool(op.attribute("largest", 1))
    )
    shape = shape_of(x)
    results = []
    for whole, dtype in zip(b.unpack(ranked, 2), (dtype_of(x), torch.int64), strict=True):
        best = b.call("narrow", whole, axis, 0, count)
        results.append(b.typed(best, dtype, shape and with_size(shape, axis, count)))
    return results
