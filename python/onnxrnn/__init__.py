"""ONNX's LSTM, GRU and RNN as PyTorch operators. Importing this registers `torch.ops.onnxrnn`."""

import importlib as _importlib
import sys as _sys
import typing as _typing

# In this order: the command's signals before torch, which is slow to load, and then the operators.
from onnxrnn._process import signals as _signals  # noqa: F401

# isort: split
from onnxrnn._operators import library as _library

# isort: split
from onnxrnn import _packed, nd4j, nn
from onnxrnn._export import hooks as _export_hooks
from onnxrnn._export import onnx_translation_table
from onnxrnn._operators.flops import register_flop_formulas as _register_flop_formulas
from onnxrnn._operators.functional import gru, lstm, rnn
from onnxrnn._operators.library import build_info, library_path, runtime_path
from onnxrnn._packed import prepack
from onnxrnn._process.imports import when_imported as _when_imported
from onnxrnn._scan import scan
from onnxrnn.nn._accelerate import accelerate, restore

if _typing.TYPE_CHECKING:
    from onnxrnn.models import (
        InferenceSession,
        convert,
        freeze,
        fuse,
        infer_shapes,
        over_time,
        to_aoti,
        to_onnx,
        to_torchscript,
        update_onnx,
        verify,
    )
    from onnxrnn.models._load import load

__all__ = [
    "InferenceSession",
    "accelerate",
    "build_info",
    "convert",
    "freeze",
    "fuse",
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
    "runtime_path",
    "scan",
    "to_aoti",
    "to_onnx",
    "to_torchscript",
    "update_onnx",
    "verify",
]
__version__: str = _library.VERSION

_export_hooks.install()
_when_imported("torch.utils.flop_counter", _register_flop_formulas)

# The tools for whole models load on first use, as most of them need onnx.
_LAZY_PACKAGES = ("importers", "models")

# Pickles of earlier versions name these modules.
_sys.modules["onnxrnn._feedforward"] = _packed
for _name in ("_functional", "_library", "_load"):
    _sys.modules[f"onnxrnn.{_name}"] = _sys.modules[__name__]


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_PACKAGES:
        return _importlib.import_module(f"onnxrnn.{name}")
    if name in __all__:
        home = "onnxrnn.models._load" if name == "load" else "onnxrnn.models"
        return getattr(_importlib.import_module(home), name)
    raise AttributeError(f"module 'onnxrnn' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_LAZY_PACKAGES})
