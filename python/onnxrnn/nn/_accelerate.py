"""Swaps the layers into an existing model."""

import warnings
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from onnxrnn._torch.scripting import is_scripted
from onnxrnn.nn._cells import GRUCell, LSTMCell, RNNCell
from onnxrnn.nn._classes import parts_of, put_in_front, set_class
from onnxrnn.nn._hints import questions_about
from onnxrnn.nn._layers import GRU, LSTM, RNN
from onnxrnn.nn._tools import Replacement

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS: dict[type, type] = {
    getattr(torch.nn, new.__name__): new for new in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}
_NAMES = {original.__name__ for original in _REPLACEMENTS}
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def accelerate(model: Model) -> Model:
    """Turn every `torch.nn.LSTM`, `GRU`, `RNN` and cell in `model` into `onnxrnn.nn`'s, in place.

    Each layer stays the same object, and an instance of the class that it had. So its Parameters,
    hooks, training flag and every reference to it are kept. A layer that might behave differently
    is left as it is, with a warning that says why. A model with no such layer gets a warning too.

    Args:
        model: Any module. It may itself be a recurrent layer.

    Returns:
        `model`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = {name: layer for name, layer in model.named_modules() if is_recurrent(layer)}
    if not layers:
        warnings.warn(
            f"onnxrnn.accelerate changed nothing: this {type(model).__name__} holds no LSTM, GRU "
            "or RNN of torch.nn, and no cell of one",
            stacklevel=2,
        )
    layers = {name: layer for name, layer in layers.items() if not isinstance(layer, Replacement)}
    asked, doubts = questions_about(model, packs=False)
    for name, layer in layers.items():
        if obstacle := obstacle_in(layer) or asked.get(layer):
            place = f"'{name}'" if name else "the model"
            warnings.warn(f"onnxrnn.accelerate left {place} as it is: {obstacle}", stacklevel=2)
        else:
            put_in_front(layer, _REPLACEMENTS[_original_class(layer)])  # type: ignore[index]
    if any(isinstance(layer, Replacement) for layer in layers.values()):
        for doubt in sorted(doubts):
            warnings.warn(
                f"{doubt}, and onnxrnn.accelerate has changed those of the recurrent layers. "
                "Compare the results.",
                stacklevel=2,
            )
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`: turn `onnxrnn.nn`'s layers and cells into `torch.nn`'s, in place.

    Args:
        model: Any module. A layer of your own subclass of ours is left, with a warning.

    Returns:
        `model`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    originals = {new: old for old, new in _REPLACEMENTS.items()}
    for name, layer in model.named_modules():
        own = parametrize.type_before_parametrizations(layer)
        front, original = parts_of(own) or (own, originals.get(own))
        if front in originals:
            set_class(layer, original)  # type: ignore[arg-type]
        elif isinstance(layer, Replacement):
            place = f"'{name}'" if name else "the model"
            warnings.warn(
                f"onnxrnn.restore left {place}, a {front.__name__}, as it is", stacklevel=2
            )
    return model


def register_with_opacus(validators: Any) -> None:
    """Opacus needs its own layers in place of torch.nn's, and would not know that ours are such."""

    def validate(layer: torch.nn.Module) -> list[Exception]:
        remedy = "call onnxrnn.restore on the model, then ModuleValidator.fix"
        if isinstance(layer, torch.nn.RNNCellBase):
            remedy = "use one of its own, such as opacus.layers.dp_rnn.DPLSTMCell"
        return [
            NotImplementedError(f"Opacus cannot train onnxrnn's {type(layer).__name__}: {remedy}")
        ]

    validators.register_module_validator(list(_REPLACEMENTS.values()))(validate)


def is_recurrent(module: torch.nn.Module) -> bool:
    return (
        isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase)
        or _is_scripted(module)
        or _is_quantized(module)
    )


def _is_scripted(module: torch.nn.Module) -> bool:
    return is_scripted(module) and module.original_name in _NAMES


def _is_quantized(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.ao") and type(module).__name__ in _NAMES


def _original_class(layer: torch.nn.Module) -> type | None:
    known = (*_REPLACEMENTS.values(), *_REPLACEMENTS)
    return next((original for original in known if isinstance(layer, original)), None)


def _added_classes(layer: torch.nn.Module) -> list[type]:
    """The layer's classes that are the user's own."""
    own = parametrize.type_before_parametrizations(layer)
    inherited = (_original_class(layer) or torch.nn.RNNBase).__mro__
    return [cls for cls in own.__mro__ if cls not in inherited and not parts_of(cls)]


def obstacle_in(layer: torch.nn.Module) -> str | None:
    """Why our operators might not do what the layer does."""
    if _is_scripted(layer):
        return "it is TorchScript; accelerate the model before scripting or tracing it"
    if _is_quantized(layer):
        return "it is quantized"
    if _original_class(layer) is None:
        return f"{type(layer).__name__} is not an LSTM, GRU or RNN, or a cell of one"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    for cls in _added_classes(layer):
        for name, member in vars(cls).items():
            if name != "__init__" and (callable(member) or not name.startswith("__")):
                return f"its class {cls.__name__} has its own {name}"
    for name, parameter in layer.named_parameters():
        if type(parameter) is not torch.nn.Parameter:
            return f"its {name} is a {type(parameter).__name__}, not a plain Parameter"
        if parameter.dtype not in _DTYPES:
            return f"its {name} has dtype {parameter.dtype}"
    return None
