"""Makes one call of x * clip(x + 3, 0, 6) / 6, as exporters write it before opset 14."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from .._graph.builder import Builder
from .._graph.values import constant_of, shape_of
from .rewriting import is_sole_input

TARGETS = (torch.div,)


def rewrite(b: Builder, node: fx.Node) -> None:
    product: Any = node.args[0]
    if not is_sole_input(product, torch.mul):
        return
    for x, clip in (product.args, product.args[::-1]):
        if not is_sole_input(clip, torch.clamp) or clip.args[1:] != (0, 6):
            continue
        shifted, rank = clip.args[0], len(shape_of(x) or ())
        if (
            shifted.target is torch.add
            and shifted.args[0] is x
            and _is_number(shifted.args[1], 3, rank)
            and _is_number(node.args[1], 6, rank)
        ):
            node.target, node.args = F.hardswish, (x,)
            return


def _is_number(node: Any, number: float, most_axes: int) -> bool:
    tensor = constant_of(node)
    return (
        tensor is not None
        and tensor.is_floating_point()
        and tensor.numel() == 1
        and tensor.dim() <= most_axes
        and tensor.item() == number
    )
