"""Loads state dicts in which a layer is packed that `freeze` now leaves as it is.

Version 0.2.0 saved those. Files written by `torch.save` name the hook.
"""

import warnings
from typing import Any

import torch
from torch import nn

from ..._packed import storage_type_of
from ...nn._cells import pack_cell
from ...nn._frozen import pack_stack
from ...nn._sealed import Sealed, pack_feedforward
from .computed_weights import settle_weights


def pack_as_saved(
    reasons: dict[str, str],
    weights: torch.dtype,
    model: nn.Module,
    state: dict[str, Any],
    prefix: str,
    *others: Any,
) -> None:
    """A hook before loading. `reasons` tells, by a layer's name, why it was left."""
    layers = dict(model.named_modules())
    for name, reason in reasons.items():
        layer = layers.get(name)
        member = "packed_layers.0.packed" if isinstance(layer, nn.RNNBase) else "packed"
        key = f"{prefix}{name}.{member}" if name else prefix + member
        if layer is None or isinstance(layer, Sealed) or not storage_type_of(state.get(key)):
            continue
        place = f"'{name}'" if name else "the module"
        warnings.warn(
            f"the state dict holds {place} packed, so it now is, although {reason}. Compare the "
            "results, or freeze the original again.",
            stacklevel=2,
        )
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            _pack(layer, weights)


def _pack(layer: nn.Module, weights: torch.dtype) -> None:
    """As no part of a model, so that listing its parameters raises no more than it did then."""
    settle_weights(layer)
    if isinstance(layer, nn.RNNBase):
        pack_stack(layer, weights, False)
    elif isinstance(layer, nn.RNNCellBase):
        pack_cell(layer, weights, False)
    else:
        own = {name: x for name, x in vars(layer).items() if name == "empty"}
        pack_feedforward(layer, weights, False)
        vars(layer).update(own)
    for _, parameter in layer.named_parameters():
        parameter.requires_grad = False
