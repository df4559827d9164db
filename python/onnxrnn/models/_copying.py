"""Deep copies of users' modules."""

from typing import Any

from torch import Tensor, nn

from .._torch.modules import cached_weights, compiled_call_of


def memo_for(module: nn.Module) -> dict[int, Any]:
    """For `copy.deepcopy`, which refuses a computed tensor, such as a pruned weight."""
    # A recurrent layer's copy would keep what `compile` made, which calls the original.
    compiled = {id(compiled_call_of(each)): None for each in module.modules()}
    return compiled | {
        id(value): value.detach().clone()
        for each in module.modules()
        for value in [
            *vars(each).values(),
            *each.buffers(recurse=False),
            *cached_weights(each),
        ]
        if isinstance(value, Tensor) and not value.is_leaf
    }
