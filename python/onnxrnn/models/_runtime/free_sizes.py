"""Keeps `torch.export` from ruling out sizes that a converted model takes.

PyTorch's operators choose strides and shortcuts by whether a size is 1 or a slice is whole, and an
exported program refuses every size at which one of those choices would differ.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These look at their operands' strides, to see whether a view would do.
_STRIDE_READERS = (Tensor.reshape, Tensor.flatten, torch.matmul, torch.nn.functional.linear)


def without_assumptions() -> Any:
    """PyTorch then takes the general way where it can, and lets a free size be 0 or 1."""
    from torch.fx.experimental import _config  # slow to import

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextmanager
def kept_free() -> Iterator[None]:
    with without_assumptions(), _PlainStrides():
        yield


class _PlainStrides(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _STRIDE_READERS:
            args = tuple(map(_plain, args))
        return function(*args, **kwargs or {})


def _plain(x: Any) -> Any:
    from torch._prims_common import is_contiguous_or_false

    is_free = isinstance(x, Tensor) and not all(type(size) is int for size in x.shape)
    if is_free and not is_contiguous_or_false(x):
        return x.clone(memory_format=torch.contiguous_format)
    return x
