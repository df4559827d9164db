"""Deep copies of users' modules."""

from typing import Any

from torch import Tensor, nn


def memo_for(module: nn.Module) -> dict[int, Any]:
    """For `copy.deepcopy`, which refuses a computed tensor, such as a pruned weight."""
    return {
        id(value): value.detach().clone()
        for each in module.modules()
        for value in [*vars(each).values(), *each.buffers(recurse=False)]
        if isinstance(value, Tensor) and not value.is_leaf
    }
