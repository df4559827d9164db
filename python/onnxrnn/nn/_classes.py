"""Changes a layer's class, so that it stays an instance of the class that it had.

Files written by `torch.save` name `blank_layer`.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from onnxrnn._torch.capture import let_dynamo_trace_recurrent_layers

_PICKLE_VERSION = 1


def put_in_front(layer: nn.Module, front: type) -> None:
    """The layer gets the methods of `front`, and keeps the rest."""
    own: Any = parametrize.type_before_parametrizations(layer)
    set_class(layer, front if issubclass(front, own) else _combined(front, own))


def parts_of(cls: type) -> tuple[type, type] | None:
    """The class in front and the layer's own, if `put_in_front` has made this one of them."""
    return vars(cls).get("_parts")


def set_class(layer: nn.Module, cls: type) -> None:
    if issubclass(cls, nn.RNNBase):
        let_dynamo_trace_recurrent_layers()
    if parametrize.is_parametrized(layer):
        # The weights are properties of a class that torch made for this one module.
        cls = type(type(layer).__name__, (cls,), dict(vars(type(layer))))
    layer.__class__ = cls


@functools.cache
def _combined(front: type, own: Any) -> type:
    def __reduce__(layer: nn.Module) -> tuple[Any, ...]:
        state = layer.__getstate__()  # with which torch refuses a parametrized module
        return blank_layer, (_PICKLE_VERSION, *_plain_classes(type(layer))), state

    members = {"_parts": (front, own), "__init__": own.__init__, "__reduce__": __reduce__}
    return type(own.__name__, (front, own), members | {"__module__": front.__module__})


def _plain_classes(cls: type) -> list[type]:
    """From the front to the back. A layer may have been accelerated, and then frozen."""
    return [parts[0], *_plain_classes(parts[1])] if (parts := parts_of(cls)) else [cls]


def blank_layer(version: int, *classes: type) -> nn.Module:
    if version > _PICKLE_VERSION:
        raise RuntimeError(
            f"the layer was saved in format {version}, and this onnxrnn reads up to "
            f"{_PICKLE_VERSION}: upgrade it"
        )
    layer = nn.Module()
    set_class(layer, functools.reduce(lambda own, front: _combined(front, own), classes[::-1]))
    return layer
