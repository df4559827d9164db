"""Whole ONNX models as PyTorch modules."""

from ._convert import convert
from ._shapes import infer_shapes
from ._to_onnx import to_onnx
from ._torchscript import to_torchscript
from ._verify import verify

__all__ = ["convert", "infer_shapes", "to_onnx", "to_torchscript", "verify"]
