"""For a few output frames, one product that reads the kernel in place takes half the time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from .._graph.builder import Builder
from .._graph.values import constant_of, shape_of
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
    padded = b.emit(torch.constant_pad_nd, x, [padding, padding], 0) if padding else x
    windows = [b.emit("narrow", padded, 2, i * stride, kernel.shape[2]) for i in range(frames)]
    rows = b.emit("reshape", b.emit(torch.cat, windows, 1), [-1, frames, kernel[0].numel()])
    product = b.emit(F.linear, rows, kernel.flatten(1), bias)
    absorb(b.emit("permute", product, [0, 2, 1]), node)
