"""Judges results that int8 products have rounded, by the norm of their errors."""

from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..._torch import pytree
from .._read.tensors import from_numpy
from .report import Comparison

# Two runtimes' roundings are independent draws, so with equal methods either may come out ahead.
_SLACK = 1.25
_ENOUGH_ELEMENTS = 256
_ERROR_OF_FEW = 0.02
_ERROR_OF_OUR_WEIGHTS = 0.1
_CHANGED_LABELS = 0.1
_LEAST_NORM = 0.05


def judge(
    each: Comparison, ours: Any, theirs: Any, truth: Any | None, shaken: Any = (), redrawn: Any = ()
) -> Comparison:
    """`truth` is the float form's result if the model is quantised. Otherwise only we are.

    `shaken` gives ONNX Runtime's results on inputs that differ by about as much as int8 rounds.
    `redrawn` gives each of those with the float form's.
    """
    others = [] if truth is None else [truth, *(shaken if each.problem else ())]
    if any(_shapes(theirs) != _shapes(other) for other in others):
        return _judge_unsteady_sizes(each, ours, [theirs, *others])
    if each.problem or not _leaves(ours):
        return each
    distance = _distance if _leaves(ours)[0].is_floating_point() else _share_that_differs
    least = _CHANGED_LABELS if distance is _share_that_differs else _ERROR_OF_OUR_WEIGHTS
    if truth is None:
        error = distance(flat(ours), flat(theirs))
        return replace(each, error=error, tolerance=least, is_norm=distance is _distance)
    ours, theirs, truth = map(flat, (ours, theirs, truth))
    if distance is _distance:
        least = each.tolerance if len(truth) >= _ENOUGH_ELEMENTS else _ERROR_OF_FEW
    their_error = distance(theirs, truth)
    error = distance(ours, truth)
    # Where a few touchy elements make up the norm, one draw says little of the next.
    draws = (distance(flat(a), flat(b)) for a, b in redrawn if _shapes(a) == _shapes(b))
    tolerance = least
    for draw in chain([their_error], draws):
        tolerance = max(tolerance, _SLACK * draw if draw < torch.inf else 0)
        if error <= tolerance:
            break
    each = replace(each, error=error, tolerance=tolerance, their_error=their_error)
    return replace(each, is_norm=distance is _distance)


def _judge_unsteady_sizes(each: Comparison, ours: Any, runs: list[Any]) -> Comparison:
    """Sizes may follow from values, as the length of a speech model's output does."""
    if len({len(_leaves(result)) for result in (ours, *runs)}) > 1:
        return each
    for own, *others in zip(*map(_leaves, (ours, *runs)), strict=True):
        if (own.dtype, own.dim()) != (others[0].dtype, others[0].dim()) or not own.isfinite().all():
            return each
        sizes = zip(own.shape, *(other.shape for other in others), strict=False)
        if any(len(set(rest)) == 1 and size != rest[0] for size, *rest in sizes):
            return each
    problem = "rounding changes its size in ONNX Runtime too, so its values were not compared"
    return replace(each, problem=problem, is_chaotic=True)


def _leaves(result: Any) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else from_numpy(x) for x in pytree.tree_leaves(result)]


def _shapes(result: Any) -> list[torch.Size]:
    return [x.shape for x in _leaves(result)]


def _share_that_differs(labels: Tensor, truth: Tensor) -> float:
    return (labels != truth).sum().item() / max(len(truth), 1)


def flat(result: Any) -> Tensor:
    return torch.cat([x.cpu().double().flatten() for x in _leaves(result)])


def _distance(values: Tensor, truth: Tensor) -> float:
    is_same = (values == truth) | (values.isnan() & truth.isnan())
    errors = (values - truth).masked_fill(is_same, 0).nan_to_num(torch.inf)
    return (errors.norm() / truth[truth.isfinite()].norm().clamp(min=_LEAST_NORM)).item()
