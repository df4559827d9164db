"""`freeze`: an inference copy of a module, on packed weights."""

import copy
import warnings
from typing import Any

import torch
from torch import fx, nn

from ..._packed import check_storage_type
from ...nn._accelerate import is_recurrent, obstacle_to_replacing
from ...nn._frozen import frozen_stack
from .._copying import memo_for
from .graphs import pack_graph


def freeze(module: nn.Module, *, weights: torch.dtype = torch.float32) -> Any:
    """Make an inference copy of a module, whose recurrent layers run on packed weights.

    Args:
        module: A float32 module on the CPU: one from `convert`, or any with recurrent layers of
            `torch.nn` or `onnxrnn.nn`. It is not changed. A layer that might behave differently
            once packed is copied as it is, with a warning that says why.
        weights: How the recurrent weights are stored: float32, float16 or bfloat16. Inputs, sums,
            states and results are float32 in any case.

    Returns:
        The copy, in eval mode and without gradients.

    Raises:
        TypeError, ValueError: An argument, or a layer's dtype or device, is wrong.
    """
    if not isinstance(module, nn.Module) or type(module).__module__.startswith("torch.jit"):
        raise TypeError(
            f"module must be a torch.nn.Module that is not scripted, got {type(module).__name__}"
        )
    check_storage_type(weights)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        memo = memo_for(module)
        for name, layer in module.named_modules():
            if not is_recurrent(layer):
                continue
            if obstacle := obstacle_to_replacing(layer, module):
                place = f"'{name}'" if name else "the module"
                warnings.warn(f"onnxrnn.freeze did not pack {place}: {obstacle}", stacklevel=2)
            else:
                frozen_stack(layer, weights, memo)
        result = copy.deepcopy(module, memo)
        for each in list(result.modules()):
            if isinstance(each, fx.GraphModule):
                pack_graph(each, weights)
    for parameter in result.parameters():
        parameter.requires_grad, parameter.grad = False, None
    return result.eval()
