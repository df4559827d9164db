"""Our handlers, for the operators where that of onnx2fx is wrong, blocks export or is slow.

A handler takes a `Builder` and an `Operation`, and returns a value, or a list with one for each
output. If it raises `Unknown`, onnx2fx converts the node, unless it is known to get that wrong.
"""

from . import (  # noqa: F401  each module registers its handlers
    arithmetic,
    fourier,
    indexing,
    layers,
    layout,
    padding,
    quantisation,
    recurrent,
    reductions,
    resize,
    sequences,
    windows,
)
from .registry import HANDLERS, WRONG_IN_ONNX2FX

__all__ = ["HANDLERS", "WRONG_IN_ONNX2FX"]
