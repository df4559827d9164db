"""Keeps torch.export from ruling out a batch of 1 in a linear layer with two free axes."""

from typing import Any

import torch.nn.functional as F
from torch import fx

from .. import _runtime
from .._graph.builder import Builder
from .._graph.values import is_static, shape_of

TARGETS = (F.linear,)


def rewrite(b: Builder, node: fx.Node) -> None:
    arguments: Any = node.args
    shape = shape_of(node) or ()
    if len(shape) == 3 and not is_static(shape[0]) and not is_static(shape[1]):
        node.target, node.args = _runtime.linear_on_free_axes, (*arguments, None)[:3]
