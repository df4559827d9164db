"""TorchScript, which a torch may lack altogether."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _never() -> bool:
    return False


# TorchScript knows these two by identity, so they must be torch's own where it has them.
is_scripting: Callable[[], bool] = getattr(getattr(torch, "jit", None), "is_scripting", _never)
is_tracing: Callable[[], bool] = getattr(getattr(torch, "jit", None), "is_tracing", _never)

# The one assertion that an FX graph can call and TorchScript can compile.
scriptable_assert = torch._assert


def has_torchscript() -> bool:
    jit = getattr(torch, "jit", None)
    return all(hasattr(jit, name) for name in ("script", "save", "load"))


def is_scripted(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.jit")


def compile_as_operator(function: Callable[..., Any], name: str) -> None:
    """TorchScript then writes a call of the operator, and does not look into the function."""
    if register := getattr(sys.modules.get("torch.jit._builtins"), "_register_builtin", None):
        register(function, name)


def overload_forward(module: torch.nn.Module, methods: Sequence[str]) -> None:
    """A scripted caller of the module gets the first of the methods that fits its arguments.

    With any such methods, the scripted module has no `forward` of its own.
    """
    vars(module).pop("__overloads__", None)
    if methods:
        vars(module)["__overloads__"] = {"forward": list(methods)}


def is_root_of_script() -> bool:
    """For `__prepare_scriptable__`: whether `torch.jit.script` was given this very module.

    torch tells a module nothing of its place, so this looks at who is asking. The answer chooses
    only which signatures are compiled: if it were wrong, the script would not compile or would
    have no `forward`.
    """
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__prepare_scriptable__":
        frame = frame.f_back
    # That frame walks the modules, and calls itself for any but the root.
    return frame.f_back.f_code.co_name == "call_prepare_scriptable_func"
