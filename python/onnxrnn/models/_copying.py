"""Deep copies of users' modules."""

from typing import Any

from torch import Tensor, nn


def memo_for(module: nn.Module) -> dict[int, Any]:
    """For `copy.deepcopy`, which refuses a computed tensor, such as a pruned weight."""
    # A recurrent layer's copy would keep what `compile` made, which calls the original.
    compiled = {id(each._compiled_call_impl): None for each in module.modules()}
    return compiled | {
        id(value): value.detach().clone()
        for each in module.modules()
        for value in [
            *vars(each).values(),
            *each.buffers(recurse=False),
            *vars(each).get("_flat_weights", ()),
        ]
        if isinstance(value, Tensor) and not value.is_leaf
    }
