"""Swaps the layers into an existing model."""

import dis
import inspect
import types
import warnings
import weakref
from collections.abc import Iterator, MutableMapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from onnxrnn._torch.modules import own_parameters, weight_names
from onnxrnn._torch.scripting import is_scripted
from onnxrnn.nn._cells import WEIGHTS, GRUCell, LSTMCell, RNNCell
from onnxrnn.nn._layers import GRU, LSTM, RNN
from onnxrnn.nn._tools import Replacement

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS: dict[type, type] = {
    getattr(torch.nn, new.__name__): new for new in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}
# For `restore`. Not an attribute, which a pickle would have to name.
_SUBCLASSES: MutableMapping[torch.nn.Module, type] = weakref.WeakKeyDictionary()
_NAMES = {original.__name__ for original in _REPLACEMENTS}
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def accelerate(model: Model) -> Model:
    """Turn every `torch.nn.LSTM`, `GRU`, `RNN` and cell in `model` into `onnxrnn.nn`'s, in place.

    Each layer stays the same object and only changes class, so its Parameters, hooks, training
    flag and every reference to it are kept. A layer that might then behave differently is left as
    it is, with a warning that says why.

    Args:
        model: Any module. It may itself be a recurrent layer.

    Returns:
        `model`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, layer in model.named_modules():
        if not is_recurrent(layer) or isinstance(layer, Replacement):
            continue
        obstacle = _obstacle_in(layer) or _obstacle_around(layer, model)
        if obstacle:
            place = f"'{name}'" if name else "the model"
            warnings.warn(f"onnxrnn.accelerate left {place} as it is: {obstacle}", stacklevel=2)
        else:
            _SUBCLASSES[layer] = parametrize.type_before_parametrizations(layer)
            _change_class(layer, _REPLACEMENTS[_original_class(layer)])  # type: ignore[index]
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
        if own in originals:
            _change_class(layer, _SUBCLASSES.pop(layer, originals[own]))
        elif isinstance(layer, Replacement):
            place = f"'{name}'" if name else "the model"
            warnings.warn(f"onnxrnn.restore left {place}, a {own.__name__}, as it is", stacklevel=2)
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


def obstacle_to_packing(layer: torch.nn.Module, model: torch.nn.Module) -> str | None:
    """Why the model might change: a packed layer is no `RNNBase`, and has no weights to use."""
    if obstacle := _obstacle_in(layer) or _obstacle_around(layer, model, "RNNBase", "RNNCellBase"):
        return obstacle
    weights = set(chain(*weight_names(layer)) if isinstance(layer, torch.nn.RNNBase) else WEIGHTS)
    if assigned := weights - own_parameters(layer).keys():
        return f"its {min(assigned)} is set from outside"
    for code in _code_above(layer, model):
        if used := weights.intersection(code.co_names):
            return f"{code.co_qualname} seems to use its {min(used)}"
    return None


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
    return [cls for cls in own.__mro__ if cls not in inherited]


def _obstacle_in(layer: torch.nn.Module) -> str | None:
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


def _obstacle_around(layer: torch.nn.Module, model: torch.nn.Module, *bases: str) -> str | None:
    """Finds a `forward` above the layer that asks for its class, and would get another answer."""
    lost = {cls.__name__ for cls in (*_added_classes(layer), _original_class(layer)) if cls}
    for code in _code_above(layer, model):
        if (names := lost.union(bases).intersection(code.co_names)) and _tests_a_class(code):
            return (
                f"{code.co_qualname} seems to test for the class {min(names)}, which the layer "
                "would no longer be; test its `mode` instead"
            )
    return None


def _code_above(layer: torch.nn.Module, model: torch.nn.Module) -> Iterator[types.CodeType]:
    for owner in model.modules():
        if owner is not layer and layer in owner.modules():
            yield from code_behind(type(owner), "forward", set())


def _tests_a_class(code: types.CodeType) -> bool:
    return bool({"isinstance", "type", "__class__"} & set(code.co_names)) or any(
        instruction.opname == "MATCH_CLASS" for instruction in dis.get_instructions(code)
    )


def code_behind(cls: type, method: str, seen: set[str]) -> Iterator[types.CodeType]:
    """The code of a method, of what is nested in it, and of the other methods that it names."""
    seen.add(method)
    members = [vars(base).get(method) for base in cls.__mro__ if base is not torch.nn.Module]
    functions = [member.fget if isinstance(member, property) else member for member in members]
    functions = [each.__func__ if isinstance(each, classmethod) else each for each in functions]
    unwrapped = [inspect.unwrap(function) for function in functions if callable(function)]
    pending = [function.__code__ for function in unwrapped if inspect.isfunction(function)]
    while pending:
        code = pending.pop()
        yield code
        pending += filter(inspect.iscode, code.co_consts)
        for name in code.co_names:
            if name not in seen:
                yield from code_behind(cls, name, seen)


def _change_class(layer: torch.nn.Module, replacement: type) -> None:
    if parametrize.is_parametrized(layer):
        # The weights are properties of a class that torch made for this one module.
        replacement = type(type(layer).__name__, (replacement,), dict(vars(type(layer))))
    layer.__class__ = replacement
