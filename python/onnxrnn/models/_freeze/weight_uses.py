"""Finds the layers whose weights a model seems to use, so that `freeze` can leave them unpacked.

This is a courtesy, on which no result depends: a packed layer raises if a use was missed.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType

from torch import nn

from ...nn._sealed import Sealed

_MEMBERS = {"weight", "bias", "output_size"}  # of a convolution or linear layer, and its call
_WALKS = {"children", "modules", "named_children", "named_modules", "_modules", "apply"}


def use_of_recurrent_weights(layer: nn.Module, names: set[str], model: nn.Module) -> str | None:
    for owner in model.modules():
        if owner is not layer and layer in owner.modules():
            for code in _code_behind(type(owner), "forward", set()):
                if used := names.intersection(code.co_names):
                    return f"{code.co_qualname} seems to use its {min(used)}"
    return None


def layers_with_used_weights(model: nn.Module) -> set[nn.Module]:
    """Of convolutions and linear layers."""
    names_in = functools.cache(_names_in)
    found: set[nn.Module] = set()
    for owner in (each for each in model.modules() if not isinstance(each, Sealed)):
        names = names_in(type(owner))  # type: ignore[arg-type]
        is_container = isinstance(owner, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        for name, child in owner._modules.items() if names & _MEMBERS else ():
            if child is not None and (is_container or names & _WALKS or name in names):
                found.update(child.modules())
    return found


def _names_in(owner: type) -> set[str]:
    """The names in a class's methods and in the functions that they call, but for its set-up."""
    own_classes = [cls for cls in owner.__mro__ if not cls.__module__.startswith("torch.")]
    for_setup: set[str] = set()
    list(_code_behind(owner, "__init__", for_setup))
    methods = {name for cls in own_classes[:-1] for name in vars(cls)} - for_setup | {"forward"}
    seen = {"__init__"}
    pending = [code for name in methods for code in _code_behind(owner, name, seen)]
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


def _code_behind(cls: type, method: str, seen: set[str]) -> Iterator[CodeType]:
    """The code of a method, of what is nested in it, and of the other methods that it names."""
    seen.add(method)
    members = [vars(base).get(method) for base in cls.__mro__ if base is not nn.Module]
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
                yield from _code_behind(cls, name, seen)
