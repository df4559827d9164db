"""Folds a batch normalisation into the constant kernel of the convolution before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ..._packed.feedforward import fold_batch_norm
from .._graph.builder import Builder
from .._graph.values import constant_of
from .rewriting import absorb, is_sole_input

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
TARGETS = (F.batch_norm,)


def rewrite(b: Builder, node: fx.Node) -> None:
    convolution: Any = node.args[0]
    if not is_sole_input(convolution, *_CONVOLUTIONS, *_TRANSPOSED):
        return
    x, weight, bias, *settings = convolution.args
    tensors: list[Any] = [constant_of(each) for each in (weight, *node.args[1:5], bias) if each]
    if any(tensor is None for tensor in tensors) or tensors[0].element_size() < 4:
        return  # trained, or of a precision that the product would lose
    is_transposed = convolution.target in _TRANSPOSED
    kernel, shift = b.call(fold_batch_norm, is_transposed, node.kwargs["eps"], *tensors)
    convolution.args = b.localize((x, kernel, shift, *settings))
    absorb(convolution, node)
