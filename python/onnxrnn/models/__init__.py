"""Whole ONNX models as PyTorch modules."""

from ._convert import convert
from ._torchscript import to_torchscript
from ._verify import verify

__all__ = ["convert", "to_torchscript", "verify"]
