"""`scan` in a graph that torch captures whole: torch's own scan, which keeps the length free."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._torch.capture import SCAN_HAS_GRADIENTS, higher_order_scan
from .plain import Step
from .trees import filled, in_order_of, leaves_of, pair_from, sequences_in


def captured_scan(step: Step, xs: Any, state: Any, reverse: bool) -> tuple[Any, Any]:
    sequences, first = sequences_in(xs), leaves_of(state, "state")
    if torch.is_grad_enabled() and not SCAN_HAS_GRADIENTS:
        problem = "Before version 2.15, torch can compute wrong gradients for a captured scan"
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError(f"{problem}: compile without fullgraph, or call under no_grad.")
        warnings.warn(f"{problem}: do not train a program from torch.export.", stacklevel=3)

    def advance(carried: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Any]:
        item = filled(xs, "xs", dict(zip(sequences, x, strict=True)))
        y, new = pair_from(step(item, filled(state, "state", dict(zip(first, carried)))))  # noqa: B905
        states = list(in_order_of(first, leaves_of(new, "state"), "state").values())
        copies = {path: _copy(each) for path, each in leaves_of(y, "y").items()}
        return [_copy(each) for each in states or carried], filled(y, "y", copies) if copies else []

    start = [_copy(each) for each in first.values()] or [torch.zeros(())]  # it must have a state
    last, ys = higher_order_scan(advance, start, [_copy(x) for x in sequences.values()], reverse)
    ys = ys if leaves_of(ys, "y") else None
    return ys, filled(state, "state", dict(zip(first, last)))  # noqa: B905


def _copy(x: Tensor) -> Tensor:
    """torch's scan admits no aliases among its tensors, and wants a state to keep its strides."""
    return x.clone(memory_format=torch.contiguous_format)
