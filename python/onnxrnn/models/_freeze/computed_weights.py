"""Turns the weights that pruning, norms and parametrizations compute into plain Parameters."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_SOURCES = ("_orig", "_mask", "_g", "_u", "_v")


def settle_weights(module: Any) -> None:
    """In a copy. torch's own removers would change what it shares: a class, or a tied weight."""
    values = {}
    if parametrize.is_parametrized(module):
        values = {name: getattr(module, name) for name in module.parametrizations}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, prune.BasePruningMethod | SpectralNorm | WeightNorm):
            hook(module, ())
            name = hook._tensor_name if isinstance(hook, prune.BasePruningMethod) else hook.name
            values[name] = vars(module).pop(name)
            del module._forward_pre_hooks[key]
            for source in filter(lambda x: hasattr(module, x), [name + x for x in _SOURCES]):
                delattr(module, source)
    for name, value in values.items():
        module._parameters[name] = nn.Parameter(value.detach())
    if values:  # they rename the keys that are now gone
        module._state_dict_hooks.clear()
        module._load_state_dict_pre_hooks.clear()
