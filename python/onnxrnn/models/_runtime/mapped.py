"""Conditions and sizes that are read from data under `torch.vmap`."""

from typing import Any

import torch
from torch import Tensor

from ..._torch.capture import is_compiling
from ..._torch.transforms import is_batched, level_of, mapped_axis, unwrapped


def is_mapped(x: Any) -> bool:
    return isinstance(x, Tensor) and not is_compiling() and is_batched(x)


def common(x: Tensor) -> Tensor | None:
    """The value that all streams have, if they agree."""
    if not is_mapped(x):
        return x
    streams = common(unwrapped(x))
    if streams is None:
        return None
    axis = mapped_axis(x)
    first = streams.narrow(axis, 0, 1)
    return first.squeeze(axis) if (streams == first).all() else None


def agreed(x: Tensor, what: str) -> Tensor:
    if (value := common(x)) is None:
        raise RuntimeError(f"under torch.vmap, {what} must be the same for all streams")
    return value


def choose_for_each(node: Any, condition: Tensor, operands: list[Tensor]) -> list[Tensor]:
    if (value := common(condition)) is not None:
        return node.forward(bool(value), operands)
    holds = condition.reshape([])
    results = (
        branch([_fit_for_branch(x, takes) for x in operands])
        for branch, takes in ((node.then_branch, holds), (node.else_branch, ~holds))
    )
    pairs = list(zip(*results, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        agreed(condition, f"the condition of {node.label}, whose results differ in shape,")
    return [torch.where(holds, a, b) for a, b in pairs]


def _fit_for_branch(x: Tensor, takes: Tensor) -> Tensor:
    """The other streams borrow from one that takes it. Their own values might raise there, or
    make gradients NaN."""
    level, takers = level_of(takes), unwrapped(takes)
    if not is_mapped(x) or level_of(x) != level or is_mapped(takers):
        return x
    streams = unwrapped(x).detach()
    return torch.where(takes, x, streams.select(mapped_axis(x), int(takers.int().argmax())))
