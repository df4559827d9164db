"""Finds the layers that a model's code seems to look into, so that they can be left as they are.

These are hints, and no proof. A packed layer raises if a use of a weight was missed. But no layer
can notice a test for its exact type, or that the parameters of a module above it are listed.
"""

import dis
import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from onnxrnn.nn._sealed import Sealed

_MEMBERS = {"weight", "bias", "output_size"}  # of a convolution or linear layer, and its call
_WALKS = {"children", "modules", "named_children", "named_modules", "_modules", "apply"}
_FEEDFORWARD = {"Linear", "Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"}
_LIBRARIES = ("torch.", "onnxrnn.")

# These are looked for in `_lines_of`.
_EXACT_TYPE = re.compile(r" type\b|\.__class__\b")
_PARAMETERS = re.compile(r"\.(named_)?parameters\b")
_OWN_PARAMETERS = re.compile(r"\$self(?:\.(\w+)[\w.]*)?\.(named_)?parameters\b")
_NO_LAYER = re.compile(r"\b(format|__name__|tuple|list|dict|str|int|float|Tensor)\b")
_TORCH_CLASS = re.compile(rf"[ .]({'|'.join(x for x in dir(nn) if x[0].isupper())})\b")


def questions_about(model: nn.Module, packs: bool) -> tuple[dict[nn.Module, str], set[str]]:
    """Where the model asks what a new class, or with `packs` the loss of parameters, would change.

    Returns the layers that it seems to ask about, with the reasons, and the questions that may be
    about anything. Those keep no layer: a saved state dict fits only if the same ones are packed.
    """
    asked: dict[nn.Module, str] = {}
    doubts: set[str] = set()
    questions_in = functools.cache(_questions_in)
    for owner in model.modules():
        for reason, classes, names in questions_in(type(owner), packs):  # type: ignore[arg-type]
            layers = list(_named_layers(owner, names))
            if classes is None and layers:
                doubts.add(reason)
            for layer in layers if classes else ():
                if classes.intersection(cls.__name__ for cls in type(layer).__mro__):
                    asked[layer] = reason
    return asked, doubts


def _questions_in(owner: type, packs: bool) -> list[tuple[str, Any, set[str]]]:
    """Each with the names of the classes that it is about, if known, and of the members."""
    called = list(_with_helpers(owner, {"forward"}, _LIBRARIES))
    every = list(_with_helpers(owner, _methods_of(owner), _LIBRARIES))
    names, found = _names_in(every), []
    for code in every:
        lines, place = _lines_of(code), code.co_qualname
        classes: Any = set(code.co_names) - {"Module", "object"}
        if packs and code not in called:  # most often it initialises the recurrent layers
            classes &= _FEEDFORWARD
        tests = list(filter(_EXACT_TYPE.search, lines))
        if tests := [x for x in tests if _TORCH_CLASS.search(x) or not _NO_LAYER.search(x)]:
            reason = f"{place} seems to test for an exact type"
            found.append((reason, classes, names))
            if code in called and not all(map(_TORCH_CLASS.search, tests)):
                found.append((reason, None, names))
        lists = [x for x in lines if _PARAMETERS.search(x) and " next $self.parameters" not in x]
        if packs and lists:
            reason = f"{place} seems to list parameters"
            found.append((reason, classes, names))
            # The first parameter is asked for its dtype or its device.
            for line in (x for x in lists if code in called and " next" not in x):
                if (own := _OWN_PARAMETERS.search(line)) and not own[1]:
                    found.append((reason, None, _WALKS))
                else:
                    found.append((reason, {"Module"}, {own[1]} if own else _names_in(called)))
    return found


def _lines_of(code: CodeType) -> list[str]:
    """The names that each line reads, as in ` type $self.rnn nn.LSTM`. An f-string is `format`."""
    lines: dict[Any, str] = defaultdict(str)
    for each in dis.get_instructions(code):
        line = each.positions and each.positions.lineno
        if each.opname.startswith("FORMAT_"):
            lines[line] += " format"
        elif each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST":
            mark = {"LOAD_GLOBAL": " ", "LOAD_ATTR": ".", "LOAD_METHOD": "."}.get(each.opname, " $")
            lines[line] += f"{mark}{each.argval}"
    return list(lines.values())


def _named_layers(owner: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    """Those that code with these names can reach."""
    is_container = isinstance(owner, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    for name, child in owner._modules.items():
        if child is not None and (is_container or names & _WALKS or name in names):
            yield from child.modules()


def use_of_recurrent_weights(layer: nn.Module, names: set[str], model: nn.Module) -> str | None:
    for owner in model.modules():
        if owner is not layer and layer in owner.modules():
            for code in _code_behind(type(owner), "forward", set(), ()):
                if used := names.intersection(code.co_names):
                    return f"{code.co_qualname} seems to use its {min(used)}"
    return None


def layers_with_used_weights(model: nn.Module) -> set[nn.Module]:
    """Of convolutions and linear layers."""
    names_in = functools.cache(lambda cls: _names_in(_with_helpers(cls, _methods_of(cls), ())))
    found: set[nn.Module] = set()
    for owner in (each for each in model.modules() if not isinstance(each, Sealed)):
        if (names := names_in(type(owner))) & _MEMBERS:  # type: ignore[arg-type]
            found.update(_named_layers(owner, names))
    return found


def _own_classes(owner: type) -> list[type]:
    return [cls for cls in owner.__mro__[:-1] if not cls.__module__.startswith("torch.")]


def _methods_of(owner: type) -> set[str]:
    """But for those of its set-up."""
    for_setup: set[str] = set()
    list(_code_behind(owner, "__init__", for_setup, ()))
    return {name for cls in _own_classes(owner) for name in vars(cls)} - for_setup | {"forward"}


def _with_helpers(owner: type, methods: set[str], skipped: tuple[str, ...]) -> Iterator[CodeType]:
    """The code behind the methods, and that of the functions that they call."""
    seen = {"__init__"}
    pending = [code for name in methods for code in _code_behind(owner, name, seen, skipped)]
    functions = {
        name: member.__code__
        for cls in _own_classes(owner)
        for name, member in getattr(sys.modules.get(cls.__module__), "__dict__", {}).items()
        if inspect.isfunction(member)
        and not str(member.__module__).startswith(("torch.", *skipped))
    }
    while pending:
        yield (code := pending.pop())
        pending += [functions.pop(name) for name in code.co_names if name in functions]
        pending += filter(inspect.iscode, code.co_consts)


def _names_in(codes: Iterable[CodeType]) -> set[str]:
    names: set[str] = set()
    for code in codes:
        constants = [each for x in code.co_consts for each in (x if type(x) is tuple else [x])]
        names.update(code.co_names, (each for each in constants if isinstance(each, str)))
    return names


def _code_behind(
    cls: type, method: str, seen: set[str], skipped: tuple[str, ...]
) -> Iterator[CodeType]:
    """The code of a method, of what is nested in it, and of the other methods that it names.

    Classes of the `skipped` packages are left out.
    """
    seen.add(method)
    bases = [base for base in cls.__mro__ if not base.__module__.startswith(skipped)]
    members = [vars(base).get(method) for base in bases if base is not nn.Module]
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
                yield from _code_behind(cls, name, seen, skipped)
