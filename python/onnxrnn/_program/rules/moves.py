"""Operators that only move elements. Run on places in place of values, each gives its result's."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..values import Value
from .registry import RULES, lowers

_MOVES = [
    *("cat", "stack", "repeat", "flip", "roll", "tril", "triu", "diag_embed", "im2col"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "slice_backward", "select_backward"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2)
    ),
]


def as_numbers(lowering: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The places in float64, which holds them exactly and which every operator takes."""
    return torch.from_numpy(lowering.cast(x, dtype).places.astype(np.float64))


def as_places(numbers: Tensor) -> np.ndarray:
    return numbers.numpy().astype(np.int64)


def _move(name: str, lowering: Any, out: Tensor, *args: Any, **kwargs: Any) -> Any:
    def read(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [read(each) for each in x]
        return as_numbers(lowering, x, out.dtype) if isinstance(x, Tensor) else x

    return as_places(getattr(torch.ops.aten, name)(*read(args), **kwargs))


for _name in _MOVES:
    RULES[_name] = functools.partial(_move, _name)


@lowers("clone", "_to_copy", "lift_fresh_copy")
def clone(lowering: Any, out: Tensor, x: Tensor) -> Value:
    return lowering.cast(x, out.dtype)


@lowers("copy", "fill")
def copy(lowering: Any, out: Tensor, _: Tensor, source: Any, non_blocking: bool = False) -> Value:
    return lowering.cast(
        source if isinstance(source, Tensor) else out.new_full([], source), out.dtype
    )


@lowers("zero")
def zero(lowering: Any, out: Tensor, _: Tensor) -> Value:
    return lowering.value(out.new_zeros([]))


@lowers("constant_pad_nd")
def pad(lowering: Any, out: Tensor, x: Tensor, sizes: list[int], value: float = 0) -> np.ndarray:
    filling = lowering.places(out.new_full([], value)).item()
    return as_places(torch.constant_pad_nd(as_numbers(lowering, x, out.dtype), sizes, filling))
