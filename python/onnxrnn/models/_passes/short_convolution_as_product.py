"""For a few output frames, one product that reads the kernel in place takes half the time.

It stays one call, in which `freeze` still sees a convolution.
"""

from typing import Any

import torch
from torch import fx

from .._graph.builder import Builder
from .._graph.values import constant_of, shape_of
from .._runtime.short_convolutions import as_product
from .rewriting import absorb

_LARGE_KERNEL = 16384  # elements
_FEW_FRAMES = 8
TARGETS = (torch.conv1d,)


def rewrite(b: Builder, node: fx.Node) -> None:
    arguments: Any = node.args
    x, weight, bias, (stride,), (padding,), (dilation,), groups = arguments
    kernel, shape = constant_of(weight), shape_of(node)
    if kernel is None or kernel.numel() < _LARGE_KERNEL or (dilation, groups) != (1, 1):
        return
    if shape is None or not isinstance(frames := shape[2], int) or not 1 < frames <= _FEW_FRAMES:
        return
    settings = stride, padding, kernel.shape[2], frames
    absorb(b.emit(as_product, x, kernel.flatten(1), bias, *settings), node)
