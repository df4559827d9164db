"""Our handlers, for the operators where that of onnx2fx is wrong, blocks export or is slow.

A handler takes a `Builder` and an `Operation`, and returns a value, or a list with one for each
output. If it raises `Unknown`, onnx2fx converts the node if onnx2fx_forms.py allows that.
"""

from . import (  # noqa: F401  each module registers its handlers
    arithmetic,
    fourier,
    indexing,
    layers,
    layout,
    ort_fusions,
    padding,
    quantisation,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    stand_ins,
    windows,
)
from .registry import AFTER_USERS, HANDLERS

__all__ = ["AFTER_USERS", "HANDLERS"]
