"""Turns the weights that pruning, norms and parametrizations compute into plain Parameters."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ..._torch.modules import own_parameters, remove_state_dict_hooks, take_weight_hooks

_SOURCES = ("_orig", "_mask", "_g", "_u", "_v")


def settle_weights(module: Any) -> None:
    """In a copy. torch's own removers would change what it shares: a class, or a tied weight."""
    values = {}
    if parametrize.is_parametrized(module):
        values = {name: getattr(module, name) for name in module.parametrizations}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
    for name, hook in take_weight_hooks(module):
        hook(module, ())
        values[name] = vars(module).pop(name)
        for source in filter(lambda x: hasattr(module, x), [name + x for x in _SOURCES]):
            delattr(module, source)
    for name, value in values.items():
        own_parameters(module)[name] = nn.Parameter(value.detach())
    if values:  # they rename the keys that are now gone
        remove_state_dict_hooks(module)
