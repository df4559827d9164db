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
    pairs = list(zip(node.then_branch(operands), node.else_branch(operands), strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        agreed(condition, f"the condition of {node.label}, whose results differ in shape,")
    return [torch.where(condition.reshape([]), a, b) for a, b in pairs]
