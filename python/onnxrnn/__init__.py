"""ONNX's LSTM, GRU and RNN as PyTorch operators. Importing this registers `torch.ops.onnxrnn`."""

import importlib as _importlib
import typing as _typing

from onnxrnn import _signals  # noqa: F401

# isort: split
from onnxrnn import _library, nd4j, nn
from onnxrnn._export import hooks as _export_hooks
from onnxrnn._export import onnx_translation_table
from onnxrnn._functional import gru, lstm, rnn
from onnxrnn._library import build_info, library_path
from onnxrnn._load import load
from onnxrnn._packed import prepack
from onnxrnn.nn._accelerate import accelerate, restore

if _typing.TYPE_CHECKING:
    from onnxrnn.models import (
        convert,
        freeze,
        infer_shapes,
        over_time,
        to_aoti,
        to_onnx,
        to_torchscript,
        update_onnx,
        verify,
    )

__all__ = [
    "accelerate",
    "build_info",
    "convert",
    "freeze",
    "gru",
    "infer_shapes",
    "library_path",
    "load",
    "lstm",
    "nd4j",
    "nn",
    "onnx_translation_table",
    "over_time",
    "prepack",
    "restore",
    "rnn",
    "to_aoti",
    "to_onnx",
    "to_torchscript",
    "update_onnx",
    "verify",
]
__version__: str = _library._built_with.VERSION

_export_hooks.install()

# Most of these need onnx, so they load on first use.
_LAZY_PACKAGES = ("importers", "models")
_MODEL_FUNCTIONS = (
    "convert",
    "freeze",
    "infer_shapes",
    "over_time",
    "to_aoti",
    "to_onnx",
    "to_torchscript",
    "update_onnx",
    "verify",
)


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_PACKAGES:
        return _importlib.import_module(f"onnxrnn.{name}")
    if name in _MODEL_FUNCTIONS:
        return getattr(_importlib.import_module("onnxrnn.models"), name)
    raise AttributeError(f"module 'onnxrnn' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_LAZY_PACKAGES})
