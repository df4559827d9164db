"""Judges results that int8 products have rounded, by the norm of their errors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._read.tensors import from_numpy
from .report import Comparison

# Two runtimes' roundings are independent draws, so with equal methods either may come out ahead.
_SLACK = 1.25
_ENOUGH_ELEMENTS = 256
_ERROR_OF_FEW = 0.02
_ERROR_OF_OUR_WEIGHTS = 0.1


def judge(each: Comparison, ours: Any, theirs: Any, truth: Any | None) -> Comparison:
    """`truth` is the float form's result if the model is quantised. Otherwise only we are."""
    if truth is None:
        error = _distance(_flat(ours), _flat(theirs))
        return replace(each, error=error, tolerance=_ERROR_OF_OUR_WEIGHTS, is_norm=True)
    if _shapes(theirs) != _shapes(truth):  # sizes follow from values, as a speech model's do
        ranks = [list(map(len, _shapes(result))) for result in (ours, truth)]
        if ranks[0] != ranks[1] or not _flat(ours).isfinite().all():
            return each
        problem = "rounding changes its size in ONNX Runtime too, so only its rank was compared"
        return replace(each, problem=problem, is_chaotic=True)
    if each.problem or not _shapes(ours):
        return each
    ours, theirs, truth = map(_flat, (ours, theirs, truth))
    least = each.tolerance if len(truth) >= _ENOUGH_ELEMENTS else _ERROR_OF_FEW
    their_error = _distance(theirs, truth)
    tolerance = max(least, _SLACK * their_error if their_error < torch.inf else 0)
    error = _distance(ours, truth)
    return replace(each, error=error, tolerance=tolerance, is_norm=True, their_error=their_error)


def _shapes(result: Any) -> list[tuple[int, ...]]:
    return [tuple(getattr(x, "shape", ())) for x in pytree.tree_leaves(result)]


def _flat(result: Any) -> Tensor:
    leaves = (x if isinstance(x, Tensor) else from_numpy(x) for x in pytree.tree_leaves(result))
    return torch.cat([x.cpu().double().flatten() for x in leaves])


def _distance(values: Tensor, truth: Tensor) -> float:
    is_same = (values == truth) | (values.isnan() & truth.isnan())
    errors = (values - truth).masked_fill(is_same, 0).nan_to_num(torch.inf)
    return (errors.norm() / truth[truth.isfinite()].norm().clamp(min=1)).item()
