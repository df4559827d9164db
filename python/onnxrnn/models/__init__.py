"""Whole ONNX models as PyTorch modules.

The functions load on first use, so that a saved module can import `_runtime` without them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._convert import convert
    from ._freeze import freeze
    from ._fuse import fuse
    from ._over_time import over_time
    from ._save.aoti import to_aoti
    from ._save.onnx import to_onnx
    from ._save.torchscript import to_torchscript
    from ._session import InferenceSession
    from ._shapes import infer_shapes
    from ._update import update_onnx
    from ._verify import verify

__all__ = [
    "InferenceSession",
    "convert",
    "freeze",
    "fuse",
    "infer_shapes",
    "over_time",
    "to_aoti",
    "to_onnx",
    "to_torchscript",
    "update_onnx",
    "verify",
]

_HOMES = {
    "InferenceSession": "._session",
    "convert": "._convert",
    "freeze": "._freeze",
    "fuse": "._fuse",
    "infer_shapes": "._shapes",
    "over_time": "._over_time",
    "to_aoti": "._save.aoti",
    "to_onnx": "._save.onnx",
    "to_torchscript": "._save.torchscript",
    "update_onnx": "._update",
    "verify": "._verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
