"""Gives an empty frequency bin a phase of 0, where Atan(Div(im, re)) would be NaN.

ONNX Runtime's transform leaves rounding noise in such a bin, and models rely on that; PyTorch's
can give exactly 0 / 0.
"""

from typing import Any

import torch
from torch import fx

from .._graph.builder import Builder
from .._graph.moves import viewed_node

TARGETS = (torch.atan,)


def rewrite(b: Builder, node: fx.Node) -> None:
    ratio: Any = node.args[0]
    if ratio.target is not torch.div or not all(map(_is_from_spectrum, ratio.args)):
        return
    imaginary, real = ratio.args
    is_empty = b.emit(torch.logical_and, *(b.emit(torch.eq, part, 0) for part in ratio.args))
    node.args = (b.emit(torch.div, imaginary, b.emit("masked_fill", real, is_empty, 1)),)


def _is_from_spectrum(part: Any) -> bool:
    """Through whatever keeps a zero: views, scaling, negation and casts."""
    pending, seen = [part], set()
    while pending:
        if isinstance(node := pending.pop(), fx.Node) and node not in seen:
            seen.add(node)
            node = viewed_node(node)
            if node.target is torch.view_as_real:
                return True
            if node.target in (torch.mul, torch.div, torch.neg, "to"):
                pending += node.args[: 2 if node.target is torch.mul else 1]
    return False
