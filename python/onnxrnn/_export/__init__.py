"""Translates the operators for `torch.onnx.export`. Importing this loads no ONNX package."""

from collections.abc import Callable
from typing import Any


def onnx_translation_table() -> dict[Any, Callable[..., Any]]:
    """The operators' translations, for `torch.onnx.export(..., custom_translation_table=...)`.

    `import onnxrnn` already adds them to the exporter's own table, which is private to PyTorch.
    Pass this one only if a version of PyTorch reports that it has no ONNX function for an operator.
    """
    from . import dynamo

    return dynamo.translation_table()
