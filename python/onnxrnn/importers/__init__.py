"""The shim between ONNX importers and the operators.

`onnx2fx` and `onnx2torch` hook into those importers; `read_node` serves any other.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._node import read_node

if TYPE_CHECKING:
    from . import onnx2fx as onnx2fx
    from . import onnx2torch as onnx2torch

__all__ = ["read_node"]

_IMPORTERS = ("onnx2fx", "onnx2torch")


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that nobody pays for, or needs, an importer that they do not use.
    if name in _IMPORTERS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
