"""Packs the convolutions and linear layers of `torch.nn`."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..._packed.feedforward import Feedforward
from ..._torch.modules import has_forward_hooks, own_parameters, padding_of
from ...nn._accelerate import code_behind
from .computed_weights import settle_weights

_CLASSES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_CLASS_NAMES = {cls.__name__ for cls in _CLASSES}
_LOST_MEMBERS = {"weight", "bias", "output_size"}
_WALKS = {"children", "modules", "named_children", "named_modules", "_modules", "apply"}


def pack_layers(model: nn.Module, weights: torch.dtype) -> None:
    """In place. A layer stays as it is if the code above it may do more than call it."""
    uses_of: Any = functools.cache(_uses_of)
    kept: set[Any] = set()
    for owner in model.modules():
        uses = uses_of(type(owner))
        is_walked = (
            isinstance(owner, nn.Sequential | nn.ModuleList | nn.ModuleDict) or uses & _WALKS
        )
        for name, child in owner._modules.items():
            if (
                child is not None
                and uses & (_CLASS_NAMES | _LOST_MEMBERS)
                and (is_walked or name in uses)
            ):
                kept.update(map(id, child.modules()))
    for layer in list(model.modules()):
        if type_before_parametrizations(layer) in _CLASSES and id(layer) not in kept:
            settle_weights(layer)
            _pack(layer, weights)


def _uses_of(owner: type) -> set[str]:
    """The names in a class's methods and in the functions that they call, but for its set-up."""
    own_classes = [cls for cls in owner.__mro__ if not cls.__module__.startswith("torch.")]
    for_setup: set[str] = set()
    list(code_behind(owner, "__init__", for_setup))
    methods = {name for cls in own_classes[:-1] for name in vars(cls)} - for_setup | {"forward"}
    seen = {"__init__"}
    pending = [code for name in methods for code in code_behind(owner, name, seen)]
    functions = {
        name: member.__code__
        for cls in own_classes
        for name, member in getattr(sys.modules.get(cls.__module__), "__dict__", {}).items()
        if inspect.isfunction(member) and not str(member.__module__).startswith("torch.")
    }
    names: set[str] = set()
    while pending:
        code = pending.pop()
        constants = [each for x in code.co_consts for each in (x if type(x) is tuple else [x])]
        names.update(code.co_names, (each for each in constants if isinstance(each, str)))
        pending += [functions.pop(name) for name in code.co_names if name in functions]
        pending += filter(inspect.iscode, constants)
    return names


def _pack(layer: Any, weights: torch.dtype) -> None:
    is_plain = "forward" not in vars(layer) and own_parameters(layer).keys() == {"weight", "bias"}
    if not is_plain or has_forward_hooks(layer):
        return
    if isinstance(layer, nn.Linear):
        read = Feedforward.read(layer.weight, layer.bias)
    elif layer.padding_mode != "zeros" or not layer.weight.is_contiguous():  # channels last
        return
    else:
        before, after = padding_of(layer)
        settings = layer.stride, before, layer.dilation, layer.groups
        extra = layer.output_padding if layer.transposed else None
        read = Feedforward.read(layer.weight, layer.bias, *settings, extra)
        if read and not layer.transposed:
            read.after = after
    if read and (packed := read.pack(weights, channels_last=False)):
        # Models ask their first parameter for the dtype and the device, so an empty one stays.
        del layer.weight, layer.bias
        layer.empty = nn.Parameter(read.bias.new_empty(0))
        layer.__class__, layer.form = type(packed), packed.form
        layer.register_buffer("packed", packed.packed)
