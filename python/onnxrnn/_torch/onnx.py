"""The ONNX exporter's own table of translations. Only there do they serve a user's own export."""

import importlib
from collections.abc import Callable
from typing import Any

_TORCHLIB = "torch.onnx._internal.exporter._torchlib"

# The exporter loads its own translations when it first runs. Its registry is complete by then,
# which it is not at the end of its own import, as that is circular.
TRANSLATIONS_MODULE = f"{_TORCHLIB}.ops"


def add_translation(operator: Any, translation: Callable[..., Any]) -> None:
    registry = importlib.import_module(f"{_TORCHLIB}._torchlib_registry")
    registry.onnx_impl(operator, no_compile=True)(translation)
