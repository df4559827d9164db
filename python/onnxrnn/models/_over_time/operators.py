"""Sees which operators a call runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Unplannable(Exception):
    """Says why the whole model stays a loop."""


class Step(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    results: list[Tensor]
    shapes: tuple[Any, Any]  # of the first argument and result, which a later step may change


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to import

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = getattr(args[0], "shape", None) if args else None
        result = op(*args, **kwargs or {})
        shapes = before, getattr(result, "shape", None)
        self.steps.append(Step(op, args, kwargs or {}, tensors_in(result), shapes))
        return result


def watched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[Step]]:
    with _Watcher() as watcher:
        return function(*args, **kwargs), watcher.steps


def reads_data(step: Step) -> bool:
    """Whether a number or a size follows from the elements of an argument."""
    if step.op is torch.ops.aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(step.args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        step.op.tags
    )
