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


class ForwardOverloads:
    """A class's `__overloads__`: a scripted caller gets the first method that fits its arguments.

    A scripted module with overloads has no `forward` of its own, so only the classes of
    `in_modules` get them, and not the subclasses that users write.
    """

    def __init__(self, methods: Sequence[str], in_modules: Sequence[str]) -> None:
        self._methods, self._in_modules = methods, in_modules

    def __get__(self, module: Any, owner: type) -> dict[str, list[str]]:
        is_own = module is not None and "forward" not in vars(module)
        has_them = is_own and owner.__module__ in self._in_modules
        return {"forward": list(self._methods)} if has_them else {}

    def __set__(self, module: Any, value: Any) -> None:
        """torch stores what it has read, which would be stale once the class changes."""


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
