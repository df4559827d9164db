"""Tells a recurrent layer whose Y nobody reads not to write it."""

import operator

from torch import fx

from ..._operators.calls import ONNX_OPERATORS
from .._graph.builder import Builder

TARGETS = ONNX_OPERATORS


def rewrite(b: Builder, node: fx.Node) -> None:
    if all(user.target is operator.getitem and user.args[1] != 0 for user in node.users):
        node.update_kwarg("return_sequences", False)
