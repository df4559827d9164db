"""Packs the convolutions and linear layers of `torch.nn`."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..._feedforward import Feedforward
from ...nn._accelerate import code_behind
from .computed_weights import settle_weights

_CLASSES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
# A packed layer lacks these, or is not of them.
_LOST = {"weight", "bias", "output_size", *(cls.__name__ for cls in _CLASSES)}


def pack_layers(model: nn.Module, weights: torch.dtype) -> None:
    """In place. A layer stays as it is if the code above it may do more than call it."""
    children_in_use = functools.cache(_names_beside_lost)
    kept = {
        id(layer)
        for owner in model.modules()
        for name, child in owner._modules.items()
        if child is not None and name in children_in_use(type(owner))
        for layer in child.modules()
    }
    for layer in list(model.modules()):
        if type_before_parametrizations(layer) in _CLASSES and id(layer) not in kept:
            settle_weights(layer)
            _pack(layer, weights)


def _names_beside_lost(owner: type) -> set[str]:
    names: set[str] = set()
    for code in code_behind(owner, "forward", set()):
        constants = [each for x in code.co_consts for each in (x if type(x) is tuple else [x])]
        names.update(code.co_names, (each for each in constants if isinstance(each, str)))
    return names if names & _LOST else set()


def _pack(layer: Any, weights: torch.dtype) -> None:
    is_plain = "forward" not in vars(layer) and layer._parameters.keys() == {"weight", "bias"}
    if not is_plain or layer._forward_hooks or layer._forward_pre_hooks:
        return
    if isinstance(layer, nn.Linear):
        read = Feedforward.read(layer.weight, layer.bias)
    elif layer.padding_mode != "zeros" or not layer.weight.is_contiguous():  # channels last
        return
    else:
        padding = layer._reversed_padding_repeated_twice
        settings = layer.stride, padding[-2::-2], layer.dilation, layer.groups
        extra = layer.output_padding if layer.transposed else None
        read = Feedforward.read(layer.weight, layer.bias, *settings, extra)
        if read and not layer.transposed:
            read.after = padding[::-2]
    if read and (packed := read.pack(weights, channels_last=False)):
        # Models ask their first parameter for the dtype and the device, so an empty one stays.
        layer._parameters = {"empty": nn.Parameter(read.bias.new_empty(0))}
        layer.__class__, layer.form = type(packed), packed.form
        layer.register_buffer("packed", packed.packed)
