"""What `torch.vmap` and its relatives hide. Control flow needs to see all streams at once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _functorch

is_batched = _functorch.is_batchedtensor
is_transformed = _functorch.is_functorch_wrapped_tensor
unwrapped = _functorch.get_unwrapped
mapped_axis = _functorch.maybe_get_bdim
are_active = torch._C._are_functorch_transforms_active
level_of = _functorch.maybe_get_level  # which of several nested transforms wraps a tensor


def may_need_derivatives(x: Tensor) -> bool:
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return (x.requires_grad and torch.is_grad_enabled()) or is_transformed(x) or has_tangents


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether no transform is under way, not even the older vmap of `is_grads_batched`."""
    return not (
        are_active()
        or torch.autograd.forward_ad._current_level >= 0
        or any(map(_functorch.is_legacy_batchedtensor, tensors))
    )
