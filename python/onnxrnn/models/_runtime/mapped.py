"""Conditions and sizes that are read from data under `torch.vmap`."""

from typing import Any

import torch
from torch import Tensor

from ..._torch.capture import is_compiling
from ..._torch.transforms import is_batched, is_transformed, level_of, mapped_axis, unwrapped


def is_mapped(x: Any) -> bool:
    if not isinstance(x, Tensor) or is_compiling():
        return False
    while is_transformed(x):  # torch.func.grad wraps it too
        if is_batched(x):
            return True
        x = unwrapped(x)
    return False


def _streams(x: Tensor) -> tuple[Tensor, list[int]]:
    """The values in all streams, with an axis in front for each vmap, and the levels of those."""
    maps: list[tuple[int, int]] = []
    while is_transformed(x):
        if is_batched(x):
            maps.insert(0, (level_of(x), mapped_axis(x)))
        x = unwrapped(x)
    for moved, (_, axis) in enumerate(maps):
        x = x.movedim(moved + axis, moved)
    return x.detach(), [level for level, _ in maps]


def has_no_streams(x: Tensor) -> bool:
    return is_mapped(x) and _streams(x)[0].numel() == 0 < x.numel()


def common(x: Tensor) -> Tensor | None:
    """The value that all streams have, if they agree."""
    if not is_mapped(x):
        return x
    streams, levels = _streams(x)
    first = streams[(0,) * len(levels)]
    return first if (streams == first).all() else None


def agreed(x: Tensor, what: str) -> Tensor:
    if (value := common(x)) is None:
        raise RuntimeError(f"under torch.vmap, {what} must be the same for all streams")
    return value


def choose_for_each(node: Any, condition: Tensor, operands: list[Tensor]) -> list[Tensor]:
    if (value := common(condition)) is not None:
        return node.forward(bool(value), operands)
    holds = condition.reshape([])
    results = (
        branch(_fit_for_branch(operands, takes))
        for branch, takes in ((node.then_branch, holds), (node.else_branch, ~holds))
    )
    pairs = list(zip(*results, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        agreed(condition, f"the condition of {node.label}, whose results differ in shape,")
    return [torch.where(holds, a, b) for a, b in pairs]


def _fit_for_branch(operands: list[Tensor], takes: Tensor) -> list[Tensor]:
    """The other streams borrow from one that takes it. Their own values might raise there, or
    make gradients NaN."""
    takers, levels = _streams(takes)
    lender = dict(zip(levels, map(int, takers.nonzero()[0]), strict=True))

    def fit(x: Tensor) -> Tensor:
        streams, levels = _streams(x)
        return torch.where(takes, x, streams[tuple(lender.get(level, 0) for level in levels)])

    return [fit(x) if is_mapped(x) else x for x in operands]
