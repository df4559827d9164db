"""How each ATen operator becomes instructions. Any other goes by torch's own decomposition."""

from . import gradients, indexing, layers, moves, pointwise, products, random, reductions  # noqa: F401
from .registry import RULES

__all__ = ["RULES"]
