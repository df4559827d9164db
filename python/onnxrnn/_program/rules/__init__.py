"""How each ATen operator becomes instructions. Any other goes by torch's own decomposition."""

from . import gradients, indexing, layers, moves, pointwise, products, random, reductions  # noqa: F401
from .registry import FORMULAS, RULES

__all__ = ["FORMULAS", "RULES"]
