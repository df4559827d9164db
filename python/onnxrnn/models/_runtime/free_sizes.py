"""Keeps `torch.export` from ruling out sizes that a converted model takes.

PyTorch's operators choose strides and shortcuts by whether a size is 1 or a slice is whole, and an
exported program refuses every size at which one of those choices would differ.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._process.quiet import is_quiet
from ..._torch.capture import is_branch_on_data, is_surely_contiguous, without_assumptions

is_within_call = ContextVar("is_within_call", default=False)

# These look at their operands' strides, to see whether a view would do.
_STRIDE_READERS = (Tensor.reshape, Tensor.flatten, torch.matmul, torch.nn.functional.linear)


@contextmanager
def kept_free() -> Iterator[None]:
    """For the length of a converted module's call."""
    with without_assumptions(), _PlainStrides():
        token = is_within_call.set(True)
        try:
            yield
        except RuntimeError as error:
            if is_quiet() and is_branch_on_data(error):  # for which torch would print the graph
                raise ValueError("a branch follows from data") from error
            raise
        finally:
            is_within_call.reset(token)


class _PlainStrides(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _STRIDE_READERS:
            args = tuple(map(_plain, args))
        return function(*args, **kwargs or {})


def _plain(x: Any) -> Any:
    is_free = isinstance(x, Tensor) and not all(type(size) is int for size in x.shape)
    if is_free and not is_surely_contiguous(x):
        return x.clone(memory_format=torch.contiguous_format)
    return x
