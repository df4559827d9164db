"""Makes one linear call of a product with a constant and the bias that is added to it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from .._graph.builder import Builder
from .._graph.values import constant_of, shape_of
from .rewriting import absorb, is_sole_input

TARGETS = (torch.add,)


def rewrite(b: Builder, node: fx.Node) -> None:
    operands: Any = node.args
    for product, bias in (operands, operands[::-1]):
        if not is_sole_input(product, torch.matmul) or not isinstance(bias, fx.Node):
            continue
        x, weight = product.args[0], constant_of(product.args[1])
        if weight is None or weight.dim() != 2 or not weight.is_floating_point():
            continue
        if constant_of(bias) is not None and shape_of(bias) == (weight.shape[1],):
            product.target = F.linear
            product.args = b.localize((x, weight.t(), bias))
            absorb(product, node)
            return
