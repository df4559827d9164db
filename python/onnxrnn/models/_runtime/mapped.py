"""Conditions and sizes that are read from data under `torch.vmap`."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch


def is_mapped(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and not torch.compiler.is_compiling()
        and _functorch.is_batchedtensor(x)
    )


def common(x: Tensor) -> Tensor | None:
    """The value that all streams have, if they agree."""
    if not is_mapped(x):
        return x
    streams = common(_functorch.get_unwrapped(x))
    if streams is None:
        return None
    axis = _functorch.maybe_get_bdim(x)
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
    level, takers = _functorch.maybe_get_level(takes), _functorch.get_unwrapped(takes)
    if not is_mapped(x) or _functorch.maybe_get_level(x) != level or is_mapped(takers):
        return x
    streams = _functorch.get_unwrapped(x).detach()
    return torch.where(
        takes, x, streams.select(_functorch.maybe_get_bdim(x), int(takers.int().argmax()))
    )
