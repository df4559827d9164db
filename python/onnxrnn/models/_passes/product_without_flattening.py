"""Exporters flatten a layer's input to a matrix, and restore the axes afterwards: drops both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from .._graph.builder import Builder
from .._graph.values import shape_of, static_shape_of

TARGETS = ("reshape",)


def rewrite(b: Builder, node: fx.Node) -> None:
    arguments: Any = node.args
    product, shape = arguments
    if product.target not in (torch.matmul, F.linear) or len(product.users) > 1:
        return
    flat, weight, *bias = product.args
    sizes = static_shape_of(weight) or ()
    if flat.target != "reshape" or len(sizes) != 2:
        return
    if any(len(shape_of(each) or ()) != 1 for each in bias if each):
        return
    inputs, outputs = sizes if product.target is torch.matmul else sizes[::-1]
    if shape[-1:] == [outputs] and len(shape) > 1 and inputs > 0:
        rows, wanted = flat.args[0], [*shape[:-1], inputs]
        if shape_of(rows) != tuple(wanted):
            rows = b.emit("reshape", rows, wanted)
        node.op, node.target, node.args = product.op, product.target, (rows, weight, *bias)
