"""Changes a layer's class, so that it stays an instance of the class that it had.

Files written by `torch.save` name `blank_layer`.
"""

import functools
import operator
import warnings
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
        classes = [_Local(x) if _is_local(x) else x for x in _plain_classes(type(layer))]
        return blank_layer, (_PICKLE_VERSION, *classes), state

    members = {"_parts": (front, own), "__init__": own.__init__, "__reduce__": __reduce__}
    return type(own.__name__, (front, own), members | {"__module__": front.__module__})


def _plain_classes(cls: type) -> list[type]:
    """From the front to the back. A layer may have been accelerated, and then frozen."""
    return [parts[0], *_plain_classes(parts[1])] if (parts := parts_of(cls)) else [cls]


def _is_local(cls: type) -> bool:
    return "<locals>" in cls.__qualname__


class _Local:
    """A class that a copy keeps, but that no pickle can name. It has only an `__init__` to lose."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __deepcopy__(self, memo: Any) -> type:
        return self.cls

    def __reduce__(self) -> tuple[Any, ...]:
        base = next(x for x in self.cls.__mro__ if issubclass(x, nn.Module) and not _is_local(x))
        warnings.warn(
            f"{self.cls.__qualname__} is local, so its layer is saved as a {base.__name__}",
            stacklevel=2,
        )
        return operator.getitem, ([base], 0)


def blank_layer(version: int, *classes: Any) -> nn.Module:
    if version > _PICKLE_VERSION:
        raise RuntimeError(
            f"the layer was saved in format {version}, and this onnxrnn reads up to "
            f"{_PICKLE_VERSION}: upgrade it"
        )
    classes = tuple(x.cls if isinstance(x, _Local) else x for x in classes)  # from copy.copy
    layer = nn.Module()
    set_class(layer, functools.reduce(lambda own, front: _combined(front, own), classes[::-1]))
    return layer
